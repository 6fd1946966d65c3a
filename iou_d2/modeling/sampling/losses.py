"""The classification and box losses of a box head or of RetinaNet, with slots for the methods."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from fvcore.nn import smooth_l1_loss
from torch import Tensor

from .matches import Samples
from .ranking import IoURankWeights


@dataclass(kw_only=True)
class BalancedL1:
    """Libra R-CNN's box loss L, as beta L(x / beta): its slope runs from 0 to `gamma` at `beta`.

    MMDetection's form differs when `beta` is not 1, and its slope then jumps.
    """

    alpha: float = 0.5
    gamma: float = 1.5
    beta: float = 1.0

    def __post_init__(self) -> None:
        if min(self.alpha, self.gamma, self.beta) <= 0:
            raise ValueError(f"alpha, gamma and beta must be positive: {self}")

    def __call__(self, deltas: Tensor, targets: Tensor) -> Tensor:
        error = (deltas - targets).abs() / self.beta
        b = math.expm1(self.gamma / self.alpha)
        inner = self.alpha / b * (b * error + 1) * torch.log1p(b * error) - self.alpha * error
        outer = self.gamma * error + self.gamma / b - self.alpha
        return self.beta * torch.where(error < 1, inner, outer)


@dataclass(kw_only=True)
class ScoreWeightedRegression:
    """CARL: the box loss once more, weighted by (bias + (1 - bias) p) ^ power with mean 1.

    p is the true class's probability. The gradient reaches it, so loose boxes lose score.
    """

    power: float = 1.0
    bias: float = 0.2

    def __post_init__(self) -> None:
        if self.power < 0 or not 0 <= self.bias < 1:
            raise ValueError(f"power must be at least 0 and bias in [0, 1): {self}")

    def __call__(self, log_probs: Tensor, box_losses: Tensor) -> Tensor:
        """[P] and [P] -> their weighted sum."""
        # In logarithms, probabilities that underflow cannot give 0 / 0.
        log_bias = log_probs.new_full((), self.bias).log()
        log_weights = self.power * torch.logaddexp(log_bias, math.log1p(-self.bias) + log_probs)
        return len(log_probs) * (log_weights.softmax(0) * box_losses).sum()


@dataclass(kw_only=True)
class BoxLoss:
    """Summed losses, for the host to normalise. With every slot empty they are Detectron2's."""

    box_reg: BalancedL1 | None = None
    pos_weights: IoURankWeights | None = None
    carl: ScoreWeightedRegression | None = None

    def classification(self, samples: Samples, weights: Tensor | None = None) -> Tensor:
        """`weights` are the sampler's, [R]."""
        losses = samples.cls_loss if weights is None else samples.cls_loss * weights
        if self.pos_weights:
            losses = losses * self.pos_weights(samples, losses)
        return losses.sum()

    def regression(self, samples: Samples, smooth_l1_beta: float) -> dict[str, Tensor]:
        rows, errors = samples.positives, samples.box_errors()
        loss = self.box_reg or partial(smooth_l1_loss, beta=smooth_l1_beta)
        box_losses = loss(errors, torch.zeros_like(errors)).sum(1)
        losses = {"loss_box_reg": box_losses.sum()}
        if self.carl:
            true_class = samples.log_probs.index_select(0, rows).gather(
                1, samples.matches.gt_classes[rows, None]
            )
            losses["loss_carl"] = self.carl(true_class[:, 0], box_losses)
        return losses


def require_smooth_l1(box_reg_loss_type: str, user: str) -> None:
    if box_reg_loss_type != "smooth_l1":
        raise ValueError(f"{user} needs box_reg_loss_type 'smooth_l1', not {box_reg_loss_type!r}")
