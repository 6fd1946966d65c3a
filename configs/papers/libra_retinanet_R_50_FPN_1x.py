"""Libra RetinaNet (Pang et al. 2019): the balanced pyramid and Balanced L1, without sampling."""

from iou_d2 import add_methods

from ..retinanet_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

add_methods(model, "libra")

dataloader.train.mapper.augmentations[0].short_edge_length = [800]
