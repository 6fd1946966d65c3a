"""The NMS kernels' twins, for devices that have no kernel and for tracing."""

from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

_CHUNK_ELEMENTS = 2**24


class _FirstKept(torch.autograd.Function):
    """torchvision's NMS. In ONNX it can stop once it has kept `limit` boxes."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, threshold: float, limit: int) -> Tensor:
        return torchvision.ops.nms(boxes, scores, threshold)[:limit]

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, threshold: float, limit: int) -> Any:
        def constant(value: Any) -> Any:
            return graph.op("Constant", value_t=torch.tensor(value))

        boxes = graph.op("Unsqueeze", boxes, constant([0]))
        scores = graph.op("Unsqueeze", scores, constant([0, 1]))
        kept = graph.op(
            "NonMaxSuppression", boxes, scores, constant([limit]), constant([float(threshold)])
        )
        return graph.op("Gather", kept, constant(2), axis_i=1)


def reference_nms(
    boxes: Tensor, keys: Tensor, groups: Tensor, threshold: float, limit: int | None = None
) -> Tensor:
    """The kept indices by falling key. On a GPU, memory is quadratic in the boxes."""
    order = keys.where(keys == keys, -torch.inf).argsort(descending=True, stable=True)
    # Groups are moved apart, for which float32 has few digits. Apple's GPUs and ONNX have no more.
    narrow = boxes.device.type == "mps" or torch.jit.is_tracing()
    apart = boxes if narrow else boxes.double()
    apart = apart.where(apart.abs().sum(1, keepdim=True) < torch.inf, 0)
    reach = F.pad(apart.abs().flatten(), (0, 1)).max()
    apart = apart + groups[:, None] * (2 * reach + 1)
    # Distinct scores leave torchvision no tie to break.
    ranks = torch.ones_like(apart[:, 0]).cumsum(0)
    ranked = apart[order], 1 / ranks, threshold
    if limit is not None and torch.onnx.is_in_onnx_export():
        return order[_FirstKept.apply(*ranked, limit)]
    return order[torchvision.ops.nms(*ranked)[:limit]]


def reference_nms_leaders(boxes: Tensor, keys: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """A removed box belongs to the first kept box of its group that overlaps it."""
    kept = reference_nms(boxes, keys, groups, threshold)
    rows = torch.arange(boxes.shape[0], device=boxes.device)
    size = max(1, _CHUNK_ELEMENTS // max(1, len(kept)))
    leaders = []
    for chunk in [rows] if torch.jit.is_tracing() else rows.split(size):
        # Capped just above the threshold, so that rounding cannot leave a box without a leader.
        claims = _overlaps(boxes[chunk][:, None], boxes[kept]).clamp(max=threshold + 1e-6)
        claims = claims.where(groups[chunk][:, None] == groups[kept], -1)
        # The spare column gives `argmax` something to look at when there are no boxes.
        leaders.append(kept[F.pad(claims, (0, 1), value=-2).argmax(1)])
    return torch.cat(leaders).scatter(0, kept, kept)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _overlaps(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of boxes that broadcast together, and 0 where it is undefined."""
    common = _area((a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0))
    areas = _area(a[..., 2:] - a[..., :2]) + _area(b[..., 2:] - b[..., :2])
    ious = common / (areas - common)
    return torch.where(ious > 0, ious, torch.zeros_like(ious))


@torch.jit.script_if_tracing
def reference_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    guide: Tensor | None,
    groups: Tensor,
    threshold: float,
    gaussian: bool,
    sigma: float,
    min_score: float,
) -> Tensor:
    """Each box's final score, or -inf if it is dropped. One pick a round: too slow for a GPU."""
    # The casts tell the exporter the types of what the loop carries.
    gone = torch.full_like(scores, -torch.inf).float()
    decayed, rows = gone, torch.arange(scores.shape[0], device=scores.device).long()
    alive, guided, ious = scores >= min_score, guide is not None, scores if guide is None else guide
    while bool(alive.long().sum() > 0):
        scores, alive = scores.float(), alive.to(torch.bool)
        keys = ious.float() if guided else scores
        pick = torch.where(alive, keys, gone).argmax(0, keepdim=True).long()
        picked = rows == pick
        same = groups.long() == groups.long().index_select(0, pick).long()
        overlap = (
            _overlaps(boxes.index_select(0, pick).float(), boxes.float()).float() * same.float()
        )
        if guided:
            own = scores.index_select(0, pick).float()
            near = (alive & (overlap > threshold) & (scores > own)) | picked
            donor = torch.where(near, scores, gone).argmax(0, keepdim=True).long()
            traded = torch.where(rows == donor, own, scores)
            scores = torch.where(picked, scores.index_select(0, donor), traded).float()
        decayed = torch.where(picked, scores, decayed)
        if gaussian:
            scores = scores * (-overlap * overlap / sigma).exp()
        else:
            scores = scores * (1 - overlap * (overlap >= threshold).float())
        alive = alive & ~picked & (scores.float() >= min_score)
    return decayed
