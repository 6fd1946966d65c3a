"""Zoom alone: learns from annotations to tighten any detector's boxes, and labels."""

from detectron2.config import LazyCall as L

from iou_d2.evaluation import LooseningMapper, RecoveryScorer
from iou_d2.modeling import BoxRefiner, Rescoring, TimmBackbone, Zoom, ZoomJitter, ZoomNetwork

from .common.data import data, dataloader
from .common.optim import Muon as optimizer
from .common.optim import flat_then_linear as lr_multiplier
from .common.train import train

model = L(BoxRefiner)(
    zoom=L(Zoom)(
        network=L(ZoomNetwork)(
            backbone=L(TimmBackbone)(
                name="convnext_atto.d2_in1k",
                out_features=["res2", "res3", "res4"],
                pretrained=True,
                freeze_at=2,
                pixel_mean=[0.0, 0.0, 0.0],
                pixel_std=[1.0, 1.0, 1.0],
                input_format="${....input_format}",
            ),
            num_classes="${...num_classes}",
            crop_size=96,
            context=0.3,
            width=48,
            masks=False,  # train_net.py takes this from the data
        ),
        lessons=L(ZoomJitter)(
            boxes_per_image=4, noise=[0.02, 0.19], negative_fraction=0.2, label_noise=0.0
        ),
        min_score=0.12,
        rescoring=L(Rescoring)(
            odds_power=4.0,
            score_power=0.1,
            class_power=1.0,
            duplicate_iou=0.8,
            neighbour_iou=0.5,
            neighbour_weight=0.3,
        ),
    ),
    num_classes=80,  # train_net.py takes this from the data
    input_format="RGB",
)

dataloader.train.mapper.update(augmentations=[], augment=False)
dataloader.train.update(total_batch_size=8, aspect_ratio_grouping=False, num_workers=0)
dataloader.test.mapper = L(LooseningMapper)(
    noise=0.1, is_train=False, augmentations=[], augment=False, image_format="${model.input_format}"
)
dataloader.evaluator = L(RecoveryScorer)()
dataloader.train.dataset.names = dataloader.test.dataset.names = ""

train.update(init_checkpoint="", max_iter=1400, clip_grad_norm=5.0, eval_period=0)
train.amp.enabled = None  # auto
train.checkpointer.update(period=500, max_to_keep=1)
