"""Configs that released versions saved, with every method on, and their weights' shapes.

Never regenerate these files. If a change breaks them, it needs a new format version and a
migration.
"""

import shutil
import sys

import cv2
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer

from iou_d2 import Predictor
from iou_d2.checkpoint.files import read_weights
from iou_d2.checkpoint.migrations import rename_tensors
from iou_d2.cli.main import main
from iou_d2.config import build, load_config
from iou_d2.config.saving import FORMAT_VERSION, config_text
from iou_d2.errors import UserError
from iou_d2.lazy import without_downloads
from tests.support import models, runs
from tests.support.version_1 import write_checkpoint

SAVED = sorted((runs.ROOT / "tests/saved").glob("*.yaml"))


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_saved_config_still_builds_the_model_that_its_checkpoint_fits(path):
    cfg = load_config(path)
    with torch.device("meta"):
        model = build(cfg, "model", **without_downloads(cfg.model))
    saved = dict(line.split(" ", 1) for line in path.with_suffix(".txt").read_text().splitlines())
    rename_tensors(saved)
    state = model.state_dict()
    assert saved == {
        name: str(list(state[name].shape)) for name in state if "bottom_up" not in name
    }
    assert build(cfg, "dataloader.train.mapper").is_train
    halfway = 5 / 7 if path.stem in ("auto_v3", "auto_v4") else 0.5
    assert build(cfg, "lr_multiplier")(0.5) == pytest.approx(halfway)
    assert build(cfg, "optimizer", **{"params.model": model}).defaults["lr"] == 7e-4


def test_a_run_of_version_1_predicts_the_same_boxes_and_resumes(shapes, tmp_path, monkeypatch):
    """The results are those that version 1 gave for these weights on the `shapes`."""
    monkeypatch.setitem(sys.modules, "models", models)  # as its config calls it
    run = shutil.copytree(SAVED[0].with_name("run_v1"), tmp_path / "run")
    write_checkpoint(run)
    wanted = [x for x in runs.results(run) if x["file_name"] == "val_0001.png"]
    found = Predictor(run, trust=True)(cv2.imread(str(shapes / "val_0001.png")))["instances"]
    boxes = torch.tensor([x["bbox"] for x in wanted])
    boxes[:, 2:] += boxes[:, :2]
    assert len(boxes) > 3
    torch.testing.assert_close(found.pred_boxes.tensor, boxes, rtol=0, atol=0.02)
    assert found.pred_ious.tolist() == pytest.approx([x["pred_iou"] for x in wanted], abs=1e-3)

    data = [f"data.{split}_json={shapes / split}.json" for split in ("train", "val")]
    resume = ["--config-file", str(run / "config.yaml"), "--resume", "--trust", "train.max_iter=42"]
    assert main(["train", *resume, *data, "train.log_period=1"]) == 0
    assert {x["iteration"] for x in runs.history(run) if "total_loss" in x} == {40, 41}


def test_a_run_of_version_2_trains_the_weights_that_its_optimiser_has_state_for():
    cfg = load_config(SAVED[0].with_name("auto_v2.yaml"))
    trunk = build(cfg, "model.backbone.bottom_up", pretrained=False).model
    frozen = {k.split("_")[0] for k, x in trunk.named_parameters() if not x.requires_grad}
    assert frozen == {"stem"}


def test_a_zoom_of_version_4_takes_up_no_masks_when_it_resumes():
    assert load_config(SAVED[0].with_name("auto_v4.yaml")).train.masks is False


def test_a_newer_config_is_refused(tmp_path):
    text = config_text(load_config("auto.py"))
    newer = text.replace(
        f"format_version: {FORMAT_VERSION}", f"format_version: {FORMAT_VERSION + 1}"
    )
    (tmp_path / "config.yaml").write_text(newer)
    with pytest.raises(UserError, match="newer iou_d2"):
        load_config(tmp_path / "config.yaml")


def test_an_old_config_keeps_the_defaults_that_it_relied_on():
    cfg = load_config(SAVED[0].with_name("auto_v3.yaml"))
    zoom = build(cfg, "model.zoom", **without_downloads(cfg.model.zoom))
    assert (zoom.rescoring.neighbour_weight, zoom.lessons.negative_fraction) == (1, 0.2)
    assert build(cfg, "dataloader.train.mapper.mosaic").random_crop_prob == 0.15


def test_detectron2s_checkpointer_loads_the_zoom_of_checkpoint_format_1(tmp_path):
    model = models.tiny_model(methods="zoom")
    old = {"zoom.seen": torch.full((3,), 7.0), "zoom.met": torch.ones(3, 64)}
    torch.save({"model": old, "format_version": 1}, tmp_path / "old.pth")
    DetectionCheckpointer(model).load(str(tmp_path / "old.pth"))
    assert model.zoom.class_counts.tolist() == [7] * 3
    assert set(read_weights(str(tmp_path / "old.pth")).tensors) <= set(model.state_dict())
