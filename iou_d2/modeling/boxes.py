"""Geometry on raw [..., 4] tensors of (x1, y1, x2, y2), which keep their dtype and gradient.

Nothing here waits for a GPU, and all of it can be traced with sizes that are tensors. Axes are
counted from the front, as ONNX Runtime reduces an empty tensor wrongly over a negative one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.reference_pooling import on_device


def iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of boxes that broadcast together, without gradient; 0 where they do not meet."""
    ax1, ay1, ax2, ay2 = a.detach().movedim(a.dim() - 1, 0).contiguous().unbind()
    bx1, by1, bx2, by2 = b.detach().movedim(b.dim() - 1, 0).contiguous().unbind()
    common = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    common *= torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    union = ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1)).sub_(common)
    return common.div_(union.clamp_(min=torch.finfo(union.dtype).tiny))


def class_iou(a: Tensor, a_classes: Tensor, b: Tensor, b_classes: Tensor) -> Tensor:
    """[A, B]: the IoU of each pair of one class, and 0 for the other pairs."""
    return iou(a[:, None], b) * (a_classes[:, None] == b_classes)


def sides(boxes: Tensor) -> Tensor:
    """(w, h, w, h): the natural unit of each coordinate."""
    size = boxes[..., 2:] - boxes[..., :2]
    return torch.cat([size, size], -1)


def widened(boxes: Tensor, fraction: float) -> Tensor:
    """With a margin of `fraction` of the side, on each side."""
    margin = fraction * (boxes[..., 2:] - boxes[..., :2])
    return boxes + torch.cat([-margin, margin], -1)


def extent(image_size: Sequence[int], like: Tensor) -> Tensor:
    """(height, width) -> (w, h, w, h), with the device and dtype of `like`."""
    return on_device([image_size[1], image_size[0]] * 2, like, like.dtype)


def clip(boxes: Tensor, image_size: Sequence[int]) -> Tensor:
    return boxes.clamp(min=0).minimum(extent(image_size, boxes))


def is_finite(rows: Tensor) -> Tensor:
    return (rows.abs() < torch.inf).all(rows.dim() - 1)


def is_valid(boxes: Tensor) -> Tensor:
    """Whether each box is finite and has an area."""
    size = boxes[..., 2:] - boxes[..., :2]
    return ((size > 0) & (size < torch.inf)).all(size.dim() - 1)


def rows_where(condition: Tensor) -> Tensor:
    """Row numbers. A mask would make a GPU wait again for each field that it selects from."""
    return condition.nonzero()[:, 0]


def split_like(rows: Tensor, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """Cuts `rows` to the lengths of `parts`. Under tracing, one image's count stays free."""
    return [rows] if len(parts) == 1 else rows.split([x.shape[0] for x in parts])


def in_chunks(rows: Tensor, size: int) -> Sequence[Tensor]:
    """Bounds the memory of what follows. A trace cannot hold a varying number of chunks."""
    return [rows] if torch.jit.is_tracing() else rows.split(size)


def at_most(size: int, limit: int) -> int:
    """`min`, also for the tensor that a size is under tracing."""
    return size.clamp(max=limit) if isinstance(size, Tensor) else min(size, limit)  # type: ignore[return-value]
