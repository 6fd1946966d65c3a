"""Chooses which boxes to accept, so that a stated share of them is right.

This is Learn then Test (Angelopoulos et al. 2021), with images as the independent draws. A part of
the held-out images ranks the candidate rules, the safest first. The others test those in turn until
one fails, so that many tests cost no more confidence than one (Laufer-Goldshtein et al. 2023).

Each test is a bet (Waudby-Smith and Ramdas 2024). An image pays for each accepted box, and charges
for each wrong one, at rates that are fair if the precision is exactly the stated one. Where it is
less, Ville's inequality bounds the chance that the stake ever grows large. A loss must have a
bound for that, so a rule also limits the boxes that it accepts in one image.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from ..errors import UserError
from . import logistic
from .held_out import FOUND, HeldOut

_PLANNING_SHARE, _MOST_PLANNING_IMAGES = 0.2, 100
_THRESHOLDS = 1 - np.geomspace(0.001, 0.9, 60)
_LIMIT_STEP = 1.25
# Of the stake, the most that one image can lose.
_MOST_AT_RISK = 0.95
# Errors cluster, so a plan takes them to vary this many times as much as independent ones would.
_CLUSTERING = 2


@dataclass(frozen=True)
class Promise:
    """That `precision` of the accepted boxes have the right class and at least this IoU.

    `confidence` is the chance that the held-out images lead to a rule of which that is true, or to
    none. With 0 nothing is promised, and the rule is a best guess.
    """

    precision: float = 0.95
    iou: float = 0.8
    confidence: float = 0.9

    def __post_init__(self) -> None:
        if not (0 < self.precision < 1 and FOUND <= self.iou < 1 and 0 <= self.confidence < 1):
            raise UserError(
                f"the precision must be above 0, the IoU at least {FOUND} and the confidence at "
                f"least 0, and all of them below 1: {self}"
            )

    @property
    def least_images(self) -> int:
        """Even if every accepted box is right."""
        growth = math.log1p(_MOST_AT_RISK * (1 - self.precision) / self.precision)
        return math.ceil(-math.log1p(-self.confidence) / growth / (1 - _PLANNING_SHARE))


@dataclass(frozen=True)
class Rule:
    """Accepts the `limit` best boxes of an image whose chance of being right reaches `threshold`.

    Attributes:
        summary: what it promises and what it accepts, or why it accepts nothing.
    """

    weights: tuple[float, ...] = logistic.THE_SCORE.weights
    threshold: float = math.inf
    limit: int | None = None
    summary: str = ""

    def chances(self, found: Instances) -> Tensor:
        """[R], on the CPU."""
        fields, scores = found.get_fields(), found.scores.cpu().double()
        ious = fields.get("raw_ious", fields.get("pred_ious", torch.zeros_like(scores)))
        return logistic.predict(self.weights, scores, ious.cpu().double())

    def accepts(self, found: Instances) -> Tensor:
        """[R] bool, for all of one image's detections."""
        chances = self.chances(found).numpy()
        return torch.from_numpy(self.among(chances, _ranks(np.zeros(len(chances)), chances)))

    def accepts_in(self, boxes: np.ndarray) -> np.ndarray:
        """The same for a table of held-out boxes."""
        chances = logistic.predict_for(self.weights, boxes)
        return self.among(chances, _ranks(boxes["image"], chances))

    def among(self, chances: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The same from each box's chance, and its place in its image."""
        return (chances >= self.threshold) & (ranks < (self.limit or math.inf))


class _Bet(NamedTuple):
    growth: float  # of the stake's logarithm, as expected for each image
    accepted: int
    size: float  # the share of the stake that a box stands for
    rule: Rule


def choose_rule(held_out: HeldOut, promise: Promise) -> Rule:
    if not len(held_out.boxes):
        return Rule(
            summary="Nothing is accepted, as the model found nothing in the held-out images."
        )
    rule = (_tested_rule if promise.confidence else _guessed_rule)(held_out, promise)
    return replace(rule, summary=_summary(rule, held_out, promise))


def _guessed_rule(held_out: HeldOut, promise: Promise) -> Rule:
    boxes = held_out.boxes
    weights = logistic.fit(boxes, held_out.are_right(promise.iou), logistic.THE_SCORE)
    chances = np.sort(logistic.predict_for(weights, boxes))[::-1]
    enough = np.cumsum(chances - promise.precision) >= 0
    return Rule(tuple(weights), chances[enough].min(initial=math.inf))


def _tested_rule(held_out: HeldOut, promise: Promise) -> Rule:
    boxes, is_right = held_out.boxes, held_out.are_right(promise.iou)
    count = min(math.ceil(_PLANNING_SHARE * held_out.images), _MOST_PLANNING_IMAGES)
    # In a random order, since neighbouring files are often alike.
    images = np.random.default_rng(0).permutation(held_out.images)[boxes["image"]]
    planning = images < count
    weights = logistic.fit(boxes[planning], is_right[planning], logistic.THE_SCORE)
    chances = logistic.predict_for(weights, boxes)
    ranks, chosen = _ranks(images, chances), Rule(tuple(weights))
    gains = is_right - promise.precision
    for bet in _planned_bets(chosen, images[planning], chances[planning], count, promise):
        accepted = bet.rule.among(chances, ranks)
        by_image = np.bincount(images, gains * accepted, held_out.images)[count:]
        if np.log1p(bet.size * by_image).cumsum().max(initial=0) < -math.log1p(-promise.confidence):
            break
        chosen = bet.rule
    return chosen


def _planned_bets(
    rule: Rule, images: np.ndarray, chances: np.ndarray, count: int, promise: Promise
) -> list[_Bet]:
    """The likeliest to win first, and then only those that accept more than all before them."""
    ranks, bets = _ranks(images, chances), []
    steps = math.ceil(math.log(ranks.max(initial=0) + 1, _LIMIT_STEP)) + 1
    limits = np.unique(np.round(_LIMIT_STEP ** np.arange(steps))).astype(int).tolist()
    for threshold, limit in product(_THRESHOLDS.tolist(), limits):
        candidate = replace(rule, threshold=threshold, limit=limit)
        accepted = candidate.among(chances, ranks)
        gains = np.bincount(images, (chances - promise.precision) * accepted, count)
        if gains.sum() > 0:
            variance = _CLUSTERING * (chances * (1 - chances))[accepted].sum() / count
            square = np.mean(gains**2) + variance
            size = min(gains.mean() / square, _MOST_AT_RISK / (promise.precision * limit))
            growth = size * gains.mean() - size**2 * square / 2
            bets.append(_Bet(growth, int(accepted.sum()), size, candidate))
    planned: list[_Bet] = []
    for bet in sorted(bets, key=lambda bet: -bet.growth):
        if not planned or bet.accepted > planned[-1].accepted:
            planned.append(bet)
    return planned


def _ranks(images: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Each box's place in its image, from 0 for the best."""
    order = np.lexsort([-chances, images])
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(images[order], images[order])
    return ranks


def _summary(rule: Rule, held_out: HeldOut, promise: Promise) -> str:
    claim = (
        f"{100 * promise.precision:g}% of the accepted boxes have the right class and an IoU of "
        f"{promise.iou:g}"
    )
    accepted, images = rule.accepts_in(held_out.boxes), f"{held_out.images} held-out images"
    if accepted.any():
        right = held_out.are_right(promise.iou)[accepted]
        opening = f"With {100 * promise.confidence:g}% confidence, at least {claim}."
        if not promise.confidence:
            opening = f"As a best guess and no promise, {claim}."
        limit = f" It accepts at most {rule.limit} boxes in an image." if rule.limit else ""
        return (
            f"{opening} In the {images}, the rule accepts boxes for "
            f"{accepted.sum() / held_out.objects:.0%} of the objects, and {right.mean():.1%} of "
            f"them are right.{limit}"
        )
    if held_out.images < promise.least_images:
        return (
            f"Nothing is accepted: {images} are too few to promise that {claim}. That takes at "
            f"least {promise.least_images}. A confidence of 0 gives a best guess."
        )
    return (
        f"Nothing is accepted: the {images} do not show that {claim}. It takes a better model, "
        "more held-out images, or a lower precision or IoU."
    )
