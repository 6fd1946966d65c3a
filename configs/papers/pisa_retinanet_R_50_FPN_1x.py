"""PISA on RetinaNet (Cao et al. 2020): ISR-P and CARL, with the settings of the authors' code."""

from iou_d2 import add_methods

from ..retinanet_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

add_methods(model, "pisa")

model.smooth_l1_beta = 0.11
dataloader.train.mapper.augmentations[0].short_edge_length = [800]
