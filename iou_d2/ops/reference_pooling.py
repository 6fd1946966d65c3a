"""Pooling in plain PyTorch, wherever there is no compiled kernel.

PrRoIPool separates by axis. Each box is covered with square tiles of cells, and a tile adds
vertical weights x cells x horizontal weights to its box. The cost therefore follows the boxes'
area, however large the maps are, and one long box costs the others nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from .tensors import in_chunks, on_device, widest_float

EXACT = -1  # the sampling ratio that selects PrRoIPool's integral; others are RoIAlign's

# Tiles are gathered in chunks of about this many elements.
_CHUNK_ELEMENTS = 2**25
# Most boxes span about this many cells of their level, so one tile covers them.
_LEAST_TILE_SIDE = 8
# A bad box is put here, which is further from the map than any bin reaches.
_OFF_THE_MAP = -4
# The reciprocal of a bin's area must fit float32.
_LEAST_BIN_SIZE = 1e-18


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
    if sampling_ratio == EXACT:
        return TiledPooling(features, scales, height, width, aligned).cover(rois, levels).pool()
    if torch.compiler.is_exporting():
        by_level = [(levels == k).nonzero()[:, 0] for k in range(len(features))]
    else:  # this waits for a GPU once, and not once a level
        counts = (levels[:, None] == torch.arange(len(features), device=levels.device)).sum(0)
        by_level = list(levels.argsort(stable=True).split(counts.tolist()))
    bins = height, width
    with torch.autocast(rois.device.type, enabled=False):
        # Levels without boxes are pooled too, so that each gets a gradient.
        parts = [
            roi_align(level.to(rois.dtype), rois[rows], bins, scale, sampling_ratio, aligned)
            for level, rows, scale in zip(features, by_level, scales, strict=True)
        ]
    order = torch.cat(by_level)
    places = torch.zeros_like(levels).scatter(0, order, torch.ones_like(order).cumsum(0) - 1)
    return torch.cat(parts)[places].to(features[0].dtype)


def spans(
    rois: Tensor, images: int, scale: Tensor | float, aligned: bool, size: Tensor
) -> tuple[Tensor, ...]:
    """In cells, each [R, 2]: a box's corner and extent, and the first and end of what it reads."""
    image, corners = rois.split([1, 4], 1)
    extent = corners[:, 2:] - corners[:, :2]
    valid = ((extent > 0) & (extent < torch.inf)).all(1, keepdim=True)
    valid = valid & (image >= 0) & (image < images)
    shift = 0.5 if aligned else 0.0
    low = torch.where(valid, corners[:, :2] * scale - shift, _OFF_THE_MAP)
    extent = torch.where(valid, extent * scale, 1)
    first = low.detach().floor().clamp(min=0)
    return low, extent, first, ((low + extent).detach().ceil() + 1).minimum(size)


def tent_integrals(offsets: Tensor) -> Tensor:
    """[..., bins + 1, cells] from cell to bin edge, within -1 to 1 -> [..., bins, cells]"""
    integral = offsets * (1 - offsets.abs() * 0.5)
    return integral[..., 1:, :] - integral[..., :-1, :]


def numbered(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For [R] counts of parts: the owner of each part, and its number among its owner's.

    It waits for the device once, for the total.
    """
    ends = counts.cumsum(0)
    part = torch.arange(counts.sum().item(), device=counts.device)
    boundaries = F.pad(torch.zeros_like(part), (0, 1)).scatter_add(0, ends, torch.ones_like(ends))
    owner = boundaries.cumsum(0)[:-1]
    return owner, part - (ends - counts)[owner]


class TiledPooling:
    """All levels and images as one table of cells, from which any boxes can be pooled."""

    def __init__(
        self, features: list[Tensor], scales: list[float], height: int, width: int, aligned: bool
    ) -> None:
        first = features[0]
        self.bins, self.images, self.aligned = (height, width), first.shape[0], aligned
        self.side = max(_LEAST_TILE_SIDE, height, width)
        tables = [level.permute(0, 2, 3, 1).flatten(0, 2) for level in features]
        self.table = tables[0] if len(tables) == 1 else torch.cat(tables)
        self.exact = widest_float(first.device)  # for thin bins
        numbers, start = [], 0
        for level, scale, table in zip(features, scales, tables, strict=True):
            numbers += [scale, level.shape[3], level.shape[2], start]
            start = start + table.shape[0]
        self.levels = on_device(numbers, first, self.exact).view(-1, 4)
        self.steps = torch.arange(self.side + 1, dtype=self.exact, device=first.device)

    def cover(self, rois: Tensor, levels: Tensor) -> "Tiles":
        """Waits for the device once, for the number of tiles. A bad box or image gets none."""
        scale, size, start = self.levels[levels].split([1, 2, 1], 1)
        exact = rois.to(self.exact)
        low, extent, first, end = spans(exact, self.images, scale, self.aligned, size)
        grid = ((end - first) / self.side).ceil().clamp(min=0).long()
        box, within = numbered(grid[:, 0] * grid[:, 1])
        columns = grid[:, 0][box]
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
        self.bin_size = (self.extent / bins).clamp(min=_LEAST_BIN_SIZE)[..., None, None]
        edges = self.low[..., None, None] + self.bin_size * self.source.steps[:, None]
        self.offsets = (edges - self.cells[:, :, None]).clamp(-1, 1)  # [n, 2, side + 1, side]
        self.per_size = self.inside[:, :, None] / self.bin_size
        self.means = tent_integrals(self.offsets) * self.per_size
        weights = self.means.to(self.rois.dtype)
        self.horizontal, self.vertical = weights[:, 0, :width], weights[:, 1, :height]

    def _chunks(self) -> Iterator[tuple[Tensor, ...]]:
        """Some tiles' boxes, cells as [n, channels, side, side], and weights for x and for y."""
        table, side = self.source.table, self.source.side
        count = max(1, _CHUNK_ELEMENTS // max(1, table.shape[1] * side**2))
        fields = self.box, self.row_starts, self.columns, self.horizontal, self.vertical
        chunks = zip(*(in_chunks(field, count) for field in fields), strict=True)
        for box, row_starts, columns, horizontal, vertical in chunks:
            cells = table[row_starts[:, :, None] + columns[:, None, :]].to(self.rois.dtype)
            yield box, cells.permute(0, 3, 1, 2), horizontal.mT, vertical.mT

    def pool(self) -> Tensor:
        """[R, channels, height, width]"""
        table = self.source.table
        pooled = self.rois.new_zeros((self.rois.shape[0], table.shape[1], *self.source.bins))
        with torch.autocast(table.device.type, enabled=False):
            for box, cells, horizontal, vertical in self._chunks():
                parts = _times(_times(cells, horizontal).mT, vertical).mT
                pooled = _added(pooled, box, parts)
        return pooled.to(table.dtype) if table.is_floating_point() else pooled

    def box_gradient(self, grad: Tensor) -> Tensor:
        """The gradient of the pooled values -> [R, 4], the boxes', in closed form."""
        height, width = self.source.bins
        side, parts = self.source.side, []
        with torch.autocast(grad.device.type, enabled=False):
            for box, cells, horizontal, vertical in self._chunks():
                pull = grad[box].to(cells.dtype)
                by_axis = [
                    _summed(pull, _times(cells.mT, vertical).mT, side - width),
                    _summed(pull.mT, _times(cells, horizontal).mT, side - height),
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
    return F.pad(pull.reshape(count, channels * rows, bins).mT @ flat, (0, 0, 0, spare))


def _added(totals: Tensor, rows: Tensor, parts: Tensor) -> Tensor:
    """`index_add_`, in the form that ONNX has."""
    index = rows.expand(*parts.shape[1:], -1).movedim(-1, 0)
    return totals.scatter_add_(0, index, parts)
