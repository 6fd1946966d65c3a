"""The table of methods, and what every model must pass."""

import torch

from iou_d2.methods import METHODS as TABLE
from tests.support.models import detections_of, fields, losses_of

METHODS = {name: x for name, x in TABLE.items() if x.edit}
TRAINING = [name for name in METHODS if name != "freeze"]
ONE_STAGE = [name for name in TRAINING if not METHODS[name].two_stage_only]
EVERYTHING = {
    "faster_rcnn": ",".join(TRAINING),
    "mask_rcnn": ",".join(TRAINING),
    "retinanet": ",".join(ONE_STAGE),
}


def check_training_step(model, batch):
    model.zero_grad()
    losses = losses_of(model, batch)
    assert all(loss.isfinite() for loss in losses.values()), losses
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None) == parameter.requires_grad, name
        assert parameter.grad is None or parameter.grad.isfinite().all(), name
    return losses


def check_inference(model, batch):
    for result in detections_of(model, batch):
        assert len(result) > 0
        assert all(x.isfinite().all() for x in fields(result).values())
        assert result.scores.dtype == result.pred_boxes.tensor.dtype == torch.float32
        assert (result.scores.diff() <= 0).all()
        assert result.has("pred_ious") == bool(model.selection.iou_branch or model.zoom)
