"""PrRoIPool for large crops of one image, in a graph without loops.

With as many bins as a crop has, the tiles of `reference_pooling` would be mostly waste. Here the
rows are pooled from the image's running sums, of which a bin reads three rows however tall it is.
The columns are then pooled from that much smaller result.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .reference_pooling import numbered, spans, tent_integrals
from .tensors import on_device

# Boxes are cut into strips this many pixels wide. Runtimes gather such runs far faster than pixels.
_STRIP = 16


def pool_crops(
    image: Tensor, rois: Tensor, scale: float, height: int, width: int, aligned: bool
) -> Tensor:
    """[1, C, H, W] and [R, 5] -> [R, C, height, width]. Sums of bytes are exact in float32."""
    _, channels, image_height, image_width = image.shape
    size = on_device([image_width, image_height], rois, rois.dtype)
    low, extent, first, end = spans(rois, 1, scale, aligned, size)
    first = first.minimum(size - 1)  # a box off the image reads one strip, at no weight
    first_strip = (first[:, 0] / _STRIP).floor()
    strip_counts = ((end[:, 0] / _STRIP).ceil() - first_strip).clamp(min=1).long()
    box, within = numbered(strip_counts)

    # Row y of `sums` is the sum of the image's rows above y.
    strips_across = (image_width + _STRIP - 1) // _STRIP
    pixels = image[0].permute(1, 2, 0).float().flatten(1)
    padding = (0, (strips_across * _STRIP - image_width) * channels, 1, 0)
    sums = F.pad(pixels, padding).cumsum(0).view(-1, _STRIP * channels)

    # Positions count from the first cell that is read, which leaves float32 more digits.
    bin_size = extent / on_device([width, height], rois, rois.dtype)
    start = low - first
    edges = start[:, 1:] + bin_size[:, 1:] * torch.arange(height + 1)
    rows, weights = _rows_to_read(edges)
    rows = (rows + first[:, 1, None, None]).clamp(min=0).minimum(size[1]).long()
    strip = first_strip.long()[box] + within
    read = sums[rows[box] * strips_across + strip[:, None, None]]  # [strips, height + 1, 3, run]
    integrals = (weights[box][:, :, None] @ (read - read[:, :1, :1]))[:, :, 0]
    by_row = integrals[:, 1:] - integrals[:, :-1]
    columns = by_row.transpose(1, 2).reshape(-1, channels * height)  # [strips * _STRIP, ...]

    edges = start[:, :1] + bin_size[:, :1] * torch.arange(width + 1)
    cells, weights = _columns_to_read(edges, -first[:, :1], size[0] - first[:, :1])
    origin = (strip_counts.cumsum(0) - strip_counts - first_strip.long()) * _STRIP
    cells = cells.long() + (origin + first[:, 0].long())[:, None, None]
    cells = cells.minimum(strip_counts.sum() * _STRIP - 1)
    weights = weights / bin_size.prod(1)[:, None, None]
    crops = (weights[:, :, None] @ columns[cells])[:, :, 0]
    return crops.transpose(1, 2).reshape(-1, channels, height, width)


def _rows_to_read(edges: Tensor) -> tuple[Tensor, Tensor]:
    """[R, E] -> [R, E, 3] rows of the running sums, and the weights that integrate up to an edge.

    The integral of a linear interpolant is a quadratic B-spline through its running sums.
    """
    row = edges.floor()
    after = edges - row
    before = 1 - after
    weights = torch.stack([before * before / 2, 0.5 + before * after, after * after / 2], 2)
    return row[:, :, None] + torch.arange(3), weights


def _columns_to_read(edges: Tensor, leftmost: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """[R, bins + 1] -> [R, bins, taps] columns and their weights. The image's bounds are [R, 1]."""
    first = edges[:, :-1].floor().maximum(leftmost)
    last = edges[:, 1:].ceil().minimum(end - 1)
    taps = F.pad((last - first).flatten(), (0, 1)).max().long() + 1
    cells = first[:, :, None] + torch.arange(taps.item())
    bounds = torch.stack([edges[:, :-1], edges[:, 1:]], 2)
    offsets = (bounds[..., None] - cells[:, :, None]).clamp(-1, 1)
    return cells, tent_integrals(offsets)[:, :, 0] * (cells < end[:, :, None])
