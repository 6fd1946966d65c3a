"""RetinaNet with slots for the losses, the IoU branch and suppression."""

from typing import Any

import torch
from detectron2.layers import get_norm
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.meta_arch.retinanet import RetinaNet, RetinaNetHead
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from .detector import Detector
from .inference import Selection, Suppression
from .iou_branch import IoUBranch
from .losses import BoxLoss, require_smooth_l1
from .refinement import GradientAscent
from .rpn import check_anchor_count
from .samples import Matches, Samples, match
from .voting import BoxVoting


class NormedRetinaNetHead(RetinaNetHead):
    """`RetinaNetHead` that also builds with `norm="GN"`, which fails in Detectron2 0.6."""

    def __init__(self, *, norm: str = "", **stock: Any) -> None:
        super().__init__(norm=_group_norm if norm == "GN" else norm, **stock)


def _group_norm(channels: int) -> nn.Module:
    # The stock constructor probes the norm with one channel, which 32 groups cannot divide.
    return nn.Identity() if channels == 1 else get_norm("GN", channels)


class _NarrowSafeConv2d(nn.Conv2d):
    """In bfloat16, oneDNN returns garbage as the weight gradient at stride 2 on a single column."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[3] > 1:
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class IoURetinaNet(Detector, RetinaNet):
    """With no slot filled it has `RetinaNet`'s parameter names, losses and detections."""

    def __init__(
        self,
        *,
        box_loss: BoxLoss | None = None,
        iou_branch: IoUBranch | None = None,
        suppression: Suppression | None = None,
        voting: BoxVoting | None = None,
        refiner: GradientAscent | None = None,
        freeze_detector: bool = False,
        **stock: Any,
    ) -> None:
        RetinaNet.__init__(self, **stock)
        check_anchor_count(self.anchor_generator, self.head.bbox_pred.out_channels // 4)
        if box_loss:
            require_smooth_l1(self.box_reg_loss_type, "box_loss")
        self.head_in_features: list[str] = list(self.head_in_features)
        if isinstance(top := getattr(self.backbone, "top_block", None), LastLevelP6P7):
            top.p6.__class__ = top.p7.__class__ = _NarrowSafeConv2d
        self.box_loss = box_loss
        self.iou_branch = iou_branch
        self._selection = Selection(
            iou_branch=iou_branch,
            suppression=suppression or Suppression(),
            voting=voting,
            refiner=refiner,
            nms_thresh=self.test_nms_thresh,
            topk=self.max_detections_per_image,
        )
        self._finish(freeze_detector)

    @property
    def selection(self) -> Selection:
        return self._selection

    def forward_training(
        self,
        images: ImageList,
        features: list[Tensor],
        predictions: list[list[Tensor]],
        gt_instances: list[Instances],
    ) -> dict[str, Tensor]:
        predictions = [[x.float() for x in levels] for levels in predictions]
        if self.box_reg_loss_type == "smooth_l1":
            losses = self._losses(features, predictions, gt_instances)
        else:
            losses = super().forward_training(images, features, predictions, gt_instances)
        if self.iou_branch:
            losses |= self.iou_branch.losses(self._named(features), gt_instances)
        return losses

    def _losses(
        self, features: list[Tensor], predictions: list[list[Tensor]], targets: list[Instances]
    ) -> dict[str, Tensor]:
        per_level = self._transpose_dense_predictions(predictions, [self.num_classes, 4])
        logits, deltas = (torch.cat(x, 1).flatten(0, 1) for x in per_level)
        anchors = [Boxes.cat(self.anchor_generator(features)).tensor] * len(targets)
        matches = Matches.cat(match(anchors, targets, self.anchor_matcher, self.num_classes))
        is_negative = matches.gt_classes == self.num_classes
        rows = ((matches.gt_classes >= 0) & ~is_negative).nonzero()[:, 0]

        # The methods touch only positives. For the many negatives the focal loss is simpler.
        alpha, gamma = focal = self.focal_loss_alpha, self.focal_loss_gamma
        background = (logits.sigmoid() ** gamma * F.softplus(logits)).sum(1) * is_negative
        outputs = logits.index_select(0, rows), deltas.index_select(0, rows)
        samples = Samples(matches[rows], *outputs, self.box2box_transform, focal)
        box_loss = self.box_loss or BoxLoss()
        losses = box_loss.regression(samples, self.smooth_l1_beta)
        losses["loss_cls"] = (
            box_loss.classification(samples) + (1 - max(alpha, 0)) * background.sum()
        )
        normalizer = self._ema_update("loss_normalizer", max(len(rows), 1), 100)
        return {name: value / normalizer for name, value in losses.items()}

    def forward_inference(
        self, images: ImageList, features: list[Tensor], predictions: list[list[Tensor]]
    ) -> list[Instances]:
        return self.selection(self._named(features), self._decode(images, features, predictions))

    def candidates(self, images: ImageList, features: dict[str, Tensor]) -> list[Instances]:
        maps = [features[name] for name in self.head_in_features]
        return self._decode(images, maps, self.head(maps))

    def _decode(
        self, images: ImageList, features: list[Tensor], predictions: list[list[Tensor]]
    ) -> list[Instances]:
        logits, deltas = self._transpose_dense_predictions(predictions, [self.num_classes, 4])
        anchors = self.anchor_generator(features)
        return [
            self._decode_multi_level_predictions(
                anchors,
                [x[n].float().sigmoid() for x in logits],
                [x[n] for x in deltas],
                self.test_score_thresh,
                self.test_topk_candidates,
                size,
            )
            for n, size in enumerate(images.image_sizes)
        ]

    def _named(self, features: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.head_in_features, features, strict=True))
