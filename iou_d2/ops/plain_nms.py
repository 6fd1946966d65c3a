"""The greedy NMS kernel's twin on torchvision, for devices that have no kernel."""

import torch
import torchvision
from torch import Tensor

_CHUNK_ELEMENTS = 2**24


def plain_nms(boxes: Tensor, keys: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """The kept indices by falling key."""
    if not len(boxes):
        return groups
    order = keys.nan_to_num(-torch.inf).argsort(descending=True, stable=True)
    # Groups are moved apart, for which float32 has too few digits. Apple's GPUs have no more.
    apart = boxes if boxes.device.type == "mps" else boxes.double()
    apart = apart.where(apart.isfinite().all(1, keepdim=True), 0)
    apart = apart + groups[:, None] * (apart.max() - apart.min() + 1)
    # Distinct scores leave torchvision no tie to break.
    ranks = torch.arange(len(order), dtype=apart.dtype, device=boxes.device)
    return order[torchvision.ops.nms(apart[order], -ranks, threshold)]


def plain_nms_leaders(boxes: Tensor, keys: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """A removed box belongs to the first kept box of its group that overlaps it."""
    kept = plain_nms(boxes, keys, groups, threshold)
    leaders = torch.arange(len(boxes), device=boxes.device)
    for rows in leaders.clone().split(max(1, _CHUNK_ELEMENTS // len(kept))) if len(kept) else []:
        overlaps = torchvision.ops.box_iou(boxes[rows], boxes[kept]).nan_to_num()
        # Capped just above the threshold, so that rounding cannot leave a box without a leader.
        claims = overlaps.clamp(max=threshold + 1e-6).where(groups[rows, None] == groups[kept], -1)
        leaders[rows] = kept[claims.argmax(1)]
    return leaders.index_put_((kept,), kept)
