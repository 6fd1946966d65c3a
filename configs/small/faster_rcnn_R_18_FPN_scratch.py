"""Starts from random weights, which frozen norms cannot do."""

from .faster_rcnn_R_18_FPN import data, dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.stages.norm = "BN"
model.backbone.bottom_up.freeze_at = 0
optimizer.params.backbone_lr_factor = 1.0
train.init_checkpoint = ""
