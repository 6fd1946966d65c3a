import re

import numpy as np
import pytest
from PIL import Image

from iou_d2.config import build, load_config
from iou_d2.data.sources import read_splits
from iou_d2.errors import UserError
from tests.support.exports import BOX, DATA, coco, everything, following, read, sides, write

CAT = [("cat", BOX)]
CVAT = {"licenses": [{"name": "", "id": 0, "url": ""}]}
LABEL_STUDIO = {"info": {"contributor": "Label Studio"}}


@pytest.mark.parametrize("stated", ["a.png", "JPEGImages/a.png", "C:\\gone\\a.png"])
def test_each_file_has_the_images_of_its_own_folder(tmp_path, stated):
    for name in ("trainingset", "testset"):
        write(tmp_path / name, {"annotations.json": coco(stated), "JPEGImages/a.png": None})
    assert sides(tmp_path) == [["trainingset/JPEGImages/a.png"], ["testset/JPEGImages/a.png"]]
    named = DATA | {"val_json": str(tmp_path / "testset/annotations.json")}
    (record,) = read_splits(named, {"val": ""}).val.records
    assert record["file_name"] == str(tmp_path / "testset/JPEGImages/a.png")


@pytest.mark.parametrize("prefix", ["", "val/"])
def test_a_missing_image_is_not_taken_from_another_split(tmp_path, prefix):
    files = {"train/_annotations.json": coco("a.png"), "train/a.png": None, "val/b.png": None}
    write(tmp_path, files | {"val/_annotations.json": coco(f"{prefix}a.png", f"{prefix}b.png")})
    with pytest.raises(UserError, match=r"cannot read .*val/a\.png"):
        read(tmp_path)


def test_files_of_one_split_are_merged(tmp_path):
    for name in ("cat", "dog"):
        write(tmp_path / name, {"result.json": coco("a.png", label=name), "a.png": None})
    assert everything(tmp_path) == {"cat/a.png": CAT, "dog/a.png": [("dog", BOX)]}
    dataset = read(tmp_path).train
    assert [category["id"] for category in dataset.categories] == [1, 2]
    assert [(x["image_id"], x["name"]) for x in dataset.records] == [
        (1, "cat/a.png"),
        (2, "dog/a.png"),
    ]


@pytest.mark.parametrize(
    "files",
    [
        {"train.json": coco("a.png", "b.png"), "val.json": coco("b.png")},
        {"all.json": coco("a.png", "b.png"), "val.json": coco("b.png")},
        {
            "all.json": coco("a.png", "b.png"),
            "train.json": coco("a.png"),
            "val.json": coco("b.png"),
        },
        {"cats_train.json": coco("a.png"), "cats_test.json": coco("b.png")},
        {"train_v2.json": coco("a.png"), "test_small.json": coco("b.png")},
    ],
)
def test_a_validation_image_is_never_trained_on(tmp_path, files):
    assert sides(write(tmp_path, files | {"a.png": None, "b.png": None})) == [["a.png"], ["b.png"]]


@pytest.mark.parametrize("text", ['{"images": [{"id', ""])
def test_a_file_that_was_cut_short_is_not_passed_over(tmp_path, text):
    write(tmp_path, {"train.json": coco("a.png"), "a.png": None, "val.json": text})
    with pytest.raises(UserError, match=r"val\.json as JSON"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("header", "fields", "is_object"),
    [(CVAT, {}, True), ({}, {"attributes": {"occluded": False}}, True), ({}, {}, False)],
)
def test_cvats_masks_are_objects_and_cocos_crowds_are_not(tmp_path, header, fields, is_object):
    mask = {"size": [40, 80], "counts": [410, 10, 2780]}
    content = coco("a.png", iscrowd=1, segmentation=mask, **fields) | header
    write(tmp_path, {"a.json": content, "a.png": None})
    assert len(read(tmp_path).train.objects()) == is_object


@pytest.mark.parametrize(
    "stated",
    [
        "/data/local-files/?d=my%20set/a%201.png",
        "images/0a1b2c3d__a 1.png",
        "https://x.example/a%201.png?v=2",
    ],
)
def test_label_studios_addresses(tmp_path, stated):
    write(tmp_path, {"result.json": coco(stated), "my set/a 1.png": None})
    assert everything(tmp_path) == {"my set/a 1.png": CAT}


def test_label_studio_states_the_size_before_the_turn(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.zeros((80, 40, 3), np.uint8)).save(tmp_path / "a.jpg", exif=exif)
    content = coco("a.jpg")
    content["images"][0].update(width=40, height=80)
    # The box's upper half, whose percentages were multiplied by 40 and 80.
    polygon = {"segmentation": [[5, 20, 15, 20, 15, 40]], "bbox": [5, 20, 10, 20]}
    content["annotations"].append(content["annotations"][0] | polygon)
    with pytest.raises(UserError, match="EXIF"):
        read(write(tmp_path, {"result.json": content}))
    assert everything(write(tmp_path, {"result.json": content | LABEL_STUDIO})) == {
        "a.jpg": 2 * CAT
    }


@pytest.mark.parametrize(("header", "unlabelled"), [(CVAT, 10), (LABEL_STUDIO, 10), ({}, 0)])
def test_the_images_that_nobody_reached_are_not_background(tmp_path, caplog, header, unlabelled):
    names = [f"{k}.png" for k in range(14)]
    content = coco(*names) | header
    content["annotations"] = content["annotations"][1:4]
    splits = read(write(tmp_path, dict.fromkeys(names) | {"a.json": content}))
    found = {x["name"] for x in splits.train.records if not x.get("labelled", True)}
    assert found == set(names[14 - unlabelled :])
    advice = re.findall(r"dataloader\S+", caplog.text)
    cfg = load_config("auto.py", "", [f"data.path={tmp_path}", *advice])
    assert len(build(cfg, "dataloader.train.dataset")) == len(splits.train)


def test_predictions_are_not_labels(tmp_path):
    content = coco("a.png", score=0.9)
    content["annotations"].append(content["annotations"][0] | {"score": 0.1})
    write(tmp_path, {"a.png": None, "a.json": content, "results.json": content["annotations"]})
    with pytest.raises(UserError, match="a detector's results"):
        read(tmp_path / "results.json")
    with pytest.raises(UserError, match="seems to hold predictions") as raised:
        read(tmp_path)
    assert everything(tmp_path, **following(raised.value)) == {"a.png": CAT}


@pytest.mark.parametrize(
    ("names", "lists"),
    [
        (["train/a.png", "val/b.png", "test/c.png"], {}),
        (["a.png", "b.png", "c.png"], {"train.txt": "a.png", "val.txt": "b.png"}),
    ],
)
def test_one_file_may_cover_all_splits(tmp_path, names, lists):
    write(tmp_path, dict.fromkeys(names) | lists | {"annotations.json": coco(*names)})
    assert sides(tmp_path) == [names[:1], names[1:2]]


def test_an_excluded_image_is_left_out_with_its_boxes(tmp_path):
    write(tmp_path, {"a.json": coco("a.png", "b.png"), "a.png": None, "b.png": "damaged"})
    assert everything(tmp_path, exclude="b.png") == {"a.png": CAT}
