"""RetinaNet with slots for the losses, the IoU branch and suppression."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import get_norm
from detectron2.modeling.meta_arch.retinanet import RetinaNet, RetinaNetHead
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ..boxes import rows_where
from ..iou.ascent import GradientAscent
from ..iou.branch import IoUBranch
from ..iou.selection import Selection
from ..iou.suppression import Suppression
from ..iou.voting import BoxVoting
from ..proposal_generator.rpn import check_anchor_count
from ..sampling.losses import BoxLoss, require_smooth_l1
from ..sampling.matches import Matches, Samples, match
from ..zoom.zoom import Zoom
from .detector import Detector

# Detectron2 starts its running mean of the number of positives here.
_FIRST_NORMALIZER = 100


class NormedRetinaNetHead(RetinaNetHead):
    """`RetinaNetHead` that also builds with `norm="GN"`, which fails in Detectron2 0.6."""

    def __init__(self, *, norm: str = "", **stock: Any) -> None:
        super().__init__(norm=_group_norm if norm == "GN" else norm, **stock)


def _group_norm(channels: int) -> nn.Module:
    # The stock constructor probes the norm with one channel, which 32 groups cannot divide.
    return nn.Identity() if channels == 1 else get_norm("GN", channels)


class IoURetinaNet(Detector, RetinaNet):
    """With no slot filled it has `RetinaNet`'s parameter names, losses and detections."""

    # A subclass of the stock class that has its own of these would bypass the slots, or they it.
    BYPASSED = ("forward", "forward_training", "forward_inference", "losses", "label_anchors")

    def __init__(
        self,
        *,
        box_loss: BoxLoss | None = None,
        iou_branch: IoUBranch | None = None,
        suppression: Suppression | None = None,
        voting: BoxVoting | None = None,
        refiner: GradientAscent | None = None,
        zoom: Zoom | None = None,
        freeze_detector: bool | Sequence[str] = False,
        **stock: Any,
    ) -> None:
        RetinaNet.__init__(self, **stock)
        if isinstance(self.head, RetinaNetHead):
            check_anchor_count(self.anchor_generator, self.head.bbox_pred.out_channels // 4)
        if box_loss:
            require_smooth_l1(self.box_reg_loss_type, "box_loss")
        self.head_in_features: list[str] = list(self.head_in_features)
        self.box_loss = box_loss
        self.iou_branch = iou_branch
        self.suppression = suppression or Suppression()
        self.voting = voting
        self.refiner = refiner
        _ = self.selection  # checks that the slots fit together
        self._attach(zoom, freeze_detector)

    @property
    def score_thresh(self) -> float:
        return self.test_score_thresh

    @property
    def selection(self) -> Selection:
        return Selection.of(
            self, self.score_thresh, self.test_nms_thresh, self.max_detections_per_image
        )

    def forward_training(
        self,
        images: ImageList,
        features: list[Tensor],
        predictions: list[list[Tensor]],
        gt_instances: list[Instances],
    ) -> dict[str, Tensor]:
        predictions = [[level.float() for level in levels] for levels in predictions]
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
        logits, deltas = (torch.cat(levels, 1).flatten(0, 1) for levels in per_level)
        anchors = [Boxes.cat(self.anchor_generator(features)).tensor] * len(targets)
        matches = Matches.cat(match(anchors, targets, self.anchor_matcher, self.num_classes))
        is_negative = matches.gt_classes == self.num_classes
        rows = rows_where((matches.gt_classes >= 0) & ~is_negative)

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
        normalizer = self._ema_update("loss_normalizer", max(len(rows), 1), _FIRST_NORMALIZER)
        return {name: value / normalizer for name, value in losses.items()}

    def inference(self, batched_inputs: list[dict], do_postprocess: bool = True) -> list:
        """As `GeneralizedRCNN.inference`."""
        images, features = self.features(batched_inputs)
        found = self.zoomed(
            batched_inputs, self.selection(features, self.candidates(images, features))
        )
        return self.postprocessed(batched_inputs, found) if do_postprocess else found

    def candidates(self, images: ImageList, features: dict[str, Tensor]) -> list[Instances]:
        maps = [features[name] for name in self.head_in_features]
        logits, deltas = self._transpose_dense_predictions(self.head(maps), [self.num_classes, 4])
        anchors = self.anchor_generator(maps)
        return [
            self._decode(
                [level[n] for level in logits], [level[n] for level in deltas], anchors, size
            )
            for n, size in enumerate(images.image_sizes)
        ]

    def _decode(
        self,
        logits: list[Tensor],
        deltas: list[Tensor],
        anchors: list[Boxes],
        size: tuple[int, int],
    ) -> Instances:
        """Each level's best (anchor, class) pairs above the threshold."""
        best = []
        for logit, delta, anchor in zip(logits, deltas, anchors, strict=True):
            scores = logit.flatten().float().sigmoid()
            passing = rows_where(scores > self.test_score_thresh)
            scores, order = scores[passing].topk(min(passing.shape[0], self.test_topk_candidates))
            rows, classes = passing[order] // self.num_classes, passing[order] % self.num_classes
            best.append((scores, classes, delta[rows], anchor.tensor[rows]))
        scores, classes, moves, origins = map(torch.cat, zip(*best, strict=True))
        boxes = Boxes(self.box2box_transform.apply_deltas(moves, origins))
        return Instances(size, pred_boxes=boxes, scores=scores, pred_classes=classes)

    def _named(self, features: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.head_in_features, features, strict=True))
