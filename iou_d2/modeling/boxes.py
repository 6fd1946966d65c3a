"""Geometry on raw [..., 4] tensors of (x1, y1, x2, y2), which keep their dtype and gradient.

Nothing here waits for a GPU. Axes are counted from the front, as ONNX Runtime reduces an empty
tensor wrongly over a negative one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.tensors import in_chunks as in_chunks
from ..ops.tensors import iou as iou
from ..ops.tensors import on_device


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


def enclosing(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:])], -1)


def extent(image_size: Sequence[int], like: Tensor) -> Tensor:
    """(height, width) -> (w, h, w, h), with the device and dtype of `like`."""
    height, width = image_size[:2]
    return on_device([width, height, width, height], like, like.dtype)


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
    """Cuts `rows` to the lengths of `parts`."""
    return rows.split([part.shape[0] for part in parts])
