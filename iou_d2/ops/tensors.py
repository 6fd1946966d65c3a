"""Small steps that the operators and the models share. None of them waits for a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor


def iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of [..., 4] boxes that broadcast together, without gradient; 0 if they are apart."""
    ax1, ay1, ax2, ay2 = a.detach().movedim(-1, 0).contiguous().unbind()
    bx1, by1, bx2, by2 = b.detach().movedim(-1, 0).contiguous().unbind()
    # In place, since objects x anchors can be the largest tensor of a training step.
    common = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    common *= torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    union = ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1)).sub_(common)
    return common.div_(union.clamp_(min=torch.finfo(union.dtype).tiny))


def on_device(numbers: Sequence[float], like: Tensor, dtype: torch.dtype) -> Tensor:
    """A vector on the device of `like`."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(like.device, non_blocking=True)


def in_chunks(rows: Tensor, size: int) -> Sequence[Tensor]:
    """Bounds the memory of what follows. A graph cannot hold a varying number of chunks."""
    return [rows] if torch.compiler.is_exporting() else rows.split(size)


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64, and neither have most runtimes of an exported model."""
    lacks_float64 = device.type == "mps" or torch.compiler.is_exporting()
    return torch.float32 if lacks_float64 else torch.float64
