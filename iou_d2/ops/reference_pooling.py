"""The pooling kernels' twin in plain PyTorch, for devices that have no kernel and for tracing.

PrRoIPool separates by axis. Each box is covered with square tiles of cells, and a tile adds
vertical weights x cells x horizontal weights to its box. The cost therefore follows the boxes'
area, however large the maps are, and one long box costs the others nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

EXACT = -1  # the sampling ratio that selects PrRoIPool's integral; others are RoIAlign's

# Tiles are gathered in chunks of about this many elements.
_CHUNK_ELEMENTS = 2**25


def reference_pool_pyramid(
    features: list[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Takes the arguments of the compiled operator. Autograd supplies both gradients."""
    if features[0].dtype == torch.uint8 and torch.jit.is_tracing():
        return _pool_in_turn(features[0], rois, scales[0], height, width, aligned)
    if sampling_ratio == EXACT:
        return TiledPooling(features, scales, height, width, aligned).cover(rois, levels).pool()
    if torch.jit.is_tracing():  # a list of counts would become a constant
        by_level = [(levels == k).nonzero()[:, 0] for k in range(len(features))]
    else:
        counts = (levels[:, None] == torch.arange(len(features), device=levels.device)).sum(0)
        by_level = list(levels.argsort(stable=True).split(counts.tolist()))
    with torch.autocast(rois.device.type, enabled=False):
        # Levels without boxes are pooled too, so that each gets a gradient.
        parts = [
            roi_align(x.to(rois.dtype), rois[rows], (height, width), scale, sampling_ratio, aligned)
            for x, rows, scale in zip(features, by_level, scales, strict=True)
        ]
    return torch.cat(parts)[torch.cat(by_level).argsort()].to(features[0].dtype)


def on_device(numbers: Sequence[float | Tensor], like: Tensor, dtype: torch.dtype) -> Tensor:
    """A vector, without waiting for the device. Under tracing, sizes stay sizes."""
    if torch.jit.is_tracing():
        return torch.stack([torch.as_tensor(x).to(like.device, dtype) for x in numbers])
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(like.device, non_blocking=True)


def _spans(
    rois: Tensor, images: int, scale: Tensor | float, shift: float, size: Tensor
) -> tuple[Tensor, ...]:
    """In cells, each [R, 2]: a box's corner and extent, and the first and end of what it reads."""
    image, corners = rois.split([1, 4], 1)
    extent = corners[:, 2:] - corners[:, :2]
    valid = ((extent > 0) & (extent < torch.inf)).all(1, keepdim=True)
    valid = valid & (image >= 0) & (image < images)
    low = torch.where(valid, corners[:, :2] * scale - shift, -4)
    extent = torch.where(valid, extent * scale, 1)
    first = low.detach().floor().clamp(min=0)
    return low, extent, first, ((low + extent).detach().ceil() + 1).minimum(size)


def _tent_integrals(offsets: Tensor) -> Tensor:
    """[..., bins + 1, cells] from cell to bin edge, within -1 to 1 -> [..., bins, cells]"""
    integral = offsets * (1 - offsets.abs() * 0.5)
    return integral[..., 1:, :] - integral[..., :-1, :]


def _pool_in_turn(
    images: Tensor, rois: Tensor, scale: float, height: int, width: int, aligned: bool
) -> Tensor:
    """One box at a time, since with bins as many as an image crop's, tiles are mostly waste."""
    size = on_device([images.shape[3], images.shape[2]], images, torch.float64)
    low, extent, first, end = _spans(rois.double(), images.shape[0], scale, 0.5 * aligned, size)
    first = first.minimum(size - 1)  # a box off the map reads one cell, at no weight
    image = rois[:, :1].clamp(min=0).minimum(on_device([images.shape[0] - 1], rois, rois.dtype))
    cuts = torch.cat([image.double(), first, end.maximum(first + 1)], 1).long()
    corner, bin_size = low - first, (extent / torch.tensor([width, height])).clamp(min=1e-18)
    edges = [
        corner[:, k, None, None] + bin_size[:, k, None, None] * torch.arange(bins + 1.0)[:, None]
        for k, bins in enumerate((width, height))
    ]
    none = rois.new_zeros(0, int(images.shape[1]), height, width)
    return _sum_cuts(images, cuts, *edges, none) / bin_size.prod(1).float()[:, None, None, None]


@torch.jit.script_if_tracing
def _sum_cuts(images: Tensor, cuts: Tensor, across: Tensor, down: Tensor, none: Tensor) -> Tensor:
    sums = [none]
    for k in range(cuts.shape[0]):
        image, x1, y1, x2, y2 = cuts[k].unbind()
        cells = images[int(image) : int(image) + 1, :, int(y1) : int(y2), int(x1) : int(x2)].float()
        sums.append(_axis(down[k], y2 - y1) @ cells @ _axis(across[k], x2 - x1).t())
    return torch.cat(sums)


def _axis(edges: Tensor, cells: Tensor) -> Tensor:
    offsets = edges.double() - torch.arange(int(cells)).double()
    return _tent_integrals(offsets.clamp(-1.0, 1.0)).float()


class TiledPooling:
    """All levels and images as one table of cells, from which any boxes can be pooled."""

    def __init__(
        self, features: list[Tensor], scales: list[float], height: int, width: int, aligned: bool
    ) -> None:
        first = features[0]
        self.bins, self.images, self.shift = (height, width), first.shape[0], 0.5 * aligned
        self.side = max(8, height, width)
        tables = [x.permute(0, 2, 3, 1).flatten(0, 2) for x in features]
        self.table = tables[0] if len(tables) == 1 else torch.cat(tables)
        # Thin bins need float64, which Apple's GPUs lack.
        self.exact = torch.float32 if first.device.type == "mps" else torch.float64
        numbers, start = [], 0
        for x, scale, table in zip(features, scales, tables, strict=True):
            numbers += [scale, x.shape[3], x.shape[2], start]
            start = start + table.shape[0]
        self.levels = on_device(numbers, first, self.exact).view(-1, 4)
        self.steps = torch.arange(self.side + 1, dtype=self.exact, device=first.device)

    def cover(self, rois: Tensor, levels: Tensor) -> "Tiles":
        """Waits for the device once, for the number of tiles. A bad box or image gets none."""
        scale, size, start = self.levels[levels].split([1, 2, 1], 1)
        exact = rois.to(self.exact)
        low, extent, first, end = _spans(exact, self.images, scale, self.shift, size)
        grid = ((end - first) / self.side).ceil().clamp(min=0).long()
        counts = grid[:, 0] * grid[:, 1]
        ends = counts.cumsum(0)

        total: Any = counts.sum()
        number = torch.arange(total if torch.jit.is_tracing() else int(total), device=rois.device)
        marks = F.pad(torch.zeros_like(number), (0, 1)).scatter_add(0, ends, torch.ones_like(ends))
        box = marks.cumsum(0)[:-1]
        within, columns = number - (ends - counts)[box], grid[:, 0][box]
        origin = start + exact[:, :1].detach() * size[:, :1] * size[:, 1:]
        per_box = torch.cat([low, extent, first, end, size[:, :1], origin, scale], 1)
        low, extent, first, end, row, origin, scale = per_box[box].split([2, 2, 2, 2, 1, 1, 1], 1)

        place = torch.stack([within % columns, within // columns], 1)
        cells = (first + place * self.side)[..., None] + self.steps[:-1]  # [n, 2, side]
        read = cells.minimum(end[..., None] - 1)
        return Tiles(
            self, rois, box, low, extent, scale, cells, cells == read,
            (origin + read[:, 1] * row).long(), read[:, 0].long(),
        )  # fmt: skip


@dataclass
class Tiles:
    """n tiles. An axis of length 2 is x, then y."""

    source: TiledPooling
    rois: Tensor
    box: Tensor  # [n]
    low: Tensor  # [n, 2]: the box's corner, in cells
    extent: Tensor  # [n, 2]
    scale: Tensor  # [n, 1]
    cells: Tensor  # [n, 2, side] coordinates
    inside: Tensor  # [n, 2, side]: whether the cell is on the map and near the box
    row_starts: Tensor  # [n, side] positions in the table
    columns: Tensor  # [n, side]

    def __post_init__(self) -> None:
        # Both axes get `side` bins, of which the first are used.
        height, width = self.source.bins
        bins = height if height == width else on_device([width, height], self.low, self.low.dtype)
        self.bin_size = (self.extent / bins).clamp(min=1e-18)[..., None, None]
        edges = self.low[..., None, None] + self.bin_size * self.source.steps[:, None]
        self.offsets = (edges - self.cells[:, :, None]).clamp(-1, 1)  # [n, 2, side + 1, side]
        self.per_size = self.inside[:, :, None] / self.bin_size
        self.means = _tent_integrals(self.offsets) * self.per_size
        weights = self.means.to(self.rois.dtype)
        self.horizontal, self.vertical = weights[:, 0, :width], weights[:, 1, :height]

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Ranges of tiles, and their cells as [n, channels, side, side]."""
        table, side = self.source.table, self.source.side
        count = max(1, _CHUNK_ELEMENTS // max(1, int(table.shape[1]) * side**2))
        starts = range(0, max(len(self.box), 1), count)
        for rows in (
            [slice(None)] if torch.jit.is_tracing() else (slice(k, k + count) for k in starts)
        ):
            index = self.row_starts[rows, :, None] + self.columns[rows, None, :]
            yield rows, table[index].to(self.rois.dtype).permute(0, 3, 1, 2)

    def pool(self) -> Tensor:
        """[R, channels, height, width]"""
        table = self.source.table
        pooled = self.rois.new_zeros((self.rois.shape[0], table.shape[1], *self.source.bins))
        with torch.autocast(table.device.type, enabled=False):
            for rows, cells in self._chunks():
                strips = _times(cells, self.horizontal[rows].transpose(1, 2))
                parts = _times(strips.transpose(2, 3), self.vertical[rows].transpose(1, 2))
                parts = parts.transpose(2, 3)
                pooled = _added(pooled, self.box[rows], parts)
        return pooled.to(table.dtype) if table.is_floating_point() else pooled

    def box_gradient(self, grad: Tensor) -> Tensor:
        """The gradient of the pooled values -> [R, 4], the boxes', in closed form."""
        height, width = self.source.bins
        side, parts = self.source.side, []
        with torch.autocast(grad.device.type, enabled=False):
            for rows, cells in self._chunks():
                pull = grad[self.box[rows]].to(cells.dtype)
                by_column = _times(cells.transpose(2, 3), self.vertical[rows].transpose(1, 2))
                by_row = _times(cells, self.horizontal[rows].transpose(1, 2))
                by_axis = [
                    _summed(pull, by_column.transpose(2, 3), side - width),
                    _summed(pull.transpose(2, 3), by_row.transpose(2, 3), side - height),
                ]
                parts.append(torch.stack(by_axis, 1))
        by_weight = torch.cat(parts).to(self.means.dtype) * self.per_size  # [n, 2, bins, cells]
        tents = 1 - self.offsets.abs()
        by_low = (by_weight * (self.means - tents[:, :, :-1])).sum(3)
        by_high = (by_weight * (tents[:, :, 1:] - self.means)).sum(3)
        # Bin edge k lies k / bins of the way from the box's low side to its high one.
        share = self.bin_size[..., 0] / self.extent[..., None]
        both = by_low + by_high
        high = ((both * self.source.steps[:-1] + by_high) * share).sum(2)
        gradient = torch.cat([both.sum(2) - high, high], 1) * self.scale
        return _added(torch.zeros_like(self.rois[:, 1:]), self.box, gradient.to(self.rois.dtype))


def _times(blocks: Tensor, matrices: Tensor) -> Tensor:
    """[n, channels, a, b] x [n, b, c] -> [n, channels, a, c]"""
    count, channels, rows, inner = blocks.shape
    product = blocks.reshape(count, channels * rows, inner) @ matrices
    return product.reshape(count, channels, rows, matrices.shape[2])


def _summed(pull: Tensor, strips: Tensor, spare: int) -> Tensor:
    """[n, channels, a, bins] and [n, channels, a, cells] -> [n, bins + spare, cells]"""
    count, channels, rows, bins = pull.shape
    flat = strips.reshape(count, channels * rows, strips.shape[3])
    return F.pad(
        pull.reshape(count, channels * rows, bins).transpose(1, 2) @ flat, (0, 0, 0, spare)
    )


def _added(totals: Tensor, rows: Tensor, parts: Tensor) -> Tensor:
    """`index_add_`, in the form that ONNX has."""
    index = rows.view(-1, *[1] * (parts.dim() - 1)).expand_as(parts)
    return totals.scatter_add_(0, index, parts)
