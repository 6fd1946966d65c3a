import pytest
import torch
from torch.testing import assert_close

from tests.support.models import detections_of, fields, make_batch, tiny_model


@pytest.mark.parametrize("methods", ["iou_net", "iou_net_plus"])
def test_masks_are_made_for_the_refined_boxes(methods):
    model, batch, seen = tiny_model("mask_rcnn", methods), make_batch(), []
    model.roi_heads.iou_branch.head.iou_pred.weight.data *= 100
    model.roi_heads.mask_pooler.register_forward_pre_hook(
        lambda _, x: seen.append(x[1][0].tensor.clone())
    )
    refined = detections_of(model, batch)[0]
    model.roi_heads.refiner = model.roi_heads.voting = None
    detections_of(model, batch)
    assert_close(2 * seen[0], refined.pred_boxes.tensor)
    assert seen[0].shape != seen[1].shape or not torch.allclose(*seen, atol=0.01)


@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet"])
def test_inference_mode_changes_nothing(kind):
    model, batch = tiny_model(kind, "iou_net,iou_net_plus"), make_batch()
    with torch.inference_mode():
        got = detections_of(model, batch)
    assert_close(list(map(fields, got)), list(map(fields, detections_of(model, batch))))
