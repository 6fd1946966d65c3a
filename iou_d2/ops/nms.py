"""Greedy, IoU-guided and soft non-maximum suppression.

Boxes are [N, 4] as (x1, y1, x2, y2), compared in float32. Only boxes with the same int64 entry in
`groups`, usually the class, affect one another. Among equal keys, the earlier box comes first.
"""

import torch
from torch import Tensor

from .backends import may_use_kernels
from .library import kernels
from .reference_nms import reference_nms, reference_nms_leaders, reference_soft_nms

# torchvision's NMS takes boxes^2 / 8 bytes on a GPU. More than these go to the CPU's kernel.
_MOST_BOXES_ON_A_GPU = 2**14


def _suits_the_reference(boxes: Tensor) -> bool:
    return not may_use_kernels() or (not boxes.is_cpu and len(boxes) <= _MOST_BOXES_ON_A_GPU)


def nms_leaders(boxes: Tensor, keys: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Greedy NMS by falling key. Returns [N]: the box that removed each box, or itself if kept."""
    boxes, keys = _float32(boxes), _float32(keys)
    if _suits_the_reference(boxes):
        return reference_nms_leaders(boxes, keys, groups, iou_threshold)
    leaders = kernels.nms_leaders(boxes.cpu(), keys.cpu(), groups.cpu(), iou_threshold)
    return leaders.to(boxes.device)


def nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int | None = None
) -> Tensor:
    """The first `limit` indices that torchvision's `batched_nms` keeps, at any coordinates."""
    if _suits_the_reference(boxes):
        return reference_nms(_float32(boxes), _float32(scores), groups, iou_threshold, limit)
    return ranked_leaders(nms_leaders(boxes, scores, groups, iou_threshold), scores, limit)


def guided_nms(
    boxes: Tensor,
    scores: Tensor,
    ious: Tensor,
    groups: Tensor,
    iou_threshold: float,
    limit: int | None = None,
) -> tuple[Tensor, Tensor]:
    """IoU-guided NMS (Jiang et al. 2018, Algorithm 1).

    The box with the highest predicted IoU removes its neighbours and takes their best score.

    Returns:
        The first `limit` kept indices and their new scores, by falling score.
    """
    leaders = nms_leaders(boxes, ious, groups, iou_threshold)
    scores = scores.scatter_reduce(0, leaders, scores, "amax")
    keep = ranked_leaders(leaders, scores, limit)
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
    limit: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Soft-NMS (Bodla et al. 2017): each pick lowers the scores of the boxes that it overlaps.

    Args:
        decay: "linear" multiplies by 1 - IoU from `iou_threshold` on; "gaussian" always
            multiplies by exp(-IoU^2 / sigma).
        min_score: a box is dropped once its score is below this.
        ious: predicted IoUs to pick by. A pick first trades scores with its best neighbour above
            `iou_threshold`, so that, as in Algorithm 1, the tightest box has the highest score.

    Returns:
        The first `limit` kept indices and their new scores, by falling score.
    """
    if decay not in ("linear", "gaussian") or sigma <= 0:
        raise ValueError(f"decay must be linear or gaussian and sigma positive: {decay}, {sigma}")
    boxes, scores = _float32(boxes), _float32(scores)
    guide = None if ious is None else _float32(ious)
    settings = (float(iou_threshold), decay == "gaussian", float(sigma), float(min_score))
    find = kernels.soft_nms if may_use_kernels() else reference_soft_nms
    if boxes.is_cpu:
        decayed = find(boxes, scores, guide, groups, *settings)
    else:
        # On a GPU each pick would cost several launches: one trip to the CPU is cheaper.
        decayed = find(*_on_the_host(boxes, scores, guide, groups), *settings)
        decayed = decayed.to(boxes.device, non_blocking=True)
    keep = _by_falling_score(decayed > -torch.inf, decayed, limit)
    return keep, decayed[keep]


def _on_the_host(
    boxes: Tensor, scores: Tensor, guide: Tensor | None, groups: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """In one copy, in which a group's number travels as the bits of two floats."""
    bits = groups.contiguous()[:, None].view(torch.float32)
    keys = torch.stack([scores, scores if guide is None else guide], 1)
    bits, boxes, keys = torch.cat([bits, boxes, keys], 1).cpu().split([2, 4, 2], 1)
    groups = bits.contiguous().view(torch.int64)[:, 0]
    return boxes, keys[:, 0], None if guide is None else keys[:, 1], groups


def ranked_leaders(leaders: Tensor, scores: Tensor, limit: int | None = None) -> Tensor:
    """The first `limit` boxes that :func:`nms_leaders` kept, by falling score."""
    kept = leaders == torch.arange(leaders.shape[0], device=leaders.device)
    return _by_falling_score(kept, scores, limit)


def _by_falling_score(kept: Tensor, scores: Tensor, limit: int | None) -> Tensor:
    indices = kept.nonzero()[:, 0]
    if torch.compiler.is_exporting():  # ONNX's TopK is stable, and TensorRT cannot sort long lists
        count = indices.shape[0] if limit is None else min(indices.shape[0], limit)
        return indices[scores[indices].topk(count).indices]
    return indices[scores[indices].argsort(descending=True, stable=True)[:limit]]


def _float32(values: Tensor) -> Tensor:
    return values.detach().float()
