import shutil

import cv2
import numpy as np
import pytest
import torch

from iou_d2 import Predictor, Promise
from iou_d2.calibration import Calibration, HeldOut
from iou_d2.cli.main import main
from iou_d2.data.shapes import generate
from tests.support import runs
from tests.support.annotations import dataset_of
from tests.support.held_out import as_detections, simulated

FILE = "model_final.calibration.json"


def test_each_fifth_of_unseen_boxes_has_its_predicted_iou():
    calibration, boxes = Calibration.fit(simulated(100, 0), []), simulated(2000, 1).boxes
    boxes = boxes[boxes["iou"] >= 0.5]
    predicted = calibration.applied(as_detections(boxes)).pred_ious.numpy()
    assert np.mean(boxes["pred_iou"] - boxes["iou"]) > 0.05
    errors = (predicted - boxes["iou"])[predicted.argsort()]
    worst = max(abs(fifth.mean()) for fifth in np.array_split(errors, 5))
    assert worst < calibration.uncertainty() < 0.03


def test_too_few_boxes_change_nothing():
    held_out = simulated(20, 0, boxes_per_image=1)
    found = Calibration.fit(held_out, []).applied(as_detections(held_out.boxes))
    assert found.pred_ious.tolist() == held_out.boxes["pred_iou"].tolist()


def test_only_the_first_box_of_the_right_class_is_right():
    data = dataset_of([(0, 0, 0, 10, 10), (0, 50, 50, 40, 40)])
    data[0]["annotations"][1]["iscrowd"] = 1
    rows = [(1, [0, 0, 10, 10]), (0, [0, 0, 10, 9]), (0, [0, 0, 10, 10]), (0, [60, 60, 9, 9])]
    results = [
        {"category_id": label, "bbox": box, "score": 0.9 - k / 10}
        for k, (label, box) in enumerate(rows)
    ]
    held_out = HeldOut.of_results(data, [results])
    assert held_out.boxes["iou"].tolist() == [0, 0.9, 1]
    assert held_out.are_right(0.8).tolist() == [False, True, False]


def test_calibration_changes_neither_boxes_nor_ranking(zoom_run, calibrated, image):
    raw, found = (Predictor(run)(image)["instances"] for run in (zoom_run, calibrated(zoom_run)))
    assert torch.equal(raw.scores, found.scores)
    assert torch.equal(raw.pred_boxes.tensor, found.pred_boxes.tensor)
    assert torch.equal(raw.pred_ious, found.raw_ious)
    assert not torch.allclose(raw.pred_ious, found.pred_ious, atol=0.01)


def test_training_ends_by_calibrating(train, plus_run, tmp_path):
    val = generate(tmp_path, "val", 24, seed=3, side=64)
    start = [f"train.init_checkpoint={plus_run}", "train.max_iter=1", f"data.val_json={val}"]
    run = tmp_path / "run"
    assert train(run, "--methods", "iou_net_plus,freeze", *start) == 0
    found = Predictor(run)(cv2.imread(str(tmp_path / "val_0001.png")))["instances"]
    saved = [x["pred_iou"] for x in runs.results(run) if x["image_id"] == 1]
    assert saved == pytest.approx(found.pred_ious.tolist(), abs=1e-5)
    assert saved != pytest.approx(found.raw_ious.tolist(), abs=1e-3)


def test_one_command_calibrates_an_older_run(zoom_run, image, shapes, tmp_path, capsys):
    (run := shutil.copytree(zoom_run, tmp_path / "run")).joinpath(FILE).unlink()
    assert not Predictor(run)(image)["instances"].has("raw_ious")
    assert "not calibrated yet" in Predictor(run).rule_for(Promise()).summary
    assert main(["calibrate", str(run), "--set", f"data.val_json={shapes / 'train.json'}"]) == 1
    assert "has trained on" in capsys.readouterr().err
    assert main(["calibrate", str(run)]) == 0
    assert "8 held-out images are too few to promise" in capsys.readouterr().out
    assert runs.read(run / FILE) == runs.read(zoom_run / FILE)


def test_a_calibration_is_not_used_for_another_model(zoom_run, iou_run, tmp_path):
    other = Predictor(zoom_run, methods="soft_nms")
    assert "not calibrated for these methods" in other.rule_for(Promise()).summary
    shutil.copy(zoom_run / FILE, run := shutil.copytree(iou_run, tmp_path / "run"))
    assert Predictor(run).trained.settings.calibration is None
