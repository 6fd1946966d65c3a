"""The same boxes, laid out as each labelling tool exports them, give the same data set."""

import shutil

import cv2
import numpy as np
import pytest

from iou_d2.cli.main import main
from iou_d2.config import load_config
from iou_d2.data.sources import read_splits
from iou_d2.errors import UserError
from tests.support import runs
from tests.support.commands import refine
from tests.support.exports import DATA, read

NAMES = ["ellipse", "rectangle", "triangle"]


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


class Source:
    """Writes one split of the shapes, with whole-pixel boxes."""

    def __init__(self, shapes, split):
        self.shapes, self.content = shapes, runs.read(shapes / f"{split}.json")
        self.content["images"] = self.content["images"][:8]
        self.content["annotations"] = [
            {**x, "bbox": [round(v) for v in x["bbox"]], "segmentation": []}
            for x in self.content["annotations"]
            if 1 < x["image_id"] <= 8  # the first image is background
        ]

    def items(self):
        for image in self.content["images"]:
            objects = [x for x in self.content["annotations"] if x["image_id"] == image["id"]]
            yield (
                image["file_name"].removesuffix(".png"),
                [(x["category_id"] - 1, *x["bbox"]) for x in objects],
            )

    def meaning(self):
        return {stem: sorted((NAMES[k], *box) for k, *box in rows) for stem, rows in self.items()}

    def images(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for stem, _ in self.items():
            shutil.copy(self.shapes / f"{stem}.png", folder)
        return self

    def coco(self, path, prefix=""):
        images = [x | {"file_name": prefix + x["file_name"]} for x in self.content["images"]]
        path.parent.mkdir(parents=True, exist_ok=True)
        runs.write(path, self.content | {"images": images})

    def yolo(self, folder, polygons=False, newline="\n", empty_files=True):
        for stem, rows in self.items():
            shapes = [
                (
                    k,
                    [x, y, x + w, y + 1, x + 1, y + h]
                    if polygons
                    else [x + w / 2, y + h / 2, w, h],
                )
                for k, x, y, w, h in rows
            ]
            if rows or empty_files:
                put(
                    folder / f"{stem}.txt",
                    newline.join(f"{k} " + " ".join(str(v / 64) for v in xs) for k, xs in shapes),
                )

    def voc(self, folder, stated="{}.png", database="Unknown", shift=0):
        for stem, rows in self.items():
            objects = "".join(
                f"<object><name>{NAMES[k]}</name><difficult>0</difficult><bndbox>"
                f"<xmin>{x + shift}</xmin><xmax>{x + w + shift}</xmax>"
                f"<ymin>{y + shift}</ymin><ymax>{y + h + shift}</ymax></bndbox></object>"
                for k, x, y, w, h in rows
            )
            put(
                folder / f"{stem}.xml",
                f"<annotation><filename>{stated.format(stem)}</filename><path>C:\\gone\\{stem}.png</path>"
                f"<source><database>{database}</database></source>"
                f"<size><width>64</width><height>64</height></size>{objects}</annotation>",
            )


def roboflow_coco(root, train, val):
    for name, source in (("train", train), ("valid", val)):
        source.images(root / name).coco(root / name / "_annotations.coco.json")


def roboflow_yolo(root, train, val):
    for name, source in (("train", train), ("valid", val)):
        source.images(root / name / "images").yolo(root / name / "labels", polygons=name == "train")
    put(
        root / "data.yaml",
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        f"nc: 3\nnames: {NAMES}",
    )


def roboflow_voc(root, train, val):
    for name, source in (("train", train), ("valid", val)):
        source.images(root / name).voc(root / name, database="roboflow.com", shift=1)


def ultralytics(root, train, val):
    for name, source in (("train", train), ("val", val)):
        source.images(root / "images" / name).yolo(root / "labels" / name, empty_files=False)
    names = "".join(f"\n  {k}: {x}" for k, x in enumerate(NAMES))
    put(
        root / "mine.yaml",
        f"path: /home/gone/set\ntrain: images/train\nval: D:\\gone\\images\\val\nnames:{names}",
    )


def cvat_coco(root, train, val):
    for name, source in (("Train", train), ("Validation", val)):
        source.images(root / "images" / name).coco(root / f"annotations/instances_{name}.json")


def cvat_darknet(root, train, val):
    for name, source in (("train", train), ("valid", val)):
        source.images(root / f"obj_{name}_data").yolo(root / f"obj_{name}_data", newline="\r\n")
        put(
            root / f"{name}.txt",
            "\n".join(f"data/obj_{name}_data/{x}.png" for x, _ in source.items()),
        )
    put(root / "obj.names", "\r\n".join(NAMES) + "\r\n")


def cvat_ultralytics(root, train, val):
    for name, source in (("train", train), ("val", val)):
        source.images(root / "images" / name).yolo(root / "labels" / name)
        put(
            root / f"{name}.txt",
            "\n".join(f"data/images/{name}/{x}.png" for x, _ in source.items()),
        )
    put(root / "data.yaml", f"path: .\ntrain: train.txt\nval: val.txt\nnames: {NAMES}")


def cvat_voc(root, train, val):
    for name, source in (("train", train), ("val", val)):
        source.images(root / "JPEGImages").voc(root / "Annotations")
        put(root / f"ImageSets/Main/{name}.txt", "\n".join(x for x, _ in source.items()))


def label_studio_coco(root, train, _):
    train.images(root / "images").coco(root / "result.json", "../../label-studio/media/upload/3/")


def label_studio_yolo(root, train, _):
    train.images(root / "images").yolo(root / "labels")
    put(root / "classes.txt", "\ufeff" + "\n".join(NAMES))
    runs.write(
        root / "notes.json", {"categories": [{"id": k, "name": x} for k, x in enumerate(NAMES)]}
    )


def labelimg_voc(root, train, _):
    train.images(root).voc(root, stated="before renaming.jpg")


EXPORTS = [
    *(roboflow_coco, roboflow_yolo, roboflow_voc, ultralytics, cvat_coco, cvat_darknet),
    *(cvat_ultralytics, cvat_voc, label_studio_coco, label_studio_yolo, labelimg_voc),
]


def meaning(dataset):
    return {
        x["file_name"].rpartition("/")[2].removesuffix(".png"): sorted(
            (dataset.categories[y["category_id"]]["name"], *(round(v, 6) for v in y["bbox"]))
            for y in x["annotations"]
        )
        for x in dataset.records
    }


@pytest.fixture
def sources(shapes):
    return Source(shapes, "train"), Source(shapes, "val")


@pytest.mark.parametrize("export", EXPORTS)
def test_every_export_gives_the_same_boxes(sources, tmp_path, export):
    export(tmp_path, *sources)
    splits, (train, val) = read(tmp_path), sources
    if splits.drawn:
        assert len(splits.train) + len(splits.val) == 8
        assert meaning(splits.train) | meaning(splits.val) == train.meaning()
    else:
        assert (meaning(splits.train), meaning(splits.val)) == (train.meaning(), val.meaning())


@pytest.mark.parametrize(
    ("export", "file", "text", "message"),
    [
        (
            ultralytics,
            "labels/train/train_0002.txt",
            "0 .5 .5 .2 .2\n3 .5 .5 .2 .2",
            "0002.txt:2: class 3",
        ),
        (ultralytics, "labels/train/train_0002.txt", "0 30 30 10 10", "seem to be pixels"),
        (ultralytics, "labels/train/train_0002.txt", "0 0,5 0,5 0,2 0,2", "not a list of numbers"),
        (ultralytics, "labels/train/train_0002.txt", "0 .5 .5 -.2 .2", "negative size"),
        (ultralytics, "images/train/train_0002.jpg", "", "could label"),
        (ultralytics, "a.xml", "<annotation></annotation>", "several formats"),
        (cvat_voc, "Annotations/train_0002.xml", "<annotation><object>", "0002.xml: it is not XML"),
    ],
)
def test_mistakes_are_named_by_file(sources, tmp_path, export, file, text, message):
    export(tmp_path, *sources)
    put(tmp_path / file, text)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_a_voc_file_labels_its_namesake_whatever_it_says(sources, tmp_path):
    sources[0].images(tmp_path).voc(tmp_path, stated="other.png")
    shutil.copy(tmp_path / "train_0002.png", tmp_path / "other.png")
    splits = read(tmp_path)
    assert meaning(splits.train) | meaning(splits.val) == sources[0].meaning() | {"other": []}


@pytest.mark.parametrize("key", ["path", "train_json"])
def test_names_that_look_the_same_are_the_same(tmp_path, key):
    cv2.imwrite(str(tmp_path / "caf\u00e9.png"), np.zeros((9, 9, 3), np.uint8))
    content = {
        "images": [{"id": 1, "file_name": "cafe\u0301.png"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 1, "name": "gru\u0308ne\u00a0Kro\u0308te"}],
    }
    data = DATA | {key: str(runs.write(tmp_path / "train.json", content))}
    dataset = read_splits(data, {"train": ""}).train
    assert dataset[0]["file_name"] == str(tmp_path / "caf\u00e9.png")
    assert dataset.categories[0]["name"] == "gr\u00fcne Kr\u00f6te"


@pytest.mark.parametrize(("newline", "encoding"), [("\r", "utf-8"), ("\r\n", "utf-16")])
def test_a_description_is_found_however_it_was_saved(tmp_path, newline, encoding):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((9, 9, 3), np.uint8))
    put(tmp_path / "a.txt", "0 0.5 0.5 0.5 0.5")
    (tmp_path / "data.yaml").write_bytes(f"nc: 1{newline}names: [cat]".encode(encoding))
    assert read(tmp_path).train.categories[0]["name"] == "cat"


def test_difficult_objects_are_neither_taught_nor_scored(sources, tmp_path):
    cvat_voc(tmp_path, *sources)
    label = tmp_path / "Annotations/val_0002.xml"
    label.write_text(label.read_text().replace("<difficult>0", "<difficult>1", 1))
    assert len(read(tmp_path).val.objects()) == len(sources[1].content["annotations"]) - 1


def test_a_drawn_split_keeps_copies_together(shapes, tmp_path):
    for k in range(1, 21):
        image = cv2.imread(str(shapes / f"train_{k:04d}.png"))
        copies = {
            f"{k}_png.rf.aa.png": image,
            f"{k}_png.rf.bb.png": np.rot90(image),
            f"small{k}.jpg": cv2.resize(image, (48, 48))[:, ::-1],
        }
        for name, pixels in copies.items():
            cv2.imwrite(str(tmp_path / name), pixels)
            put((tmp_path / name).with_suffix(".txt"), "0 .5 .5 .2 .2")
    draws = [read(tmp_path, split_seed=seed).drawn for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    for names in draws:
        photographs = [x.removeprefix("small").split("_")[0].removesuffix(".jpg") for x in names]
        assert {photographs.count(x) for x in photographs} == {3}


def test_the_drawn_split_is_saved_with_the_run(train, sources, tmp_path):
    label_studio_yolo(data := tmp_path / "data", *sources)
    assert train(tmp_path / "run", "data.train_json=", "data.val_json=", f"data.path={data}") == 0
    held = load_config(tmp_path / "run/config.yaml").data.val_images
    sources[1].images(data / "images").yolo(data / "labels")
    assert main(["train", "--config-file", str(tmp_path / "run/config.yaml"), "--eval-only"]) == 0
    assert {x["file_name"] for x in runs.results(tmp_path / "run/eval_1")} == set(held)


@pytest.mark.parametrize("export", [label_studio_yolo, labelimg_voc])
def test_refine_writes_the_format_that_it_read(refiner_run, sources, tmp_path, export):
    export(tmp_path / "data", *sources)
    label_studio_coco(tmp_path / "coco", *sources)
    assert refine(refiner_run, tmp_path / "data", tmp_path / "out") == 0
    as_it_can_hold = ["--set", "train.masks=False"] if export is labelimg_voc else []
    coco_files = tmp_path / "coco/result.json", tmp_path / "out.json"
    assert refine(refiner_run, *coco_files, *as_it_can_hold) == 0
    shutil.copytree(
        tmp_path / "out",
        tmp_path / "data",
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".*", "loose.*"),
    )
    splits = read(tmp_path / "data")
    got = sorted(x["bbox"] for dataset in (splits.train, splits.val) for x in dataset.objects())
    wanted = np.array([x["bbox"] for x in runs.read(tmp_path / "out.json")["annotations"]])
    errors = np.abs(np.array(got)[:, None] - wanted).max(2).min(1)
    assert errors.max() < (1.01 if export is labelimg_voc else 0.01)
    assert meaning(splits.train) | meaning(splits.val) != sources[0].meaning()


def test_yolo_predictions_are_written_and_refined(base_run, refiner_run, sources, tmp_path, capsys):
    ultralytics(data := tmp_path / "data", *sources)
    assert (
        main(
            [
                "predict",
                str(base_run),
                str(data / "images/val"),
                "--output",
                str(tmp_path / "p"),
                "--yolo",
            ]
        )
        == 0
    )
    first = next(x for x in runs.results(tmp_path / "p") if x["file_name"] == "val_0002.png")
    x, y, w, h = first["bbox"]
    wanted = [
        first["category_id"] - 1,
        (x + w / 2) / 64,
        (y + h / 2) / 64,
        w / 64,
        h / 64,
        first["score"],
    ]
    assert np.loadtxt(tmp_path / "p/labels/val_0002.txt")[0] == pytest.approx(wanted, abs=1e-5)
    more = ["--image-root", data, "--annotations", data / "mine.yaml", "--rescore"]
    assert refine(refiner_run, tmp_path / "p/labels", tmp_path / "out", *more) == 0
    assert "after  AP" in capsys.readouterr().out
    words = (tmp_path / "out/val_0002.txt").read_text().splitlines()[0].split()
    assert len(words) in range(8, 999, 2)  # a class, a polygon and a score
