"""A logistic model of what a box's score and predicted IoU are worth."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LEAST = 1e-3  # keeps a logit finite
_STEPS = 100
# The pull towards the prior's weights, which matters only where there are few boxes.
_PULL = 0.3


def features(scores: Tensor, pred_ious: Tensor) -> Tensor:
    """[R, 7]. A predicted IoU of 0 means that there is none."""
    has_iou = (pred_ious > 0).to(scores.dtype)
    iou_logits = has_iou * _logit(pred_ious)
    columns = [iou_logits, _logit(scores), pred_ious, scores, iou_logits * scores, has_iou]
    columns.append(torch.ones_like(scores))
    return torch.stack(columns, 1)


# The weights with which the model gives back the one or the other.
THE_IOU, THE_SCORE = map(tuple, np.eye(7)[:2].tolist())


def predict(weights: Sequence[float], scores: Tensor, pred_ious: Tensor) -> Tensor:
    return (features(scores, pred_ious) * scores.new_tensor(weights)).sum(1).sigmoid()


def predict_for(weights: Sequence[float], boxes: np.ndarray) -> np.ndarray:
    """For a table of held-out boxes."""
    return predict(weights, *_columns(boxes)).numpy()


def fit(boxes: np.ndarray, targets: np.ndarray, prior: Sequence[float]) -> list[float]:
    """For targets from 0 to 1. Each step minimises a bound on the loss, so none can overshoot."""
    x, start = features(*_columns(boxes)).numpy(), np.array(prior)
    weights = start
    for _ in range(_STEPS):
        logits = x @ weights
        # Jaakkola and Jordan's curvature, which is 1/4 at 0.
        spread = np.maximum(abs(logits), _LEAST)
        curvature = np.tanh(spread / 2) / (2 * spread)
        system = x.T @ (x * curvature[:, None]) + _PULL * np.eye(len(start))
        weights = np.linalg.solve(system, x.T @ (targets - 0.5) + _PULL * start)
    return weights.tolist()


def _columns(boxes: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.tensor(boxes["score"].copy()), torch.tensor(boxes["pred_iou"].copy())


def _logit(values: Tensor) -> Tensor:
    values = values.clamp(_LEAST, 1 - _LEAST)
    return (values / (1 - values)).log()
