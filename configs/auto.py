"""The default: a small cascade on ConvNeXt, with zoom. It fits itself to the data and the device.

Zoom does the fine work on the full-size image, so the detector needs no stride-4 level. Training
on mosaics keeps the cost of a step the same at any image size.
"""

import detectron2.data.transforms as T
from detectron2.config import LazyCall as L

from iou_d2 import add_methods
from iou_d2.data import Mosaic, RandomSymmetry, Scales, Symmetries
from iou_d2.modeling import TimmBackbone

from .common.optim import Muon as optimizer
from .common.optim import flat_then_linear as lr_multiplier
from .small.faster_rcnn_R_18_FPN import data, dataloader, model, train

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
model.roi_heads.update(batch_size_per_image=96, positive_fraction=0.33)
model.roi_heads.box_pooler.update(
    output_size=5, scales=[1 / 8, 1 / 16, 1 / 32], canonical_box_size=160
)
model.roi_heads.box_head.input_shape.update(height=5, width=5)
model.roi_heads.box_head.fc_dims = [256, 256]
model.roi_heads.box_predictor.input_shape.channels = 256
model.roi_heads.box_predictor.test_score_thresh = 0.02

dataloader.test.mapper.augmentations[0].update(short_edge_length=448, max_size=896)
dataloader.train.mapper.augmentations = [
    L(T.ResizeShortestEdge)(short_edge_length=[314, 560], sample_style="range", max_size=1120),
    L(RandomSymmetry)(symmetries=L(Symmetries)()),
]
dataloader.train.mapper.mosaic = L(Mosaic)(size=352, scales="${train.scales}")
dataloader.train.dataset.update(filter_empty=False, filter_unlabelled=True)
dataloader.train.aspect_ratio_grouping = False
train.update(init_checkpoint="", image_size="auto", epochs="auto", clip_grad_norm=5.0, report=True)
train.scales = L(Scales)(size="${dataloader.test.mapper.augmentations.0.short_edge_length}")

add_methods(model, "cascade,zoom", dataloader=dataloader, optimizer=optimizer)
model.zoom.lessons.boxes_per_image = 6
