"""Configs that released versions saved, with every method on, and their weights' shapes.

Never regenerate these files. If a change breaks them, it needs a new format version and a
migration.
"""

from pathlib import Path

import pytest
import torch

from iou_d2.config import build, load_config
from iou_d2.errors import UserError

SAVED = sorted((Path(__file__).parent / "saved").glob("*.yaml"))


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_saved_config_still_builds_the_model_that_its_checkpoint_fits(path):
    cfg = load_config(path)
    with torch.device("meta"):
        model = build(cfg, "model")
    shapes = {f"{k} {list(v.shape)}" for k, v in model.state_dict().items() if "bottom_up" not in k}
    assert shapes == set(path.with_suffix(".txt").read_text().splitlines())
    assert build(cfg, "dataloader.train.mapper").is_train
    assert build(cfg, "lr_multiplier")(0.5) == pytest.approx(0.5)
    assert build(cfg, "optimizer", **{"params.model": model}).defaults["lr"] == 7e-4


def test_a_newer_config_is_refused(tmp_path):
    text = SAVED[0].read_text().replace("format_version: 1", "format_version: 99")
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match="newer iou_d2"):
        load_config(tmp_path / "config.yaml")
