import re
import shutil
import signal
from collections import Counter
from copy import deepcopy

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances

from iou_d2 import Predictor, Refiner
from iou_d2.cli.main import main
from iou_d2.commands import refined_boxes as moves
from iou_d2.commands.own_models import OwnModels
from iou_d2.modeling import Zoom
from tests.support import oracles, runs
from tests.support.annotations import corners
from tests.support.exports import coco, everything, write, yolo
from tests.support.models import ZOOM_SETTINGS
from tests.support.pages import NAME, Page


def test_close_ups_read_each_image_once_and_keep_their_order(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(moves, "read_image", lambda x, _: reads.append(x) or cv2.imread(str(x)))
    for grey in (50, 90):
        cv2.imwrite(str(tmp_path / f"{grey}.png"), np.full((99, 99, 3), grey, np.uint8))
    box = [30, 30, 60, 60]
    figures = (99, 99), (None, None), 0, box, box, 0, 0, 1
    listed = [moves.Move(tmp_path / f"{x}.png", None, *figures) for x in (90, 50, 90)]
    assert [x[120, 120, 0] for x in moves.close_ups(listed, None)] == [90, 50, 90]
    assert len(reads) == 2


ZOOM_ALONE = ["--config-file", "box_refiner.py", *ZOOM_SETTINGS]
QUICK = [*ZOOM_ALONE, "train.max_iter=1"]


@pytest.mark.parametrize("count", [2, 7])
def test_audit_judges_each_box_once_by_a_model_that_did_not_see_it(tmp_path, monkeypatch, count):
    names = [f"images/{k}.png" for k in range(count)]
    description = {"data.yaml": "train: images\nval: images\nnames: [cat]"}
    data = write(tmp_path / "data", yolo(*names) | description | {"other.json": coco(names[0])})
    judged, refine = [], Refiner.refine

    def noting(refiner, image, *boxes):
        taught = runs.read(refiner.cfg.data.train_json)["images"]
        judged.append(any((cv2.imread(x["file_name"]) == image).all() for x in taught))
        return refine(refiner, image, *boxes)

    monkeypatch.setattr(Refiner, "refine", noting)
    command = ["audit", str(data), "--output", str(tmp_path / "out"), *QUICK]
    assert main(command) == 1
    assert main([*command, "data.format=yolo"]) == 0
    assert judged == [False] * count
    rows = runs.read(tmp_path / "out/audit.json")
    assert sorted(row["file_name"] for row in rows) == [str(data / name) for name in names]
    corrected = everything(data, tmp_path / "out/corrected", image_root=data)
    assert corrected.keys() == set(names)


def test_audit_finds_loose_labels_and_corrects_only_those(shapes, tmp_path, capsys):
    data, truth = shutil.copytree(shapes, tmp_path / "data"), runs.read(shapes / "train.json")
    content = runs.read(shapes / "train.json")
    content["categories"][0]["name"] = NAME
    for x in content["annotations"]:
        del x["segmentation"]
    spoilt = content["annotations"][::12]
    for x in spoilt:
        left, top, width, height = x["bbox"]
        x["bbox"] = [left - 0.2 * width, top - 0.2 * height, 1.25 * width, 1.25 * height]
    given = runs.write(data / "train.json", content)
    command = [
        "audit",
        str(given),
        "--output",
        str(tmp_path / "out"),
        "--flag-above",
        "0.1",
        *ZOOM_ALONE,
    ]
    assert main(command) == 0
    assert runs.read(given) == content

    rows = runs.read(tmp_path / "out/audit.json")
    ids = {x["id"] for x in spoilt}
    assert len(ids & {x["id"] for x in rows[: 2 * len(ids)]}) > len(ids) / 2
    corrected = runs.read(tmp_path / "out/corrected/train.json")["annotations"]
    changed = {x["id"] for x, y in zip(corrected, content["annotations"], strict=True) if x != y}
    assert changed == {x["id"] for x in rows if x["flagged"]}
    assert changed == {x["id"] for x in rows if x["looseness"] > 0.1 > x["support"]}
    gains = [
        oracles.iou(corners(new["bbox"]), corners(true["bbox"]))
        - oracles.iou(corners(old["bbox"]), corners(true["bbox"]))
        for new, old, true in zip(
            corrected, content["annotations"], truth["annotations"], strict=True
        )
        if new["id"] in ids & changed
    ]
    assert np.mean(gains) > 0.05

    taught = [
        {x["file_name"] for x in runs.read(path)["images"]}
        for path in tmp_path.glob("out/models/*.json")
    ]
    assert len(taught) == 3
    assert list(Counter(x for files in taught for x in files).values()) == [2] * 64
    page = Page(tmp_path / "out/audit.html")
    assert not page.tags & {"b", "script"}
    assert any(NAME in text for text in page.text)
    capsys.readouterr()
    assert main(command) == 0
    assert "steps to go" not in capsys.readouterr().out


def test_audit_lists_wrong_classes_and_missing_objects(
    zoom_run, content, shapes, tmp_path, monkeypatch
):
    """A stand-in detector knows the labels that were there, as our tiny one confuses classes."""
    labels, model = deepcopy(content["annotations"]), Predictor(zoom_run)
    images = [cv2.imread(str(shapes / x["file_name"])) for x in content["images"]]

    def detect(_, image):
        (image_id,) = [k for k, other in enumerate(images, 1) if (other == image).all()]
        own = [x for x in labels if x["image_id"] == image_id]
        boxes = Boxes(torch.tensor([corners(x["bbox"]) for x in own]))
        classes = torch.tensor([x["category_id"] - 1 for x in own])
        fields = {"pred_boxes": boxes, "pred_classes": classes, "scores": torch.ones(len(own))}
        return {"instances": Instances((64, 64), **fields)}

    monkeypatch.setattr(Predictor, "__call__", detect)
    monkeypatch.setattr(OwnModels, "trained_on", lambda *_: model)
    gone = [x for x in labels if x["image_id"] == 1] + labels[-1:]
    content["annotations"] = [x for x in content["annotations"] if x not in gone]
    for x in (renamed := content["annotations"][::4]):
        x["category_id"] = x["category_id"] % 3 + 1
    given = runs.write(tmp_path / "a.json", content)
    output = tmp_path / "out"
    assert main(["audit", str(given), "--image-root", str(shapes), "--output", str(output)]) == 0

    missing = sorted(row["bbox"] for row in runs.read(output / "missing.json"))
    assert np.allclose(missing, sorted(x["bbox"] for x in gone), atol=0.01)
    wrong = {row["id"]: row["proposed_class"] for row in runs.read(output / "wrong_classes.json")}
    assert wrong == {
        x["id"]: model.class_names[labels[x["id"] - 1]["category_id"] - 1] for x in renamed
    }
    assert {"Wrong classes", "Objects without a label"} <= set(Page(output / "audit.html").text)


def test_a_model_that_lies_in_the_output_folder_runs_no_code(tmp_path, capsys):
    data = write(tmp_path / "data", yolo("a.png", "b.png"))
    command = ["audit", str(data), "--output", str(tmp_path / "out"), *QUICK]
    assert main(command) == 0
    for config in tmp_path.glob("out/models/*/config.yaml"):
        config.write_text(re.sub(r"[\w.]+\.Rescoring", "types.SimpleNamespace", config.read_text()))
    assert main(command) == 1
    assert "not part of iou_d2" in capsys.readouterr().err


def test_an_interrupted_audit_continues_as_it_advises(tmp_path, monkeypatch, capsys):
    data = write(tmp_path / "data", yolo("a.png", "b.png"))
    command = ["audit", str(data), "--output", str(tmp_path / "out"), *QUICK, "train.max_iter=3"]
    losses = Zoom.losses

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return losses(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Zoom, "losses", interrupted)
        assert main(command) == 130
    printed = "".join(capsys.readouterr())
    assert "run the same command again" in printed
    assert "--resume" not in printed
    assert main(command) == 0
    assert "2 steps to go" in capsys.readouterr().out
