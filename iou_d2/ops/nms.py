"""Greedy, IoU-guided and soft non-maximum suppression.

Boxes are [N, 4] as (x1, y1, x2, y2), compared in float32. Only boxes with the same int64 entry in
`groups`, usually the class, affect one another. Among equal keys, the earlier box comes first.
"""

import torch
from torch import Tensor

from .library import has_kernels, kernels
from .plain_nms import plain_nms, plain_nms_leaders


def nms_leaders(boxes: Tensor, keys: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Greedy NMS by falling key. Returns [N]: the box that removed each box, or itself if kept."""
    find = kernels.nms_leaders if has_kernels(boxes) else plain_nms_leaders
    return find(_float32(boxes), _float32(keys), groups, iou_threshold)


def nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """The indices that torchvision's `batched_nms` keeps, negative coordinates included."""
    if not has_kernels(boxes):
        return plain_nms(_float32(boxes), _float32(scores), groups, iou_threshold)
    return ranked_leaders(nms_leaders(boxes, scores, groups, iou_threshold), scores)


def guided_nms(
    boxes: Tensor, scores: Tensor, ious: Tensor, groups: Tensor, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    """IoU-guided NMS (Jiang et al. 2018, Algorithm 1).

    The box with the highest predicted IoU removes its neighbours and takes their best score.

    Returns:
        The kept indices and their new scores, by falling score.
    """
    leaders = nms_leaders(boxes, ious, groups, iou_threshold)
    scores = scores.scatter_reduce(0, leaders, scores, "amax")
    keep = ranked_leaders(leaders, scores)
    return keep, scores[keep]


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor,
    iou_threshold: float = 0.3,
    *,
    decay: str = "linear",
    sigma: float = 0.5,
    min_score: float = 1e-3,
    ious: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS (Bodla et al. 2017): each pick lowers the scores of the boxes that it overlaps.

    Args:
        decay: "linear" multiplies by 1 - IoU from `iou_threshold` on; "gaussian" always
            multiplies by exp(-IoU^2 / sigma).
        min_score: a box is dropped once its score is below this.
        ious: predicted IoUs to pick by. A pick first trades scores with its best neighbour above
            `iou_threshold`, so that, as in Algorithm 1, the tightest box has the highest score.

    Returns:
        The kept indices and their new scores, by falling score.
    """
    if decay not in ("linear", "gaussian") or sigma <= 0:
        raise ValueError(f"decay must be linear or gaussian and sigma positive: {decay}, {sigma}")
    # In plain PyTorch each pick would cost several launches: one trip to the CPU is cheaper.
    device = boxes.device if has_kernels(boxes) else "cpu"
    columns = [None if x is None else _float32(x).to(device) for x in (boxes, scores, ious)]
    settings = (iou_threshold, decay == "gaussian", sigma, min_score)
    decayed = kernels.soft_nms(*columns, groups.to(device), *settings).to(boxes.device)
    keep = _by_falling_score(decayed > -torch.inf, decayed)
    return keep, decayed[keep]


def ranked_leaders(leaders: Tensor, scores: Tensor) -> Tensor:
    """The boxes that :func:`nms_leaders` kept, by falling score."""
    return _by_falling_score(leaders == torch.arange(len(leaders), device=leaders.device), scores)


def _by_falling_score(kept: Tensor, scores: Tensor) -> Tensor:
    indices = kept.nonzero()[:, 0]
    return indices[scores[indices].argsort(descending=True, stable=True)]


def _float32(values: Tensor) -> Tensor:
    return values.detach().float()
