import base64

import cv2
import numpy as np
import pycocotools.mask as rle
import pytest

from iou_d2.data.images import read_image
from iou_d2.errors import UserError
from tests.support.exports import BOX, everything, labelme, pixels, read, shape, sides, write

CAT = [("cat", BOX)]
TRIANGLE = [[10, 10], [30, 10], [30, 20]]


def encoded(image, suffix=".png"):
    return base64.b64encode(cv2.imencode(suffix, image)[1]).decode()


def objects_of(root, *shapes):
    return read(write(root, {"a.png": None, "a.json": labelme("a.png", *shapes)})).train.objects()


def mask_of(found):
    mask = found["segmentation"]
    return rle.decode(mask if isinstance(mask, dict) else rle.merge(rle.frPyObjects(mask, 40, 80)))


@pytest.mark.parametrize(
    ("given", "box", "area"),
    [
        (shape(points=[[30, 10], [10, 20]]), BOX, 0),
        (shape(points=[*TRIANGLE, [10, 20]]), BOX, 0),
        (shape("polygon", TRIANGLE), BOX, 100),
        (shape(None, TRIANGLE), BOX, 100),
        (shape("circle", [[20, 20], [26, 28]]), [10, 10, 20, 20], 314),
        (
            shape("oriented_rectangle", [[20, 10], [30, 20], [20, 30], [10, 20]]),
            [10, 10, 20, 20],
            200,
        ),
        (shape("mask", [[10, 10], [29, 19]], mask=encoded(np.ones((10, 20), np.uint8))), BOX, 200),
    ],
)
def test_each_shape_gives_its_box_and_mask(tmp_path, given, box, area):
    (found,) = objects_of(tmp_path, given)
    assert found["bbox"] == pytest.approx(box)
    covered = int(mask_of(found).sum()) if "segmentation" in found else 0
    assert covered == pytest.approx(area, rel=0.06)


def test_the_shapes_of_a_group_and_label_are_one_object(tmp_path, caplog):
    moved = np.add(TRIANGLE, [40, 10]).tolist()
    parts = [shape("polygon", points, group_id=0) for points in (TRIANGLE, moved)]
    others = [shape(label="dog", group_id=0), shape(), shape()]
    ignored = [shape("point", [[5, 5]], group_id=0), shape("line"), shape(label="__ignore__")]
    found = objects_of(tmp_path, *parts, *others, *ignored)
    assert [x["bbox"] for x in found] == [[10, 10, 60, 20], BOX, BOX, BOX]
    assert len(found[0]["segmentation"]) == 2
    assert "points, lines or ignored regions, which are left out: a.json" in caplog.text


def test_the_stated_path_wins_over_a_namesake(tmp_path):
    files = {
        "labels/a.json": labelme("..\\shots\\b.png"),
        "shots/b.png": None,
        "labels/a.png": None,
    }
    assert everything(write(tmp_path, files)) == {"shots/b.png": CAT}


@pytest.mark.parametrize(
    ("on_disk", "used"), [("same", "a.png"), ("other", "a.json"), (None, "a.json")]
)
def test_the_embedded_picture_is_the_one_that_was_labelled(tmp_path, on_disk, used):
    write(tmp_path, {"a.json": labelme("a.png", imageData=encoded(pixels("same"), ".jpg"))})
    write(tmp_path, {"a.png": pixels(on_disk)} if on_disk else {})
    assert everything(tmp_path) == {used: CAT}
    assert cv2.absdiff(read_image(tmp_path / used), pixels("same")).mean() < 8


def test_lists_find_embedded_images(tmp_path):
    files = {
        f"{name}.json": labelme(f"{name}.png", imageData=encoded(pixels(name))) for name in "ab"
    }
    write(tmp_path, files | {"train.txt": "a.png", "val.txt": "b.png"})
    assert sides(tmp_path) == [["a.json"], ["b.json"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (labelme("b.png", imageWidth=81), r"b\.json: the size is 81x40"),
        (labelme("b.png", shape("circle", TRIANGLE)), r"b\.json, shape 1: a circle cannot have 3"),
        (labelme("b.png", shape("Rectangel")), r"b\.json, shape 1: .*'Rectangel' is unknown"),
        (labelme("b.png", shape(label="")), "the label is empty"),
        (labelme("b.png", shape(score=0.3)), "seems to hold predictions"),
        ('{"shapes": [', r"b\.json as JSON"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    write(tmp_path, {"a.png": None, "a.json": labelme("a.png"), "b.png": None, "b.json": content})
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_the_stated_path_tells_namesakes_apart(tmp_path):
    files = {"images/one/a.png": None, "images/two/a.png": None}
    write(tmp_path, files | {"labels/a.json": labelme("../images/two/a.png")})
    assert everything(tmp_path) == {"images/two/a.png": CAT}
