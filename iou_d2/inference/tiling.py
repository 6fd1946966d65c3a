"""Cuts an image into the tiles of each scale, and puts their detections together.

Tiles overlap by more than the largest object of their level, so every object lies whole in the
tile whose core holds its centre. That tile answers for it, and no boxes are ever fused.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from ..data.scales import Scales
from ..modeling.boxes import rows_where, sides
from ..ops.nms import nms_leaders, ranked_leaders

# Two tiles place an object a little differently, and each could leave it to the other. So both
# keep what is near their seam, within this share of its side, and the better box then wins.
_SEAM_TOLERANCE = 0.2
# Likewise, a level also keeps objects down to this share of the largest that the finer one takes.
_LEVEL_TOLERANCE = 0.7
# New objects may be somewhat larger than any in training.
_SIZE_RESERVE = 1.25
_CONTEXT = 16  # pixels that a tile shows beyond its objects
# Added to a resized side before it is cut to whole pixels. With just 1/2, a rounding error would
# decide the ties, and an export's float32 would decide them otherwise.
ROUNDING = 0.501


class Tile(NamedTuple):
    """All in the image's pixels."""

    region: tuple[int, int, int, int]  # x1, y1, x2, y2
    core: tuple[float, float, float, float]  # it answers for the centres in here
    factor: float  # by which the region is resized
    object_sides: tuple[float, float]  # and for the longer sides in this range

    @property
    def size(self) -> tuple[int, int]:
        x1, y1, x2, y2 = self.region
        return y2 - y1, x2 - x1

    @property
    def input_size(self) -> tuple[int, ...]:
        return tuple(max(1, int(side * self.factor + ROUNDING)) for side in self.size)


def tiles(scales: Scales, height: int, width: int) -> Iterator[Tile]:
    factors = scales.factors(height, width)
    ranges = object_sides(scales, torch.tensor(factors, dtype=torch.float64)).tolist()
    for factor, (least, most) in zip(factors, ranges, strict=True):
        margin = tile_margin(scales, factor, scales.reference_side(height, width))
        is_small = height * width * factor**2 <= scales.tile**2
        side = math.inf if is_small else scales.tile / factor
        for rows, columns in product(_spans(height, side, margin), _spans(width, side, margin)):
            (y1, y2, top, bottom), (x1, x2, left, right) = rows, columns
            yield Tile((x1, y1, x2, y2), (left, top, right, bottom), factor, (least, most))


def object_sides(scales: Scales, factors: Tensor) -> Tensor:
    """[levels, 2]: the range of longer sides that each answers for, unless it repeats a level."""
    fitting = scales.max_object / factors
    least = (_LEVEL_TOLERANCE * fitting[:-1]).where(factors[1:] < factors[:-1], math.inf)
    most = fitting.where(factors > factors[-1], math.inf)
    return torch.stack([F.pad(least, (1, 0)), most], 1)


def tile_margin(scales: Scales, factor: float, reference_side: int) -> float:
    """How far a tile reaches beyond its core, in the image's pixels."""
    largest = _SIZE_RESERVE * scales.largest_object * reference_side
    return (0.5 + _SEAM_TOLERANCE) * min(largest, scales.max_object / factor) + _CONTEXT / factor


def _spans(length: int, side: float, margin: float) -> Iterator[tuple[int, int, float, float]]:
    """The start and end of equal tiles along one axis, and those of their cores."""
    count = 1 if length <= side else math.ceil((length - 2 * margin) / (side - 2 * margin))
    step = (length - 2 * margin) / count
    for k in range(count):
        low = margin + k * step if k > 0 else -math.inf
        high = margin + (k + 1) * step if k < count - 1 else math.inf
        yield int(max(low - margin, 0)), math.ceil(min(high + margin, length)), low, high


def tile_inputs(image: Tensor, tile: Tile) -> dict:
    """A detector's input for this part of a [3, H, W] image."""
    x1, y1, x2, y2 = tile.region
    pixels = F.interpolate(
        image[None, :, y1:y2, x1:x2], tile.input_size, mode="bilinear", antialias=True
    )
    return {"image": pixels[0], "height": tile.size[0], "width": tile.size[1]}


def owned(found: Instances, tile: Tile, image_size: tuple[int, ...]) -> Instances:
    """Detections in a tile's region -> those that it answers for, in the image."""
    boxes = found.pred_boxes.tensor
    boxes = boxes + boxes.new_tensor(tile.region[:2] * 2)
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, sides(boxes)[:, :2]
    core, slack = boxes.new_tensor(tile.core), _SEAM_TOLERANCE * sizes
    in_core = ((centres + slack >= core[:2]) & (centres - slack <= core[2:])).all(1)
    moved = Instances(image_size, **found.get_fields() | {"pred_boxes": Boxes(boxes)})
    return of_size(moved[rows_where(in_core)], *tile.object_sides)


def of_size(found: Instances, least: float | Tensor, most: float | Tensor) -> Instances:
    longer = sides(found.pred_boxes.tensor).amax(1)
    return found[rows_where((longer >= least) & (longer <= most))]


def merged(parts: list[Instances], nms_thresh: float) -> Instances:
    """By falling score, and without the boxes that repeat a better one from another tile."""
    if len(parts) == 1:
        return parts[0]
    found = Instances.cat(parts)
    sources = torch.cat([torch.full_like(part.pred_classes, k) for k, part in enumerate(parts)])
    leaders = nms_leaders(found.pred_boxes.tensor, found.scores, found.pred_classes, nms_thresh)
    rows = torch.arange(leaders.shape[0], device=leaders.device)
    return found[ranked_leaders(rows.where(sources[leaders] == sources, leaders), found.scores)]
