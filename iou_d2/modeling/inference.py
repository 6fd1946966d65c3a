"""From scored candidates to detections: predict IoU, suppress, keep the best, vote, refine."""

from dataclasses import dataclass

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.func import functional_call

from ..ops import guided_nms, nms, soft_nms
from ..ops.pooling import boxes_to_rois
from .boxes import clip
from .iou_branch import IoUBranch
from .refinement import GradientAscent
from .voting import BoxVoting

DECAYS = ("hard", "linear", "gaussian")


@dataclass(kw_only=True)
class Suppression:
    """Removes duplicates within each class. The defaults give Detectron2's NMS.

    Args:
        guided: picks by predicted IoU (IoU-Net, Algorithm 1).
        decay: "hard" removes a pick's neighbours; "linear" and "gaussian" are Soft-NMS, with
            `sigma` and `min_score`.
    """

    guided: bool = False
    decay: str = "hard"
    sigma: float = 0.5
    min_score: float = 0.001

    def __post_init__(self) -> None:
        if self.decay not in DECAYS or self.sigma <= 0:
            raise ValueError(f"decay must be one of {DECAYS} and sigma positive: {self}")

    def __call__(self, candidates: Instances, nms_thresh: float, topk: int) -> Instances:
        """One image's survivors by falling score: all of them if `topk` is negative."""
        return _rescored(candidates, *self.pick(candidates, nms_thresh, topk))

    def pick(self, candidates: Instances, nms_thresh: float, topk: int) -> tuple[Tensor, Tensor]:
        """The survivors' rows and scores."""
        boxes, classes = candidates.pred_boxes.tensor, candidates.pred_classes
        scores = candidates.scores
        ious = candidates.pred_ious if self.guided else None
        if self.decay != "hard":
            keep, scores = soft_nms(
                boxes,
                scores,
                classes,
                nms_thresh,
                decay=self.decay,
                sigma=self.sigma,
                min_score=self.min_score,
                ious=ious,
            )
        elif ious is not None:
            keep, scores = guided_nms(boxes, scores, ious, classes, nms_thresh)
        else:
            keep = nms(boxes, scores, classes, nms_thresh)
            scores = scores[keep]
        best = slice(None if topk < 0 else topk)
        return keep[best], scores[best]


def _rescored(candidates: Instances, rows: Tensor, scores: Tensor) -> Instances:
    survivors = candidates[rows]
    survivors.scores = scores
    return survivors


@dataclass(kw_only=True)
class Selection:
    """The test-time slots that every detector shares. It is no module: the host owns the branch."""

    iou_branch: IoUBranch | None
    suppression: Suppression
    voting: BoxVoting | None
    refiner: GradientAscent | None
    nms_thresh: float
    topk: int

    def __post_init__(self) -> None:
        if self.iou_branch is None and (self.suppression.guided or self.voting or self.refiner):
            raise ValueError(
                "suppression.guided, voting and refiner need an iou_branch: add `iou_head`"
            )

    def __call__(self, features: dict[str, Tensor], candidates: list[Instances]) -> list[Instances]:
        if self.suppression.guided:
            candidates = self.assess(features, candidates)
        picks = [self.suppression.pick(x, self.nms_thresh, self.topk) for x in candidates]
        if self.voting:
            narrowed = [
                self.voting.voters(x, rows) for x, (rows, _) in zip(candidates, picks, strict=True)
            ]
            voters = self.assess(features, narrowed, move_edges=True)
            detections = [
                self.voting(x, scores) for x, (_, scores) in zip(voters, picks, strict=True)
            ]
        else:
            detections = [_rescored(x, *pick) for x, pick in zip(candidates, picks, strict=True)]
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
        # Autograd cannot keep tensors made under inference mode, so those are copied.
        with torch.inference_mode(False), torch.no_grad():
            maps = [features[name].detach() for name in branch.in_features]
            maps = [x.clone() if refiner and x.is_inference() else x for x in maps]
            rois = boxes_to_rois([clip(x.pred_boxes.tensor, x.image_size) for x in instances])
            classes = torch.cat([x.pred_classes for x in instances])
            levels = branch.pooler.assign_levels(rois[:, 1:])
            constants = {name: x.detach() for name, x in branch.named_parameters()}

        def objective(boxes: Tensor, rows: Tensor) -> Tensor:
            moved = torch.cat([rois[rows, :1], boxes], 1)
            return functional_call(branch, constants, (maps, moved, levels[rows], classes[rows]))[0]

        if refiner:
            boxes, ious = refiner(objective, rois[:, 1:])
        else:
            ious, moved = branch(maps, rois, levels, classes)
            boxes = moved if move_edges else rois[:, 1:]
        counts = [len(x) for x in instances]
        results = [Instances(x.image_size, **x.get_fields()) for x in instances]
        for result, *columns in zip(results, boxes.split(counts), ious.split(counts), strict=True):
            result.pred_boxes = Boxes(clip(columns[0], result.image_size))
            result.pred_ious = columns[1].clamp(0, 1)
        return results

    def tighten(self, features: dict[str, Tensor], instances: list[Instances]) -> list[Instances]:
        """Moves boxes that have no duplicates to vote: by the head's offsets, or else by ascent."""
        assert self.iou_branch is not None
        if self.iou_branch.head.offset_pred is None:
            return self.assess(features, instances, self.refiner or GradientAscent())
        moved = self.assess(features, instances, move_edges=True)
        return self.assess(features, moved, self.refiner)
