"""From scored candidates to detections: predict IoU, suppress, keep the best, vote, refine."""

from dataclasses import dataclass

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ...ops.pooling import boxes_to_rois
from ..boxes import clip, in_chunks, rows_where, split_like
from .ascent import GradientAscent
from .branch import IoUBranch
from .suppression import Suppression, rescored
from .voting import BoxVoting

# The branch sees this many boxes at a time, however many classes make candidates.
_CHUNK = 4096


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A view of the test-time slots of a detector. To change one, set it on its host."""

    iou_branch: IoUBranch | None
    suppression: Suppression
    voting: BoxVoting | None
    refiner: GradientAscent | None
    score_thresh: float
    nms_thresh: float
    topk: int

    def __post_init__(self) -> None:
        if self.iou_branch is None and (self.suppression.guided or self.voting or self.refiner):
            raise ValueError(
                "suppression.guided, voting and refiner need an iou_branch: add `iou_head`"
            )

    @classmethod
    def of(cls, host: nn.Module, score_thresh: float, nms_thresh: float, topk: int) -> "Selection":
        slots = {
            name: getattr(host, name) for name in ("iou_branch", "suppression", "voting", "refiner")
        }
        return cls(**slots, score_thresh=score_thresh, nms_thresh=nms_thresh, topk=topk)

    def __call__(self, features: dict[str, Tensor], candidates: list[Instances]) -> list[Instances]:
        if self.suppression.guided:
            candidates = self.assess(features, candidates)
        picks = [self.suppression.pick(image, self.nms_thresh, self.topk) for image in candidates]
        if self.voting:
            narrowed = [
                self.voting.voters(image, rows)
                for image, (rows, _) in zip(candidates, picks, strict=True)
            ]
            voters = self.assess(features, narrowed, move_edges=True)
            detections = [
                self.voting(image, scores) for image, (_, scores) in zip(voters, picks, strict=True)
            ]
        else:
            detections = [
                rescored(image, *pick) for image, pick in zip(candidates, picks, strict=True)
            ]
        if self.voting or self.suppression.decay != "hard":  # these lower scores
            detections = [
                image[rows_where(image.scores > self.score_thresh)] for image in detections
            ]
        if self.iou_branch and (self.refiner or self.voting or not self.suppression.guided):
            detections = self.assess(features, detections, self.refiner)
        return detections

    def assess(
        self,
        features: dict[str, Tensor],
        instances: list[Instances],
        refiner: GradientAscent | None = None,
        *,
        move_edges: bool = False,
    ) -> list[Instances]:
        """Copies with `pred_ious`, clipped to the image.

        A `refiner` moves the boxes and predicts for where they end. `move_edges` applies the
        head's offsets, and predicts for where the boxes were.
        """
        branch = self.iou_branch
        assert branch is not None
        maps = [features[name] for name in branch.in_features]
        given = [clip(image.pred_boxes.tensor, image.image_size) for image in instances]
        all_classes = torch.cat([image.pred_classes for image in instances])
        parts = []
        for rois, classes in zip(
            in_chunks(boxes_to_rois(given), _CHUNK), in_chunks(all_classes, _CHUNK), strict=True
        ):
            inputs = maps, rois, branch.pooler.assign_levels(rois[:, 1:]), classes
            if refiner:
                parts.append(refiner(branch.objective(*inputs), rois[:, 1:]))
            else:
                ious, moved = branch(*inputs)
                parts.append((moved if move_edges else rois[:, 1:], ious))
        columns = (split_like(torch.cat(column), given) for column in zip(*parts, strict=True))
        results = [Instances(image.image_size, **image.get_fields()) for image in instances]
        for result, boxes, ious in zip(results, *columns, strict=True):
            result.pred_boxes = Boxes(clip(boxes, result.image_size))
            result.pred_ious = ious.clamp(0, 1)
        return results

    def tighten(self, features: dict[str, Tensor], instances: list[Instances]) -> list[Instances]:
        """Moves boxes that have no duplicates to vote: by the head's offsets, or else by ascent."""
        assert self.iou_branch is not None
        if self.iou_branch.head.offset_pred is None:
            return self.assess(features, instances, self.refiner or GradientAscent())
        moved = self.assess(features, instances, move_edges=True)
        return self.assess(features, moved, self.refiner)
