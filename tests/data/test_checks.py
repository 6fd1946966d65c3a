import json
import shutil

import pytest

from iou_d2.data.formats.coco import read_coco
from iou_d2.data.images import read_image
from iou_d2.errors import UserError
from iou_d2.evaluation.scoring import score
from tests.support import runs
from tests.support.annotations import perfect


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
