"""Cascade R-CNN (Cai and Vasconcelos 2018), with the losses and ensemble of the authors' code."""

from iou_d2 import add_methods

from ..faster_rcnn_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

add_methods(model, "cascade")

for _predictor, _weight in zip(model.roi_heads.box_predictors, [1.0, 0.5, 0.25], strict=True):
    _predictor.update(loss_weight=_weight, smooth_l1_beta=1.0)
model.roi_heads.update(scale_gradient=False, test_on_last_boxes=True)
model.proposal_generator.post_nms_topk = [2000, 1000]
dataloader.train.mapper.augmentations[0].short_edge_length = [800]
