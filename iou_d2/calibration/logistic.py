"""A logistic model of what a box's score and predicted IoU are worth."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_LEAST = 1e-3  # keeps a logit finite
_STEPS = 100


def features(scores: Tensor, pred_ious: Tensor) -> Tensor:
    """[R, 7]. A predicted IoU of 0 means that there is none."""
    has_iou = (pred_ious > 0).to(scores.dtype)
    iou_logits = has_iou * _logit(pred_ious)
    columns = [iou_logits, _logit(scores), pred_ious, scores, iou_logits * scores, has_iou]
    columns.append(torch.ones_like(scores))
    return torch.stack(columns, 1)


class Prior(NamedTuple):
    """A fit is pulled towards these weights, which matters only where there are few boxes."""

    weights: tuple[float, ...]
    pull: float


# With these the model gives back the one or the other. An IoU says far more about a box than a
# right or wrong does, so its fit needs less of a pull.
THE_IOU = Prior((1, 0, 0, 0, 0, 0, 0), pull=0.02)
THE_SCORE = Prior((0, 1, 0, 0, 0, 0, 0), pull=1.0)


def predict(weights: Sequence[float], scores: Tensor, pred_ious: Tensor) -> Tensor:
    return (features(scores, pred_ious) * scores.new_tensor(weights)).sum(1).sigmoid()


def predict_for(weights: Sequence[float], boxes: np.ndarray) -> np.ndarray:
    """For a table of held-out boxes."""
    return predict(weights, *_columns(boxes)).numpy()


def fit(boxes: np.ndarray, targets: np.ndarray, prior: Prior) -> list[float]:
    """For targets from 0 to 1. Each step minimises a bound on the loss, so none can overshoot."""
    x, start = features(*_columns(boxes)).numpy(), np.array(prior.weights, float)
    weights = start
    for _ in range(_STEPS):
        logits = x @ weights
        # Jaakkola and Jordan's curvature, which is 1/4 at 0.
        spread = np.maximum(abs(logits), _LEAST)
        curvature = np.tanh(spread / 2) / (2 * spread)
        system = x.T @ (x * curvature[:, None]) + prior.pull * np.eye(len(start))
        weights = np.linalg.solve(system, x.T @ (targets - 0.5) + prior.pull * start)
    return weights.tolist()


def _columns(boxes: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.tensor(boxes["score"].copy()), torch.tensor(boxes["pred_iou"].copy())


def _logit(values: Tensor) -> Tensor:
    values = values.clamp(_LEAST, 1 - _LEAST)
    return (values / (1 - values)).log()
