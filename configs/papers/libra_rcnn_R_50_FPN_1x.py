"""Libra R-CNN (Pang et al. 2019), with the RPN's cap on negatives from the released config."""

from iou_d2 import add_methods

from ..faster_rcnn_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

add_methods(model, "libra")

model.proposal_generator.negatives_per_positive = 5
dataloader.train.mapper.augmentations[0].short_edge_length = [800]
