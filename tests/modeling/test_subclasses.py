import pytest
from detectron2 import modeling as d2
from detectron2.config import instantiate
from detectron2.modeling.roi_heads import FastRCNNOutputLayers

import iou_d2
from iou_d2.config import build
from iou_d2.errors import UserError
from tests.support.methods import check_training_step
from tests.support.models import detections_of, losses_of, make_batch, tiny_config, tiny_model


def test_parts_replaced_after_construction_are_used():
    model, batch = tiny_model(methods="iou_head"), make_batch()
    heads = model.roi_heads
    transform = heads.box_predictor.box2box_transform
    heads.box_predictor = FastRCNNOutputLayers(
        32, box2box_transform=transform, num_classes=3, test_topk_per_image=2
    )
    check_training_step(model, batch)
    assert [len(x) for x in detections_of(model, batch)] == [2, 2]


class OwnLosses(FastRCNNOutputLayers):
    def losses(self, predictions, proposals):
        return super().losses(predictions, proposals) | {
            "loss_mine": predictions[0].square().mean()
        }


class OwnInference(FastRCNNOutputLayers):
    def inference(self, predictions, proposals):
        found, rows = super().inference(predictions, proposals)
        return [x[:1] for x in found], rows


class OwnMasks(d2.StandardROIHeads):
    def _forward_mask(self, features, instances):
        return {"loss_mine": features["p2"].square().mean()} if self.training else instances


class OwnBoxes(d2.StandardROIHeads):
    def _forward_box(self, features, proposals):
        return super()._forward_box(features, proposals)


def with_own(part, methods):
    cfg = tiny_config()
    if issubclass(part, FastRCNNOutputLayers):
        cfg.model.roi_heads.box_predictor._target_ = part
    else:
        cfg.model.roi_heads._target_ = part
        del cfg.model.roi_heads["suppression"]
    iou_d2.add_methods(cfg, methods)
    return build(cfg, "model")


def test_a_subclass_keeps_its_own_methods():
    batch = make_batch()
    assert "loss_mine" in losses_of(with_own(OwnLosses, "ohem,iou_net"), batch)
    assert {"loss_mine", "loss_carl", "loss_iou"} <= losses_of(
        with_own(OwnMasks, "pisa,iou_net"), batch
    ).keys()
    assert [len(x.pred_ious) for x in detections_of(with_own(OwnInference, "refine"), batch)] == [
        1,
        1,
    ]
    check_training_step(with_own(OwnBoxes, "bfp"), batch)


@pytest.mark.parametrize(
    ("part", "methods"),
    [(OwnLosses, "carl"), (OwnLosses, "integral"), (OwnInference, "soft_nms"), (OwnBoxes, "pisa")],
)
def test_a_method_that_would_bypass_a_subclass_is_refused(part, methods):
    with pytest.raises(UserError, match=part.__name__):
        with_own(part, methods)


def test_our_roi_heads_alone_in_a_stock_model():
    cfg = tiny_config(methods="cascade,pisa,iou_net")
    cfg.model._target_, cfg.model.proposal_generator._target_ = (
        d2.GeneralizedRCNN,
        d2.proposal_generator.RPN,
    )
    model = instantiate(cfg.model)
    assert "loss_iou" in check_training_step(model, make_batch())
    assert detections_of(model, make_batch())[0].has("pred_ious")
