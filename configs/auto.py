"""The default: a small cascade on ConvNeXt, with zoom. It fits itself to the data and the device.

Zoom does the fine work on the full-size image, so the detector needs no stride-4 level. Training
on crops keeps the cost of a step the same at any image size.
"""

import detectron2.data.transforms as T
from detectron2.config import LazyCall as L

from iou_d2 import add_methods
from iou_d2.modeling import TimmBackbone

from .small.faster_rcnn_R_18_FPN import data, dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up = L(TimmBackbone)(
    name="convnext_atto.d2_in1k",
    out_features=["res3", "res4", "res5"],
    pretrained=True,
    freeze_at=2,
)
model.proposal_generator.in_features = ["p3", "p4", "p5", "p6"]
model.proposal_generator.head.num_anchors = 6
model.proposal_generator.anchor_generator.update(
    sizes=[[16, 28], [45, 72], [115, 160], [230, 320]], strides=[8, 16, 32, 64]
)
model.roi_heads.box_in_features = ["p3", "p4", "p5"]
model.roi_heads.box_pooler.update(scales=[1 / 8, 1 / 16, 1 / 32], canonical_box_size=160)
model.roi_heads.box_head.fc_dims = [256, 256]
model.roi_heads.box_predictor.input_shape.channels = 256

dataloader.test.mapper.augmentations[0].update(short_edge_length=448, max_size=896)
dataloader.train.mapper.augmentations = [
    L(T.ResizeShortestEdge)(short_edge_length=[314, 560], sample_style="range", max_size=1120),
    L(T.RandomCrop)(crop_type="absolute", crop_size=[352, 352]),
    L(T.RandomFlip)(horizontal=True),
]
optimizer.params.backbone_lr_factor = 0.3
train.update(init_checkpoint="", image_size="auto", epochs="auto", clip_grad_norm=5.0, report=True)

add_methods(model, "cascade,zoom")
model.zoom.lessons.boxes_per_image = 6
