import json

import pytest
import torch

from iou_d2.data.box_files import BoxFile
from iou_d2.data.formats import find_labels
from tests.support import runs
from tests.support.commands import refine
from tests.support.exports import coco, labelme, shape, write, yolo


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


def moved(root, files, box=(12.25, 8, 20, 14), **data):
    """The files that are written once the first box has moved."""
    boxes = BoxFile(find_labels(write(root, files), data))
    boxes.entries()[0].move_to(list(box))
    return {name.as_posix(): content for name, content in boxes.files().items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yolo_text_keeps_all_but_the_box(tmp_path, encoding):
    def text(box):
        line = f"0\t{box}  .25 .4 2 7 # mine\r\n"
        return f"# by hand\r\n{line}\r\n0 .5 .5 .1 .1 0 0 0 8\r\n{line}".encode(encoding)

    others = {"data.yaml": b"names: [cat]\nkpt_shape: [1, 3]", "train.txt": b"images/a.png"}
    files = {"images/a.png": None, "labels/a.txt": text(".25 .375 .25 .25")} | others
    wanted = {"labels/a.txt": text("0.278125 0.375000 0.250000 0.350000")} | others
    assert moved(tmp_path, files) == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
@pytest.mark.parametrize(("old", "new"), [("10", "12"), ("10.0", "12.25")])
def test_voc_files_keep_all_but_the_corners(tmp_path, encoding, old, new):
    def text(x1, y1, x2, y2):
        box = (
            f"<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>"
        )
        return (
            f"<?xml version='1.0' encoding='{encoding}'?>\r\n<annotation verified='yes'>\r\n"
            "<!-- mine --><object><name>K\u00e4tzchen</name><pose/>"
            f"<part><bndbox><xmin>1</xmin></bndbox></part>{box}</object>\r\n</annotation>"
        ).encode(encoding)

    files = {"a.png": None, "a.xml": text(old, 10, 30, 20)}
    assert moved(tmp_path, files) == {"a.xml": text(new, 8, 32, 22)}


def test_labelme_files_keep_all_but_the_points(tmp_path):
    def text(points):
        shapes = [shape(points=points, label="\u732b", flags={"a": True}), shape("point", [[1, 2]])]
        return json.dumps(labelme("a.png", *shapes, mine=1), indent=2, ensure_ascii=False).encode()

    files = {"a.png": None, "a.json": text([[30, 10], [10, 20]])}
    assert moved(tmp_path, files) == {"a.json": text([[32.25, 8], [12.25, 22]])}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {}),
        ({"area": 200, "segmentation": []}, {"area": 280, "segmentation": []}),
        (
            {"area": 231, "segmentation": [[10, 10, 10, 20, 30, 20, 30, 10, 10, 10]]},
            {"area": 280, "segmentation": [[12.25, 8, 32.25, 8, 32.25, 22, 12.25, 22]]},
        ),
    ],
)
def test_coco_fields_that_restate_the_box_move_with_it(tmp_path, old, new):
    written = moved(tmp_path, {"a.png": None, "a.json": coco("a.png", **old)})
    assert json.loads(written["a.json"]) == coco("a.png", bbox=[12.25, 8, 20, 14], **new)


def test_labels_from_outside_the_export_do_not_share_an_output(tmp_path):
    images = [f"{name}/set/images/train/a.png" for name in ("one", "two")]
    write(tmp_path, yolo(*images))
    text = f"train: {[str((tmp_path / name).parent) for name in images]}\nnames: [cat]"
    written = moved(tmp_path / "cfg", {"data.yaml": text})
    assert [name.split("/")[-5] for name in written] == ["one", "two"]
