"""No lost file, and no silently wrong number."""

import shutil
import threading
import zipfile

import cv2
import numpy as np
import pytest
import runs
import torch
from models import detections_of, make_batch, save_run, tiny_config, tiny_model
from PIL import Image
from test_zoom import refine

from iou_d2 import Predictor
from iou_d2.checkpoint.files import read_weights
from iou_d2.cli.main import main
from iou_d2.config import build, load_config
from iou_d2.data import loaders
from iou_d2.data.formats.coco import read_coco
from iou_d2.data.images import read_header, read_image
from iou_d2.errors import UserError
from iou_d2.evaluation.scoring import score
from iou_d2.outputs import owning


@pytest.fixture
def content(shapes):
    return runs.read(shapes / "val.json")


def predict(run, source, output, *arguments):
    return main(["predict", str(run), str(source), "--output", str(output), *map(str, arguments)])


def tree(folder):
    return {
        x: x.read_bytes()
        for x in folder.rglob("*")
        if x.is_file() and x.name not in (".iou_d2_lock", "log.txt")
    }


# Files


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(
            ("predict", x)
            for x in (
                "images.json",
                "coco_instances_results.json",
                "pictures/val_0001.jpg",
                "labels/val_0001.txt",
            )
        ),
        *(("refine", x) for x in ("a.json", "a.loose.json", "a.loose.jpg")),
        *(("report", x) for x in ("a.html", "a.json")),
        *(("audit", x) for x in ("audit.html", "corrected/val.json")),
        *(("compare", x) for x in ("settings.json", "comparison.md")),
        *(
            ("train", x)
            for x in (
                "config.yaml",
                "metrics.json",
                "coco_instances_results.json",
                "model_best.pth",
            )
        ),
        ("export", "a.onnx"),
    ],
)
def test_no_command_replaces_a_file_that_it_did_not_write(
    train, plus_run, shapes, tmp_path, capsys, command, name
):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    arguments = {
        "predict": [
            plus_run,
            shapes / "val_0001.png",
            "--pictures",
            "--yolo",
            "--output",
            tmp_path,
        ],
        "refine": [plus_run, shapes / "val.json", "--output", tmp_path / "a.json"],
        "report": [plus_run, "--output", tmp_path / "a.html"],
        "audit": [shapes / "val.json", "--output", tmp_path],
        "compare": [*train.arguments("")[:2], "--methods", "baseline", "--output", tmp_path],
        "train": train.arguments(tmp_path, "--resume"),
        "export": [plus_run, "--output", tmp_path / "a.onnx"],
    }
    assert main([command, *map(str, arguments[command])]) == 1
    assert name.rpartition("/")[2] in capsys.readouterr().err
    assert tree(tmp_path) == {tmp_path / name: b"mine"}


def test_an_earlier_result_is_kept_and_an_edited_one_is_not_ours(base_run, shapes, tmp_path):
    assert predict(base_run, shapes / "val_0001.png", tmp_path) == 0
    first = runs.results(tmp_path)
    for _ in range(2):
        assert predict(base_run, shapes / "val_0002.png", tmp_path) == 0
    assert [runs.read(x) for x in tmp_path.glob("coco_instances_results.*.json")] == [first]
    runs.write(tmp_path / "coco_instances_results.json", [])
    assert predict(base_run, shapes / "val_0002.png", tmp_path) == 1


def test_training_on_keeps_what_only_the_folder_has(train, content, shapes, tmp_path):
    assert train(tmp_path, "train.checkpointer.period=1") == 0
    final, best = ((tmp_path / f"model_{x}.pth").read_bytes() for x in ("final", "best"))
    shutil.copy(tmp_path / "model_final.pth", mine := tmp_path / "model_0000000.pth")
    del content["annotations"][0]
    other = [
        f"data.val_json={runs.write(tmp_path / 'other.json', content)}",
        f"data.image_root={shapes}",
    ]
    assert (
        train(tmp_path, "--resume", "train.max_iter=8", "train.checkpointer.period=1", *other) == 0
    )
    assert (tmp_path / "model_final.1.pth").read_bytes() == final == mine.read_bytes()
    assert (tmp_path / "model_best.1.pth").read_bytes() == best
    assert [x.name for x in sorted(tmp_path.glob("model_0*"))] == [mine.name, "model_0000006.pth"]


def test_an_evaluation_leaves_an_earlier_one_alone(train, base_run, tmp_path):
    command = ["--eval-only", f"train.init_checkpoint={base_run / 'model_final.pth'}"]
    assert train(tmp_path, *command) == 0
    before = tree(tmp_path)
    assert train(tmp_path, *command, "--methods", "soft_nms") == 0
    assert train(tmp_path) == 1
    assert before.items() < tree(tmp_path).items()


def test_one_job_at_a_time_owns_a_folder(train, tmp_path):
    with owning(tmp_path):
        process = runs.start("train_net.py", *train.arguments(tmp_path))
        assert "in use by another job" in process.communicate()[0]
    assert train(tmp_path) == 0


# Numbers


def test_an_evaluation_names_its_weights_and_never_takes_others(iou_run, shapes, tmp_path, capsys):
    run = shutil.copytree(iou_run, tmp_path / "run")
    command = ["train", "--config-file", str(run / "config.yaml"), "--eval-only"]
    assert main(command) == 0
    assert f"Scoring {run / 'model_final.pth'} on {shapes / 'val.json'}" in capsys.readouterr().out
    for path in run.glob("*.pth"):
        path.unlink()
    assert main(command) == 1
    assert "no checkpoint file" in capsys.readouterr().err


def test_compare_redoes_rows_whose_inputs_changed(train, content, shapes, tmp_path, capsys):
    val = runs.write(tmp_path / "val.json", content)
    command = ["compare", *train.arguments("")[:2], "--methods", "baseline", "--seeds", "0"]
    command += [
        "--output",
        str(tmp_path / "out"),
        f"data.val_json={val}",
        f"data.image_root={shapes}",
    ]
    printed = []
    for dropped in (0, 0, 1):
        runs.write(val, content | {"annotations": content["annotations"][dropped:]})
        assert main(command) == 0
        printed.append(capsys.readouterr().out)
    assert [("steps to go" in x, "Scoring" in x) for x in printed] == [
        (True, True),
        (False, False),
        (False, True),
    ]


def test_limits_follow_dense_data(train, content, shapes, tmp_path):
    grid = [[3 * (k % 20), 4 * (k // 20), 2.5, 3] for k in range(300)]
    content.update(
        images=content["images"][:1],
        annotations=[{"image_id": 1, "category_id": 1, "bbox": x} for x in grid],
    )
    dense = runs.write(tmp_path / "dense.json", content)
    perfect = [[{"bbox": x, "category_id": 0, "score": 0.9} for x in grid]]
    assert score(read_coco(dense, shapes), perfect).summary()["AP"] == pytest.approx(100)
    assert train(tmp_path / "run", f"data.val_json={dense}", f"data.image_root={shapes}") == 0
    assert len(runs.results(tmp_path / "run")) >= 300


def test_a_predictor_makes_room_for_an_image_denser_than_its_data(tmp_path):
    settings = {
        "model.test_topk_candidates": 1000,
        "model.max_detections_per_image": 100,
        "model.head.prior_prob": 0.9,
    }
    run, image = (
        save_run(tiny_config("retinanet"), tmp_path / "run", settings),
        np.zeros((64, 64, 3), np.uint8),
    )
    assert len(Predictor(run)(image)["instances"]) > 100
    assert (
        len(Predictor(run, overrides=["model.max_detections_per_image=100"])(image)["instances"])
        <= 100
    )


def test_damaged_weights_are_refused(base_run, tmp_path):
    path = shutil.copy(base_run / "model_final.pth", tmp_path)
    start = max(zipfile.ZipFile(path).infolist(), key=lambda x: x.file_size).header_offset + 999
    with (tmp_path / "model_final.pth").open("r+b") as file:
        file.seek(start)
        file.write(bytes(64))
    with pytest.raises(UserError, match=r"model_final\.pth: it is damaged"):
        read_weights(path)


def test_a_loss_that_explodes_but_stays_finite_is_an_error(train, tmp_path, capsys):
    assert train(tmp_path, "optimizer.lr=30", "lr_multiplier.warmup_iters=0") == 1
    error = capsys.readouterr().err
    assert "diverged at step 2" in error
    assert "e+" in error
    assert "optimizer.lr" in error


@pytest.mark.parametrize("methods", ["vote", "soft_nms", "zoom"])
def test_no_score_is_below_the_threshold(methods):
    model = tiny_model(methods=methods)
    (
        model.roi_heads.box_predictor.test_score_thresh,
        model.roi_heads.box_predictor.test_topk_per_image,
    ) = 0.22, 100
    if model.zoom:
        model.zoom.seen += 1
        model.zoom.met += 1
        model.zoom.network.iou_head[-1].bias.data += 0.35
    scores = torch.cat([x.scores for x in detections_of(model, make_batch())])
    assert len(scores)
    assert scores.min() > 0.22


# Images and classes


def test_the_assumed_order_of_classes_is_printed_and_can_be_given(
    train, base_run, content, shapes, tmp_path, capsys
):
    torch.save({"model": runs.weights(base_run)}, bare := tmp_path / "bare.pth")
    for entry, key in [
        *((x, "id") for x in content["categories"]),
        *((x, "category_id") for x in content["annotations"]),
    ]:
        entry[key] = 4 - entry[key]
    settings = [
        "--eval-only",
        f"train.init_checkpoint={bare}",
        "data.train_json=",
        f"data.image_root={shapes}",
    ]
    settings.append(f"data.val_json={runs.write(tmp_path / 'val.json', content)}")
    assert train(tmp_path / "assumed", *settings) == 0
    assert "triangle, rectangle, ellipse" in capsys.readouterr().out
    assert train(tmp_path / "given", *settings, "data.classes=[ellipse,rectangle,triangle]") == 0
    assert runs.metrics(tmp_path / "given") == pytest.approx(runs.metrics(base_run))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"category_name": "whale"}, "it is a whale, but its category_id is that of"),
        ({"file_name": "val_0002.png"}, "but its image_id is that of val_0001.png"),
        ({"score": "high"}, "score"),
    ],
)
def test_results_whose_names_and_ids_disagree_are_refused(
    base_run, plus_run, shapes, tmp_path, capsys, edit, message
):
    given = runs.write(tmp_path / "a.json", [runs.results(base_run)[0] | edit])
    assert (
        refine(
            plus_run,
            given,
            tmp_path / "b.json",
            "--image-root",
            shapes,
            "--annotations",
            shapes / "val.json",
        )
        == 1
    )
    assert message in capsys.readouterr().err


def test_results_are_refined_as_their_own_classes(
    base_run, plus_run, content, shapes, tmp_path, capsys
):
    rows = runs.results(base_run)
    turned = [x | {"category_id": x["category_id"] % 3 + 1} for x in rows]
    for name, given in (("a", rows), ("b", turned)):
        assert (
            refine(
                plus_run,
                runs.write(tmp_path / f"{name}.json", given),
                tmp_path / f"{name}2.json",
                "--image-root",
                shapes,
            )
            == 0
        )
    assert [x["bbox"] for x in runs.read(tmp_path / "a2.json")] == [
        x["bbox"] for x in runs.read(tmp_path / "b2.json")
    ]

    for category in content["categories"]:
        category["id"] = category["id"] % 3 + 1
    bare = runs.write(tmp_path / "c.json", [x | {"category_name": None} for x in turned])
    val = f"data.val_json={runs.write(tmp_path / 'val.json', content)}"
    assert refine(plus_run, bare, tmp_path / "c2.json", "--image-root", shapes, "--set", val) == 1
    assert "leaves their meaning open" in capsys.readouterr().err


# Conventions


def as_corners(x):
    x["bbox"] = [*x["bbox"][:2], x["bbox"][0] + x["bbox"][2], x["bbox"][1] + x["bbox"][3]]


def without_clues(x):
    del x["segmentation"], x["area"]


@pytest.mark.parametrize("share", [1, 3])
@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ([as_corners], "corners"),
        ([as_corners, without_clues], "corners"),
        ([lambda x: x.update(bbox=[v / 64 for v in x["bbox"]])], "fraction"),
        ([lambda x: x["bbox"].append(30)], "rotated"),
    ],
)
def test_another_convention_is_refused_by_cause(
    plus_run, content, shapes, tmp_path, capsys, share, edits, cause
):
    for entry in content["annotations"][::share]:
        for edit in edits:
            edit(entry)
    with pytest.raises(UserError, match=cause):
        read_coco(path := runs.write(tmp_path / "a.json", content), shapes)
    results = runs.write(tmp_path / "b.json", content["annotations"])
    for given, more in ((path, []), (results, ["--annotations", shapes / "val.json"])):
        assert refine(plus_run, given, tmp_path / "out.json", "--image-root", shapes, *more) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"bbox": [10, 20, 30, 24], "bbox_mode": 0}, [10, 20, 20, 4]),
        ({"bbox": [10, 20, 20, 4], "attributes": {"rotation": 90.0}}, [18, 12, 4, 20]),
        ({"bbox": [20, 20, 10, 10, 45], "bbox_mode": 4}, [20 - 50**0.5] * 2 + [200**0.5] * 2),
        ({"bbox": None, "segmentation": [["3", "4", "9", "4", "9", "12"]]}, [3, 4, 6, 8]),
        (
            {"bbox": [1, 2, 3, 4]}
            | dict.fromkeys(["area", "iscrowd", "keypoints", "attributes", "id"]),
            [1, 2, 3, 4],
        ),
    ],
)
def test_a_certain_convention_is_converted(content, shapes, tmp_path, fields, wanted):
    content["annotations"] = [{"image_id": 1, "category_id": 1, "segmentation": None} | fields]
    assert read_coco(runs.write(tmp_path / "a.json", content), shapes).objects()[0][
        "bbox"
    ] == pytest.approx(wanted)


def test_a_few_boxes_over_the_border_are_counted(content, shapes, tmp_path, caplog):
    content["annotations"][0].update(bbox=[10, 10, 60, 60], segmentation=None)
    assert len(read_coco(runs.write(tmp_path / "a.json", content), shapes).objects()) == len(
        content["annotations"]
    )
    assert "1 boxes cross the border" in caplog.text


def test_namesakes_and_a_file_listed_twice_are_refused(content, shapes, tmp_path):
    content["categories"][2]["name"] = "ellipse"
    content["images"][1]["file_name"] = content["images"][0]["file_name"]
    with pytest.raises(
        UserError, match=r"(?s)also the file of image 1.*ids 1 and 3 are both named"
    ):
        read_coco(runs.write(tmp_path / "a.json", content), shapes)


def test_a_mask_of_another_size_is_listed_before_training(content, shapes, tmp_path):
    content["annotations"][0]["segmentation"] = {"size": [32, 32], "counts": [24, 1000]}
    with pytest.raises(UserError, match=r"val_0001\.png"):
        read_coco(runs.write(tmp_path / "a.json", content), shapes).require(
            "segmentation", "a mask head"
        )


# Pixels


def by_pillow(convert):
    return lambda path, bgr: Image.fromarray(convert(bgr)).save(path)


def by_opencv(convert):
    return lambda path, bgr: cv2.imwrite(str(path), convert(bgr))


def with_alpha(image):
    return np.dstack([image, np.full(image.shape[:2], 9, image.dtype)])


CONTAINERS = {
    **{f"a.{x}": by_pillow(lambda bgr: bgr[..., ::-1]) for x in ("tga", "bmp", "ppm", "tif")},
    **{
        f"alpha.{x}": by_pillow(lambda bgr: with_alpha(bgr[..., ::-1]))
        for x in ("tga", "png", "tif")
    },
    **{f"16.{x}": by_opencv(lambda bgr: bgr * np.uint16(257)) for x in ("png", "tif", "ppm")},
    **{f"12.{x}": by_opencv(lambda bgr: bgr * np.uint16(16)) for x in ("png", "tif")},
    **{
        f"16 alpha.{x}": by_opencv(lambda bgr: with_alpha(bgr * np.uint16(257)))
        for x in ("png", "tif")
    },
    "8 in 16.png": by_opencv(lambda bgr: bgr.astype(np.uint16)),
    "float.tif": lambda path, bgr: cv2.imwrite(
        str(path), np.float32(bgr / 255), [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    ),
    "grey float.tif": by_pillow(lambda bgr: np.float32(bgr[..., 0] / 255)),
    "grey float 255.tif": by_pillow(lambda bgr: np.float32(bgr[..., 0])),
    "grey 32.tif": by_pillow(lambda bgr: np.int32(bgr[..., 0])),
    "grey 16.png": by_pillow(lambda bgr: bgr[..., 0] * np.uint16(257)),
    "grey 16.pgm": by_opencv(lambda bgr: bgr[..., 0] * np.uint16(257)),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_picture_has_the_same_pixels_in_any_container(tmp_path, name):
    bgr = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    CONTAINERS[name](tmp_path / name, bgr)
    assert (read_image(tmp_path / name) == (bgr[..., :1] if "grey" in name else bgr)).all()
    assert read_header(tmp_path / name) == (20, 30, not name.startswith("a"))


def test_the_scale_of_deep_images_is_the_data_sets_and_is_saved(train, content, shapes, tmp_path):
    for k, record in enumerate(content["images"]):
        image = cv2.imread(str(shapes / record["file_name"])) // (8 if k == 0 else 1)
        cv2.imwrite(str(tmp_path / record["file_name"]), image * np.uint16(16))
    data = runs.write(tmp_path / "a.json", content)
    assert train(tmp_path / "run", f"data.train_json={data}", f"data.val_json={data}") == 0
    dark = cv2.imread(str(shapes / "val_0001.png")) // 8
    predictor, cfg = Predictor(tmp_path / "run"), load_config(tmp_path / "run/config.yaml")
    wanted = predictor.prepare(dark)["image"]
    assert torch.equal(predictor.prepare(dark * np.uint16(16))["image"], wanted)
    assert torch.equal(next(iter(build(cfg, "dataloader.test")))[0]["image"], wanted)


# Odd images


def test_one_damaged_image_costs_only_itself(train, shapes, tmp_path, capsys):
    shutil.copytree(shapes, data := tmp_path / "data")
    whole = (data / "val_0003.png").read_bytes()
    (data / "val_0003.png").write_bytes(whole[:200] + bytes(99) + whole[299:])
    assert (
        train(
            tmp_path / "run",
            f"data.train_json={data / 'val.json'}",
            f"data.val_json={data / 'val.json'}",
        )
        == 1
    )
    assert "val_0003.png" in capsys.readouterr().err
    assert len({x["image_id"] for x in runs.results(tmp_path / "run")}) == 7
    (data / "val_0003.png").write_bytes(whole[:999])
    with pytest.raises(UserError, match=r"val_0003\.png"):
        read_coco(data / "val.json", data)


def test_predict_does_or_names_every_image(base_run, shapes, tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    (tmp_path / "more").mkdir()
    (photos / "linked").symlink_to(tmp_path / "more")
    (photos / "linked/loop").symlink_to(photos)
    names = ["a.jfif", "a.png", "linked/b.png", "no suffix"]
    for name in names:
        shutil.copy(shapes / "val_0001.png", photos / name)
    cv2.imwrite(str(photos / "thread.png"), np.zeros((1, 5000), np.uint8))
    for _ in range(2):
        assert predict(base_run, photos, photos / "found", "--pictures") == 1
        assert (
            sorted(x["file_name"] for x in runs.read(photos / "found/images.json")["images"])
            == names
        )
        assert "thread.png" in capsys.readouterr().err
    assert {x.name for x in photos.glob("found/pictures/*.jpg")} == {
        "a_jfif.jpg",
        "a_png.jpg",
        "no suffix.jpg",
    }


# Memory


def test_memory_is_linear_in_the_classes():
    sizes = []
    for classes in (100, 400):
        cfg = tiny_config()
        cfg.model.roi_heads.num_classes, cfg.model.roi_heads.box_predictor.test_score_thresh = (
            classes,
            1e-4,
        )
        model = build(cfg, "model")
        with runs.LargestTensor() as largest:
            detections_of(model, make_batch()[:1])
        sizes.append(largest.bytes)
    assert sizes[1] <= 4 * sizes[0]


@pytest.mark.parametrize(("size", "ahead"), [(2**10, 9), (2**26, 2), (2**30, 1)])
def test_reading_ahead_is_bounded_in_bytes(size, ahead):
    asked, lock = [], threading.Lock()

    def read(item):
        with lock:
            asked.append(item)

    items = loaders.prefetched(read, range(30), lambda _: size)
    next(items)
    items.close()
    assert len(asked) == ahead
