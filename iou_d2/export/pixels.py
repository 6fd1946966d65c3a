"""What happens to an image before the model, in operators that every runtime has."""

import torch
from torch import Tensor

from ..ops.tensors import on_device

# Resizing makes this many lines with one small matrix product. Fewer would read each line of the
# input more often, and more would multiply more zeros.
_BLOCK = 16
# Detectron2's default limit would overflow, also in the 32-bit integers of OpenVINO.
_LONGEST_SIDE = 2**15


def to_eight_bits(pixels: Tensor, white_level: float) -> Tensor:
    """As :func:`to_bgr` scales a deep image: by `white_level`, or by its own if that is higher."""
    levels = torch.tensor([4.0**power for power in range(4, 32)])
    brightest = pixels.max()
    level = levels.where(levels > brightest, levels[-1]).min().clamp(min=white_level)
    if white_level > 1:
        return (pixels * (256 / level)).floor()
    is_unit = brightest <= 1
    return (pixels * torch.where(is_unit, 255, 256 / level) + 0.5 * is_unit.float()).floor()


def shortest_edge_size(size: Tensor, short_edge: int, max_size: int) -> Tensor:
    """(height, width) after `ResizeShortestEdge`, in integers since float32 would miss some."""

    def scaled(side: Tensor, wanted: int) -> Tensor:
        return (2 * wanted * size + side).div(2 * side, rounding_mode="trunc")

    if not short_edge:
        return size
    limited = scaled(size.max(), min(max_size, _LONGEST_SIDE))
    return scaled(size.min(), short_edge).minimum(limited)


def resized(pixels: Tensor, size: Tensor) -> Tensor:
    """[H, W, 3] -> [3, *size] by Pillow's bilinear filter. TensorRT's `Resize` would alias."""
    height, width = size.clamp(min=1)
    # Like Pillow, this narrows the image first, and rounds after each pass.
    columns = pixels.flatten(1).T.reshape(pixels.shape[1], -1)  # [W, 3 * H]
    narrow = _resampled(columns, width).T.reshape(3, pixels.shape[0], -1)
    return _resampled(narrow, height)


def _resampled(lines: Tensor, count: Tensor) -> Tensor:
    """[..., given, length] -> [..., count, length], by a tent that widens to prevent aliasing."""
    given = lines.shape[-2]
    step = on_device([given], lines, torch.float32)[0] / count
    radius = step.clamp(min=1)
    blocks = (count + _BLOCK - 1).div(_BLOCK, rounding_mode="trunc")
    made = torch.arange(blocks.item())[:, None] * _BLOCK + torch.arange(_BLOCK)
    # Line k has its centre at (k + 1/2) step. Integers give its distance to the first line read.
    centres = (2 * made + 1) * given
    first = (centres[:, :1] / (2 * count) - radius).floor().clamp(min=0).long()
    centres = (centres - 2 * count * first) / (2 * count)
    read = torch.arange((_BLOCK * step + 2 * radius + 2).long().item())
    weights = (1 - (read + 0.5 - centres[:, :, None]).abs() / radius).relu()
    weights = weights * (first + read < given)[:, None]
    weights = weights / weights.sum(2, keepdim=True).clamp(min=torch.finfo().tiny)
    index = (first + read).clamp(max=given - 1)
    result = (weights @ lines[..., index, :]).flatten(-3, -2)
    return (result.index_select(-2, torch.arange(count.item())) + 0.5).floor()
