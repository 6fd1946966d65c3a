"""Box voting: the duplicates that NMS removes are further opinions on where the object is."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from ...ops import nms
from ..boxes import class_iou, in_chunks, rows_where

# Detections vote in chunks of this many, which keeps memory linear in the candidates.
_CHUNK = 256
# At the default sharpness, a candidate that overlaps less than this has under 1/1000 of a vote.
_LEAST_VOTER_IOU = 0.4
# A predicted IoU of 0 would erase the order of the scores.
_LEAST_PREDICTED_IOU = 0.01


@dataclass(kw_only=True)
class BoxVoting:
    """Replaces each detection by a mean of its class's candidates, as the IoU branch moved them.

    A candidate weighs its score times its IoU with the detection to the power `sharpness`, so a
    neighbouring object has almost no say.

    Args:
        iou_power: the score is multiplied by the voters' mean predicted IoU to this power.
        duplicate_iou: of detections that end up overlapping more than this, the best stays.
    """

    sharpness: float = 8.0
    iou_power: float = 0.5
    duplicate_iou: float = 0.7

    def __post_init__(self) -> None:
        if self.sharpness <= 0 or self.iou_power < 0:
            raise ValueError(f"sharpness must be positive and iou_power at least 0: {self}")

    def voters(self, candidates: Instances, picked: Tensor) -> Instances:
        """The `picked` rows, then the others near enough to matter. The branch need see no more."""
        near = torch.zeros_like(candidates.scores)
        for overlaps in _overlaps(candidates[picked], candidates):
            near = near + (overlaps - _LEAST_VOTER_IOU).relu().sum(0)
        others = rows_where(near.scatter(0, picked, torch.zeros_like(near[picked])) > 0)
        return candidates[torch.cat([picked, others])]

    def __call__(self, voters: Instances, scores: Tensor) -> Instances:
        """`voters` have `pred_ious`, and begin with the detections that have these `scores`."""
        result = voters[: scores.shape[0]]
        opinions = torch.cat([voters.pred_boxes.tensor, voters.pred_ious[:, None]], 1)
        with torch.autocast(opinions.device.type, enabled=False):
            weights = (
                overlaps**self.sharpness * voters.scores for overlaps in _overlaps(result, voters)
            )
            sums = torch.cat([chunk @ F.pad(opinions, (0, 1), value=1) for chunk in weights])
        # A box without area has not even its own vote.
        means = torch.where(sums[:, 5:] > 0, sums[:, :5] / sums[:, 5:], opinions[: scores.shape[0]])
        result.pred_boxes = Boxes(means[:, :4])
        result.scores = scores * means[:, 4].clamp(min=_LEAST_PREDICTED_IOU) ** self.iou_power
        kept = nms(result.pred_boxes.tensor, result.scores, result.pred_classes, self.duplicate_iou)
        return result[kept]


def _overlaps(detections: Instances, candidates: Instances) -> Iterator[Tensor]:
    """Chunks of [detections, candidates]."""
    columns = (
        in_chunks(column, _CHUNK)
        for column in (detections.pred_boxes.tensor, detections.pred_classes)
    )
    for boxes, classes in zip(*columns, strict=True):
        yield class_iou(boxes, classes, candidates.pred_boxes.tensor, candidates.pred_classes)
