"""Boxes matched to the ground truth, and a head's predictions for them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Instances
from fvcore.nn import sigmoid_focal_loss
from torch import Tensor
from torch.nn import functional as F

from ..boxes import iou, rows_where


@dataclass
class Matches:
    """R boxes, each with the object that it overlaps most."""

    boxes: Tensor  # [R, 4]
    gt_boxes: Tensor  # [R, 4]
    gt_classes: Tensor  # [R]: 0 to K - 1 for a positive, K for a negative, -1 if ignored
    gt_ious: Tensor  # [R]
    gt_ids: Tensor  # [R]: which object, counted through the whole batch

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Tensor) -> "Matches":
        return Matches(*(column.index_select(0, rows) for column in vars(self).values()))

    @staticmethod
    def cat(parts: list["Matches"]) -> "Matches":
        return Matches(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def match(
    boxes: list[Tensor], targets: list[Instances], matcher: Matcher, num_classes: int
) -> list[Matches]:
    """Labels each image's boxes as Detectron2 does, and keeps the IoU and object that it drops."""
    matches, objects_before = [], 0
    for candidates, target in zip(boxes, targets, strict=True):
        overlaps = iou(target.gt_boxes.tensor[:, None], candidates)
        nearest, labels = matcher(overlaps)
        if len(target):
            gt_boxes = target.gt_boxes.tensor.index_select(0, nearest)
            classes = target.gt_classes[nearest].masked_fill_(labels == 0, num_classes)
            classes.masked_fill_(labels == -1, -1)
            ious = overlaps.gather(0, nearest[None])[0]
        else:
            gt_boxes, classes = candidates, torch.full_like(nearest, num_classes)
            ious = candidates.new_zeros(len(candidates))
        matches.append(Matches(candidates, gt_boxes, classes, ious, nearest + objects_before))
        objects_before += len(target)
    return matches


@dataclass
class Samples:
    """What samplers and losses see, the same for a softmax box head and for RetinaNet."""

    matches: Matches
    logits: Tensor  # [R, K + 1] for a softmax, or [R, K] for sigmoids with a focal loss
    deltas: Tensor  # [R, 4K], or [R, 4] if regression is class-agnostic
    transform: Box2BoxTransform
    focal: tuple[float, float] | None = None  # alpha and gamma

    @property
    def num_classes(self) -> int:
        return self.logits.shape[1] - (self.focal is None)

    @cached_property
    def positives(self) -> Tensor:
        """[P] row numbers."""
        classes = self.matches.gt_classes
        return rows_where((classes >= 0) & (classes < self.num_classes))

    @cached_property
    def log_probs(self) -> Tensor:
        return F.logsigmoid(self.logits) if self.focal else self.logits.log_softmax(1)

    @cached_property
    def cls_loss(self) -> Tensor:
        """[R], and 0 for ignored rows."""
        classes = self.matches.gt_classes
        if self.focal is None:
            return F.nll_loss(self.log_probs, classes, reduction="none", ignore_index=-1)
        wanted = classes[:, None] == torch.arange(self.num_classes, device=classes.device)
        losses = sigmoid_focal_loss(self.logits, wanted.to(self.logits.dtype), *self.focal)
        return losses.sum(1) * (classes >= 0)

    def class_deltas(self, rows: Tensor, classes: Tensor) -> Tensor:
        """[len(rows), 4]: each row's deltas for the given class."""
        if self.deltas.shape[1] == 4:
            return self.deltas.index_select(0, rows)
        return self.deltas.reshape(-1, 4).index_select(0, rows * self.num_classes + classes)

    def box_errors(self) -> Tensor:
        """[P, 4]: the positives' deltas less their targets."""
        matches = self.matches[self.positives]
        targets = self.transform.get_deltas(matches.boxes, matches.gt_boxes)
        return self.class_deltas(self.positives, matches.gt_classes) - targets

    def regressed_boxes(self, rows: Tensor, classes: Tensor) -> Tensor:
        deltas = self.class_deltas(rows, classes).detach()
        return self.transform.apply_deltas(deltas, self.matches.boxes.index_select(0, rows))
