"""PISA's hierarchical local rank, and the loss weights that follow from it (Cao et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops import nms_leaders
from ..boxes import iou
from .matches import Samples

# ISR-N suppresses from its threshold on, and NMS only above it.
_JUST_BELOW = 1e-7


def rank_in_group(groups: Tensor) -> Tensor:
    """[R] -> [R]: how many earlier rows have the same group."""
    ordered, order = groups.sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(0, order, ranks)


def hierarchical_order(keys: Tensor, groups: Tensor) -> Tensor:
    """Row numbers: every group's best by falling key, then every second best, and so on."""
    by_key = keys.argsort(descending=True, stable=True)
    return by_key[rank_in_group(groups[by_key]).argsort(stable=True)]


def positive_ranks(samples: Samples) -> tuple[Tensor, Tensor]:
    """IoU-HLR: the positives' rows, and the rank of each within its class."""
    rows = samples.positives
    matches = samples.matches[rows]
    ious = iou(samples.regressed_boxes(rows, matches.gt_classes), matches.gt_boxes.float())
    order = hierarchical_order(ious, matches.gt_ids)
    return rows[order], rank_in_group(matches.gt_classes[order])


@dataclass(kw_only=True)
class RankWeights:
    """Turns an importance u in (0, 1] into the weight (bias + (1 - bias) u) ^ power."""

    power: float
    bias: float = 0.0

    def __post_init__(self) -> None:
        if self.power < 0 or not 0 <= self.bias <= 1:
            raise ValueError(f"power must be at least 0 and bias in [0, 1]: {self}")

    def weights(self, importance: Tensor, losses: Tensor) -> Tensor:
        """Scaled so that the weighted losses keep their sum."""
        weights = (self.bias + (1 - self.bias) * importance) ** self.power
        weighted = (weights * losses).sum()
        # Samples classified with certainty have no loss to keep.
        return weights * torch.where(weighted > 1e-30, losses.sum() / weighted, 1)


@dataclass(kw_only=True)
class IoURankWeights(RankWeights):
    """ISR-P: ranks each class's positives by the IoU of their regressed box, object by object."""

    power: float = 2.0

    @torch.no_grad()
    def __call__(self, samples: Samples, losses: Tensor) -> Tensor:
        """The [R] classification losses -> their [R] weights, which are 1 for negatives."""
        weights = torch.ones_like(losses)
        if len(samples.positives):
            rows, ranks = positive_ranks(samples)
            weights[rows] = self.weights(
                1 - ranks.to(losses.dtype) / (ranks.max() + 1), losses[rows]
            )
        return weights


@dataclass(kw_only=True)
class ScoreRankWeights(RankWeights):
    """ISR-N: ranks one image's negatives by their best foreground score, cluster by cluster.

    Only those scoring above `score_thresh` are ranked. A cluster is a regressed box with those
    that it suppresses at `nms_thresh`, whatever their classes.
    """

    power: float = 0.5
    score_thresh: float = 0.05
    nms_thresh: float = 0.5

    def importance(self, samples: Samples, negatives: Tensor, quota: int) -> Tensor | None:
        """[R]: 1 for the first in rank, falling from there; 0 if not ranked. None if none is."""
        foreground = samples.log_probs[:, :-1]
        best = foreground.amax(1).exp()
        rows = negatives[best[negatives] > self.score_thresh]
        if not len(rows):
            return None
        importance = torch.zeros_like(best)
        boxes = samples.regressed_boxes(rows, foreground.index_select(0, rows).argmax(1))
        threshold = self.nms_thresh - _JUST_BELOW
        clusters = nms_leaders(boxes, best[rows], torch.zeros_like(rows), threshold)
        ranks = torch.arange(len(rows), dtype=best.dtype, device=rows.device)
        ranked = rows[hierarchical_order(best[rows], clusters)]
        importance[ranked] = 1 - ranks / max(quota, len(rows))
        return importance

    def __call__(self, importance: Tensor, losses: Tensor) -> Tensor:
        """Weights for the chosen negatives. Unranked ones count as the last that is ranked."""
        ranked = importance > 0
        return self.weights(importance.where(ranked, importance.where(ranked, 1).min()), losses)
