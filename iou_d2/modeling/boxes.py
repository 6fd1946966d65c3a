"""Geometry on raw [..., 4] tensors of (x1, y1, x2, y2), which keep their dtype and gradient."""

import torch
from torch import Tensor


def iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of boxes that broadcast together, without gradient; 0 where they do not meet."""
    ax1, ay1, ax2, ay2 = a.detach().movedim(-1, 0).contiguous()
    bx1, by1, bx2, by2 = b.detach().movedim(-1, 0).contiguous()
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


def clip(boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    height, width = image_size
    return boxes.clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))


def is_valid(boxes: Tensor) -> Tensor:
    """Whether each box is finite and has an area."""
    return boxes.isfinite().all(-1) & (boxes[..., 2:] > boxes[..., :2]).all(-1)
