import json
import shutil

import cv2
import numpy as np
import pycocotools.mask as rle
import pytest
import runs
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import BoxMode
from PIL import Image

from iou_d2.config import load_config
from iou_d2.data.formats.coco import read_coco
from iou_d2.data.images import read_header, read_image
from iou_d2.engine.setup import fit
from iou_d2.errors import UserError
from iou_d2.evaluation.scoring import score
from iou_d2.lazy import build


@pytest.fixture
def content(shapes):
    return runs.read(shapes / "val.json")


def meaning(dataset):
    """What training and scoring use, free of ids and paths."""
    return [
        (
            read_image(record["file_name"]).tobytes(),
            [
                (
                    dataset.categories[x["category_id"]]["name"],
                    *x["bbox"],
                    x["iscrowd"],
                    round(x["area"], 3),
                )
                for x in record["annotations"]
            ],
        )
        for record in dataset.records
    ]


def perfect(dataset):
    return [[x | {"score": 1.0} for x in record["annotations"]] for record in dataset.records]


def renumber(content, section, field, new):
    for entry in content[section]:
        entry["id"] = new(entry["id"])
    for entry in content["annotations"]:
        entry[field] = new(entry[field])


def each(section, edit):
    return lambda content: [edit(entry) for entry in content[section]]


HARMLESS = {
    "category ids with gaps": lambda c: renumber(
        c, "categories", "category_id", {1: 0, 2: 5, 3: 90}.get
    ),
    "other category ids": lambda c: renumber(c, "categories", "category_id", lambda k: 4 - k),
    "categories in another order": lambda c: c["categories"].reverse(),
    "images in another order": lambda c: c["images"].reverse(),
    "string image ids": lambda c: renumber(c, "images", "image_id", "image {}".format),
    "ids as text on one side": each("annotations", lambda x: x.update(image_id=str(x["image_id"]))),
    "ids as floats": each("annotations", lambda x: x.update(category_id=float(x["category_id"]))),
    "annotation id 0": each("annotations", lambda x: x.update(id=x["id"] - 1)),
    "no optional fields": each(
        "annotations", lambda x: [x.pop(k) for k in ("id", "area", "iscrowd")]
    ),
    "no sizes": each("images", lambda x: [x.pop("height"), x.pop("width")]),
    "no info": lambda c: c.pop("info"),
    "boolean iscrowd": each("annotations", lambda x: x.update(iscrowd=False)),
    "empty segmentation": each("annotations", lambda x: x.update(segmentation=[[]])),
    "unused category": lambda c: c["categories"].append({"id": 0, "name": "everything"}),
    "unused namesake": lambda c: c["categories"].append({"id": 0, "name": "ellipse"}),
    "spaces around names": each("categories", lambda x: x.update(name=f" {x['name']} ")),
    "extra keys": each("annotations", lambda x: x.update(attributes={"occluded": False})),
    "zero area": lambda c: c["annotations"].append(
        c["annotations"][0] | {"id": 999, "bbox": [3, 3, 0, 5]}
    ),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_the_same_result_as_a_clean_file(shapes, content, tmp_path, change):
    clean = read_coco(shapes / "val.json", shapes)
    HARMLESS[change](content)
    dataset = read_coco(runs.write(tmp_path / "a.json", content), shapes).with_classes(
        clean.categories
    )
    assert meaning(dataset) == meaning(clean)
    assert score(dataset, perfect(clean)).summary()["AP"] == pytest.approx(100)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files(shapes, content, tmp_path, encoding):
    shutil.copytree(shapes, tmp_path / "données")
    for image in content["images"]:
        image["file_name"] = "données\\" + image["file_name"]
    (tmp_path / "a.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    assert meaning(read_coco(tmp_path / "a.json", tmp_path)) == meaning(
        read_coco(shapes / "val.json", shapes)
    )


def test_all_faults_are_listed_by_file_and_record(shapes, content, tmp_path):
    images, annotations = content["images"], content["annotations"]
    images[0]["file_name"] = "gone.png"
    images[1]["width"] = 65
    images.append(images[2])
    edits = [
        {"bbox": [1, 1, -2, 3]},
        {"bbox": [1, float("nan"), 2, 3]},
        {"bbox": [1, 2]},
        {"category_id": 7},
        {"image_id": 77},
        {"id": 1},
    ]
    for annotation, edit in zip(annotations, edits, strict=False):
        annotation.update(edit)
    del annotations[6]["bbox"], annotations[6]["segmentation"]
    annotations[-1]["bbox"] = [100, 100, 5, 5]
    with pytest.raises(UserError) as raised:
        read_coco(runs.write(tmp_path / "bad.json", content), shapes)
    for expected in [
        "bad.json has 11 faults",
        f"images[0] (id 1): cannot read {shapes / 'gone.png'}",
        "images[1] (id 2): the size is 65x64",
        "images[8] (id 3): the id is repeated",
        "annotations[0] (id 1): bbox [1, 1, -2, 3] has a negative size",
        "annotations[1] (id 2): bbox [1, nan, 2, 3] is not finite",
        "annotations[2] (id 3): bbox [1, 2] is not four numbers",
        "annotations[3] (id 4): category_id 7 is not among",
        "annotations[4] (id 5): image_id 77 is not among",
        "annotations[5] (id 1): the id is repeated",
        "annotations[6] (id 7): 'bbox' is missing",
        "lies outside its image",
    ]:
        assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            each("annotations", lambda x: x.update(bbox=[v / 64 for v in x["bbox"]])),
            "fraction of the image",
        ),
        (lambda c: c["categories"][0].update(name=None), "the name is empty"),
        (lambda c: c.pop("categories"), "no list `categories`"),
        (lambda c: c["categories"][0].update(name="oval"), "lacks:\n  oval"),
    ],
)
def test_other_mistakes_are_named(shapes, content, tmp_path, change, message):
    classes = read_coco(shapes / "val.json", shapes).categories
    change(content)
    with pytest.raises(UserError, match=message):
        read_coco(runs.write(tmp_path / "a.json", content), shapes).with_classes(classes)


def test_zero_area_boxes_are_counted(shapes, content, tmp_path, caplog):
    HARMLESS["zero area"](content)
    read_coco(runs.write(tmp_path / "a.json", content), shapes)
    assert "dropped 1 boxes of zero area" in caplog.text


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_exif_rotation(tmp_path, suffix, orientation):
    upright = np.zeros((20, 40, 3), np.uint8)
    upright[:10, :10] = 255
    exif = Image.Exif()
    exif[274] = orientation
    stored = np.rot90(upright, {1: 0, 3: 2, 6: 1, 8: 3}[orientation])
    Image.fromarray(stored).save(
        path := tmp_path / f"a{suffix}", exif=exif, quality=None if suffix == ".tif" else 100
    )
    assert read_header(path)[:2] == (20, 40)
    assert cv2.absdiff(read_image(path), upright).mean() < 3


def test_a_truncated_image_is_refused(tmp_path):
    whole = cv2.imencode(
        ".jpg", np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    )[1]
    (tmp_path / "a.jpg").write_bytes(whole.tobytes()[: len(whole) // 2])
    with pytest.raises(UserError, match=r"a\.jpg"):
        read_image(tmp_path / "a.jpg")


def test_registered_data_sets(shapes):
    clean = read_coco(shapes / "val.json", shapes)
    register_coco_instances("shapes_coco", {}, str(shapes / "val.json"), str(shapes))
    records = [
        {
            "file_name": record["file_name"],
            "annotations": [
                {
                    "bbox": np.array(
                        BoxMode.convert(x["bbox"], BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)
                    ),
                    "bbox_mode": BoxMode.XYXY_ABS,
                    "category_id": x["category_id"],
                }
                for x in record["annotations"]
            ],
        }
        for record in clean.records
    ]
    DatasetCatalog.register("shapes_own", lambda: records)
    MetadataCatalog.get("shapes_own").thing_classes = ["ellipse", "rectangle", "triangle"]
    names = [
        "dataloader.train.dataset.names=[shapes_coco,shapes_own]",
        "dataloader.test.dataset.names=shapes_own",
    ]
    cfg = load_config("small/faster_rcnn_R_18_FPN.py", overrides=names)
    assert len(build(cfg, "dataloader.train.dataset")) == 2 * len(clean.records)
    assert score(build(cfg, "dataloader.test.dataset"), perfect(clean)).summary()[
        "AP"
    ] == pytest.approx(100)


def with_keypoints(content, names):
    for category in content["categories"]:
        category["keypoints"] = names
    for annotation in content["annotations"]:
        x, y, width, _ = annotation["bbox"]
        annotation["keypoints"] = [x, y, 2, x + width / 2, y, 1, x + width, y, 2]
    return content


@pytest.mark.parametrize(
    "names",
    [
        ["left_eye", "nose", "right_eye"],
        ["l_eye", "nose", "r_eye"],
        ["LEar", "lip", "REar"],
        ["earL", "ring", "earR"],
        ["head", "back", "tail"],  # no pairs, and so no flips
    ],
)
def test_keypoints_keep_their_sides(shapes, content, tmp_path, names):
    settings = [
        f"data.train_json={runs.write(tmp_path / 'a.json', with_keypoints(content, names))}",
        f"data.image_root={shapes}",
        "train.init_checkpoint=",
        "dataloader.train.mapper.augmentations.1.prob=1.0",
        "dataloader.train.num_workers=0",
    ]
    cfg = load_config("keypoint_rcnn_R_50_FPN_1x.py", overrides=settings)
    fit(cfg)
    assert cfg.model.roi_heads.keypoint_head.num_keypoints == 3
    for inputs in next(iter(build(cfg, "dataloader.train"))):
        assert (inputs["instances"].gt_keypoints.tensor[..., 0].diff() > 0).all()


@pytest.mark.parametrize("task", ["bbox", "segm", "keypoints"])
def test_scores_equal_pycocotools(shapes, tmp_path, task):
    content, rng, detections = runs.read(shapes / "train.json"), np.random.default_rng(0), []
    content["images"].reverse()
    for x in content["annotations"]:
        points = np.column_stack(
            [rng.uniform(0, 64, (17, 2)), rng.integers(3, size=17) * (rng.random() > 0.1)]
        )
        x.update(
            keypoints=points.flatten().tolist(), num_keypoints=int(points[:, 2].astype(bool).sum())
        )
        x.update(iscrowd=int(rng.random() < 0.1), area=x["area"] * rng.choice([1, 10, 100]).item())
        for _ in range(rng.integers(4)):
            outline = np.add(x["segmentation"], rng.normal(0, 1))
            mask = rle.frPyObjects(outline.tolist(), 64, 64)[0]
            shape = {
                "bbox": np.add(x["bbox"], rng.normal(0, 1, 4)).tolist(),
                "segm": mask | {"counts": mask["counts"].decode()},
                "keypoints": (points + rng.normal(0, 2, points.shape)).flatten().tolist(),
            }[task]
            found = {"segmentation" if task == "segm" else task: shape}
            found |= {"bbox": x["bbox"]} if task == "keypoints" else {}
            # Few distinct scores, so that ties are broken alike too.
            detections.append(
                {
                    "image_id": x["image_id"],
                    "category_id": x["category_id"],
                    "score": int(rng.integers(5)),
                    **found,
                }
            )
    reference = runs.pycocotools_scores(runs.write(tmp_path / "a.json", content), detections, task)
    dataset = read_coco(tmp_path / "a.json", shapes)
    results = [
        [
            x | {"category_id": x["category_id"] - 1}
            for x in detections
            if x["image_id"] == record["image_id"]
        ]
        for record in dataset.records
    ]
    summary = score(dataset, results, task).summary()
    names = ["AP", "AP50", "AP75", *["APs"] * (task != "keypoints"), "APm", "APl"]
    assert [summary[name] / 100 for name in names] == pytest.approx(
        reference.stats[: len(names)], abs=1e-12
    )
    assert 5 < summary["AP"] < 95


def test_no_detections_score_zero(shapes):
    dataset = read_coco(shapes / "val.json", shapes)
    assert score(dataset, [[]] * len(dataset.records)).summary() == dict.fromkeys(
        ["AP", "AP50", "AP75", "AP90", "APs"], 0
    )
