import math

import pytest
import torch
from detectron2.structures import Boxes
from torch.testing import assert_close

from iou_d2.modeling.boxes import iou
from tests.support.models import losses_of, make_batch, tiny_model


def test_the_rpn_caps_its_negatives():
    rpn, target = tiny_model().proposal_generator, make_batch()[0]["instances"]
    anchors = Boxes.cat(
        rpn.anchor_generator([torch.empty(1, 1, 96 >> k, 128 >> k) for k in range(2, 7)])
    )
    rpn.negatives_per_positive = 1.5
    positives, negatives, _ = rpn.draw(anchors, target)
    assert len(negatives) == int(1.5 * len(positives)) < 128 - len(positives)
    assert len(rpn.draw(anchors, target[:0])[1]) == 1


def test_a_capped_rpn_averages_over_the_anchors_that_it_drew():
    model = tiny_model()
    model.proposal_generator.negatives_per_positive = 1.5
    for parameter in model.proposal_generator.rpn_head.objectness_logits.parameters():
        parameter.data.zero_()
    assert losses_of(model, make_batch())["loss_rpn_cls"].item() == pytest.approx(math.log(2))


def test_the_rpn_retries_after_running_out_of_memory(monkeypatch):
    model, batch = tiny_model(), make_batch()
    expected, errors = losses_of(model, batch), [RuntimeError("CUDA out of memory. ")]

    def failing_once(*boxes):
        if errors:
            raise errors.pop()
        return iou(*boxes)

    monkeypatch.setattr("iou_d2.modeling.proposal_generator.rpn.iou", failing_once)
    assert_close(losses_of(model, batch), expected)
    assert not errors
