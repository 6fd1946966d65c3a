"""Greedy, IoU-guided and soft non-maximum suppression.

Boxes are [N, 4] as (x1, y1, x2, y2), compared in float32. Only boxes with the same int64 entry in
`groups`, usually the class, affect one another. Among equal keys, the earlier box comes first.
"""

import torch
from torch import Tensor

from .backends import has_kernels
from .library import kernels
from .reference_nms import reference_nms, reference_nms_leaders, reference_soft_nms

# torchvision's NMS takes boxes^2 / 8 bytes on a GPU. More than these go to the CPU's kernel.
_MAX_PLAIN_BOXES = 2**14


def _suits_the_twin(boxes: Tensor) -> bool:
    return torch.jit.is_tracing() or (not has_kernels(boxes) and len(boxes) <= _MAX_PLAIN_BOXES)


def nms_leaders(boxes: Tensor, keys: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Greedy NMS by falling key. Returns [N]: the box that removed each box, or itself if kept."""
    columns = [_float32(boxes), _float32(keys), groups]
    if _suits_the_twin(boxes):
        return reference_nms_leaders(columns[0], columns[1], groups, iou_threshold)
    if not has_kernels(boxes):
        columns = [x.cpu() for x in columns]
    return kernels.nms_leaders(*columns, iou_threshold).to(boxes.device)


def nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int | None = None
) -> Tensor:
    """The first `limit` indices that torchvision's `batched_nms` keeps, at any coordinates."""
    if _suits_the_twin(boxes):
        return reference_nms(_float32(boxes), _float32(scores), groups, iou_threshold, limit)
    return ranked_leaders(nms_leaders(boxes, scores, groups, iou_threshold), scores)[:limit]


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
    boxes, scores = _float32(boxes), _float32(scores)
    guide = None if ious is None else _float32(ious)
    settings = (float(iou_threshold), decay == "gaussian", float(sigma), float(min_score))
    if torch.jit.is_tracing() or has_kernels(boxes):
        find = reference_soft_nms if torch.jit.is_tracing() else kernels.soft_nms
        decayed = find(boxes, scores, guide, groups, *settings)
    else:
        # In plain PyTorch each pick would cost several launches: one trip to the CPU is cheaper.
        # A group's number travels as the bits of two floats.
        columns = [scores[:, None], (scores if guide is None else guide)[:, None]]
        bits = groups.contiguous()[:, None].view(torch.float32)
        host = torch.cat([bits, boxes, *columns], 1).cpu()
        guide = None if guide is None else host[:, 7]
        groups = host[:, :2].contiguous().view(torch.int64)[:, 0]
        decayed = kernels.soft_nms(host[:, 2:6], host[:, 6], guide, groups, *settings)
        decayed = decayed.to(boxes.device, non_blocking=True)
    keep = _by_falling_score(decayed > -torch.inf, decayed)
    return keep, decayed[keep]


def ranked_leaders(leaders: Tensor, scores: Tensor) -> Tensor:
    """The boxes that :func:`nms_leaders` kept, by falling score."""
    return _by_falling_score(
        leaders == torch.arange(leaders.shape[0], device=leaders.device), scores
    )


def _by_falling_score(kept: Tensor, scores: Tensor) -> Tensor:
    indices = kept.nonzero()[:, 0]
    return indices[scores[indices].argsort(descending=True, stable=True)]


def _float32(values: Tensor) -> Tensor:
    return values.detach().float()
