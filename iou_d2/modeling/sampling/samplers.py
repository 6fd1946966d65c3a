"""Which of an image's boxes a box head trains on: Libra R-CNN's samplers, OHEM and ISR-N.

Strata share a quota among groups and a priority orders the boxes in each, so any two combine.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...ops import nms_leaders
from ..boxes import rows_where
from .matches import Matches, Samples
from .ranking import ScoreRankWeights, rank_in_group

# Lists the candidates by falling priority. Each call breaks ties afresh, at random.
Order = Callable[[], Tensor]


def _order(count: int, priority: Tensor | None, device: torch.device) -> Tensor:
    shuffled = torch.randperm(count, device=device)
    if priority is None:
        return shuffled
    return shuffled[priority[shuffled].argsort(descending=True, stable=True)]


def _fair_shares_first(groups: Tensor, share: int | Tensor, order: Order) -> Tensor:
    """All candidates: first up to `share` from each group, then the others."""
    first = order()
    beyond = rank_in_group(groups[first]) >= share
    beyond = torch.empty_like(beyond).scatter_(0, first, beyond)
    # In the first order, what is left of small groups would come last.
    second = order()
    return second[beyond[second].argsort(stable=True)]


@dataclass
class PerInstance:
    """Instance-balanced positives: up to round(quota / objects) + 1 from each object first."""

    def __call__(self, gt_ids: Tensor, quota: int, order: Order) -> Tensor:
        objects = gt_ids.sort().values.diff().count_nonzero() + 1
        return _fair_shares_first(gt_ids, (quota / objects).round() + 1, order)[:quota]


@dataclass(kw_only=True)
class IoUBins:
    """IoU-balanced negatives: an equal share from each of `num_bins` equal ranges of IoU.

    The bins end where negatives end, as in the paper. With `floor_iou` they start there, and
    `floor_fraction` of the quota goes to the boxes below it (or at it, if it is 0).
    """

    num_bins: int = 3
    floor_iou: float | None = None
    floor_fraction: float = 0.0

    def __post_init__(self) -> None:
        if self.num_bins < 1 or not 0 <= self.floor_fraction <= 1 or (self.floor_iou or 0) < 0:
            raise ValueError(
                f"num_bins must be positive, floor_fraction in [0, 1] and floor_iou None or at "
                f"least 0: {self}"
            )

    def __call__(self, ious: Tensor, quota: int, order: Order, *, max_iou: float) -> Tensor:
        low, owed = self.floor_iou or 0, int(quota * (1 - self.floor_fraction))
        bins = ((ious - low) * (self.num_bins / max(max_iou - low, 1e-6))).long()
        bins.clamp_(0, self.num_bins - 1)
        if self.floor_iou is None:
            return _fair_shares_first(bins, owed // self.num_bins, order)[:quota]
        on_floor = (ious < low) | (ious == 0)
        ranked = _fair_shares_first(bins.masked_fill(on_floor, -1), owed // self.num_bins, order)
        binned = ~on_floor[ranked]
        # First what the bins owe, then the floor, then the rest of the bins.
        tier = torch.where(binned, torch.where(binned.cumsum(0) > owed, 2, 0), 1)
        return ranked[tier.argsort(stable=True)[:quota]]


@dataclass(kw_only=True)
class HighestLoss:
    """OHEM (Shrivastava et al. 2016). The defaults are the paper's.

    MMDetection's form has `quotas=True`, `box_loss=False` and `nms_thresh=None`.

    Args:
        positives: mines positives too. Otherwise they are drawn at random.
        quotas: keeps the usual share of positives. Otherwise it takes the hardest of all boxes.
        box_loss: ranks by the classification loss plus the L1 box loss.
        nms_thresh: a box that overlaps a harder one by more than this comes last.
    """

    positives: bool = True
    quotas: bool = False
    box_loss: bool = True
    nms_thresh: float | None = 0.7

    def __call__(self, samples: Samples) -> Tensor:
        """[R] priorities."""
        losses, matches = samples.cls_loss, samples.matches
        if self.box_loss:
            losses = losses.index_add(0, samples.positives, samples.box_errors().abs().sum(1))
        if self.nms_thresh is None:
            return losses
        leaders = nms_leaders(
            matches.boxes, losses, torch.zeros_like(matches.gt_ids), self.nms_thresh
        )
        kept = leaders == torch.arange(len(losses), device=losses.device)
        return losses.where(kept, -1 / (1 + losses))


@dataclass(kw_only=True)
class Sampler:
    """Draws at random, but for the slots that are filled.

    `neg_weights` weighs the chosen negatives, and also chooses them unless `priority` does.
    """

    pos_strata: PerInstance | None = None
    neg_strata: IoUBins | None = None
    priority: HighestLoss | None = None
    neg_weights: ScoreRankWeights | None = None

    @property
    def needs_predictions(self) -> bool:
        return self.priority is not None or self.neg_weights is not None

    @torch.no_grad()
    def __call__(
        self,
        matches: Matches,
        samples: Samples | None,
        *,
        num_classes: int,
        count: int,
        positive_fraction: float,
        positive_iou: float,
    ) -> tuple[Tensor, Tensor]:
        """Up to `count` rows of one image, positives first, and their classification weights.

        `samples` holds the head's predictions for `matches`, if :attr:`needs_predictions`.
        """
        classes = matches.gt_classes
        is_positive = (classes >= 0) & (classes < num_classes)
        positives, negatives = rows_where(is_positive), rows_where(classes == num_classes)
        quota, priority, of_positives = int(count * positive_fraction), None, None
        if self.priority and samples:
            priority = self.priority(samples)
            of_positives = priority if self.priority.positives else None
            if not self.priority.quotas:
                quota = int(is_positive[priority.topk(min(count, len(priority))).indices].sum())
        positives = _choose(positives, quota, of_positives, self.pos_strata, matches.gt_ids)

        quota = min(count - len(positives), len(negatives))
        strata = partial(self.neg_strata, max_iou=positive_iou) if self.neg_strata else None
        ranking = self.neg_weights if quota else None
        importance = ranking.importance(samples, negatives, quota) if ranking and samples else None
        priority = importance if priority is None else priority
        negatives = _choose(negatives, quota, priority, strata, matches.gt_ious)
        weights = matches.gt_ious.new_ones(len(positives) + quota)
        if ranking and samples and importance is not None:
            weights[len(positives) :] = ranking(importance[negatives], samples.cls_loss[negatives])
        return torch.cat([positives, negatives]), weights


def _choose(
    rows: Tensor,
    quota: int,
    priority: Tensor | None,
    strata: Callable[[Tensor, int, Order], Tensor] | None,
    stratified_by: Tensor,
) -> Tensor:
    order = partial(_order, len(rows), None if priority is None else priority[rows], rows.device)
    if strata is None or len(rows) <= quota:
        return rows[order()[:quota]]
    return rows[strata(stratified_by[rows], quota, order)]
