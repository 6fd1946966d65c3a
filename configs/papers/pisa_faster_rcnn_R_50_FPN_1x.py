"""PISA (Cao et al. 2020), with the settings of the authors' code."""

from iou_d2 import add_methods

from ..faster_rcnn_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

add_methods(model, "pisa")

model.roi_heads.box_predictor.smooth_l1_beta = 1.0
model.proposal_generator.update(pre_nms_topk=[2000, 2000], post_nms_topk=[2000, 2000])
dataloader.train.mapper.augmentations[0].short_edge_length = [800]
