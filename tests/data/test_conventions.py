import pytest

from iou_d2.data.formats.coco import read_coco
from iou_d2.errors import UserError
from tests.support import runs
from tests.support.commands import refine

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
