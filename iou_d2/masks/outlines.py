"""From a mask to polygons, and to the measures of its shape."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np

from .patches import Patch

# How many pixels a polygon may stray from the traced outline. A perimeter needs the larger figure,
# since what is left of the pixels' steps would lengthen it.
_POLYGON_TOLERANCE, _PERIMETER_TOLERANCE = 0.25, 0.5
_DECIMALS = 2


class Shape(NamedTuple):
    """In pixels. The length and width are the sides of the smallest rectangle, at any angle."""

    area: float
    perimeter: float  # of all parts and holes
    length: float
    width: float
    centre_x: float
    centre_y: float


def measure(patch: Patch) -> Shape:
    """The patch must not be empty."""
    outline = rings(patch._replace(x=0, y=0))
    _, sides, _ = cv2.minAreaRect(np.concatenate(outline))
    smooth = [_simplified(ring, _PERIMETER_TOLERANCE) for ring in outline]
    moments = cv2.moments(patch.pixels.astype(np.uint8))
    return Shape(
        area=moments["m00"],
        perimeter=sum(cv2.arcLength(ring, closed=True) for ring in smooth),
        length=max(sides),
        width=min(sides),
        centre_x=patch.x + moments["m10"] / moments["m00"] + 0.5,
        centre_y=patch.y + moments["m01"] / moments["m00"] + 0.5,
    )


def rings(patch: Patch) -> list[np.ndarray]:
    """[points, 2] in the image, around each part and each hole."""
    return [ring + np.float32(patch[:2]) for part in _parts(patch) for ring in part]


def polygons(patch: Patch) -> list[list[float]]:
    """COCO's, one for each part. They cannot have holes, so a cut of no width leads to each."""
    parts = [reduce(_joined, map(_simplified, part)) for part in _parts(patch)]
    return [(part.astype(float) + patch[:2]).round(_DECIMALS).ravel().tolist() for part in parts]


def as_one_polygon(parts: Sequence[Sequence[float]]) -> np.ndarray:
    """[points, 2], for YOLO. Bridges of no width join the parts."""
    return reduce(_joined, (np.reshape(part, (-1, 2)) for part in parts))


def _parts(patch: Patch) -> list[list[np.ndarray]]:
    """For each part, its outer ring and then its holes, as [points, 2] within the patch."""
    if not patch.pixels.any():
        return []
    # OpenCV traces the centres of pixels. Those of a doubled mask round to the pixels' corners.
    doubled = np.pad(patch.pixels, 1).astype(np.uint8).repeat(2, 0).repeat(2, 1)
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    traced = [_smoothed((contour[:, 0] - 1) // 2) for contour in contours]
    parents = tree[0, :, 3].tolist()
    parts = {k: [traced[k]] for k, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(traced, parents, strict=True):
        if parent >= 0:
            parts[parent].append(ring)
    return list(parts.values())


def _smoothed(corners: np.ndarray) -> np.ndarray:
    """The middle of each step of a staircase, and those corners that are more than a step."""
    corners = corners[(corners != np.roll(corners, 1, 0)).any(1)]
    runs = np.roll(corners, -1, 0) - corners
    lengths, before = abs(runs).sum(1), np.roll(runs, 1, 0)
    is_sharp = np.minimum(lengths, np.roll(lengths, 1)) > 1
    # The end of a line that is one pixel wide.
    turns_back = (before * np.roll(runs, -1, 0)).sum(1) < 0
    is_tip = turns_back & (lengths == 1)
    is_sharp |= is_tip | np.roll(is_tip, 1)
    points = np.stack([corners, corners + runs / 2], 1)
    return points[np.stack([is_sharp, np.ones_like(is_sharp)], 1)].astype(np.float32)


def _simplified(ring: np.ndarray, tolerance: float = _POLYGON_TOLERANCE) -> np.ndarray:
    fewer = cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0]
    return fewer if len(fewer) >= 3 else ring


def _joined(ring: np.ndarray, other: np.ndarray) -> np.ndarray:
    """One ring that goes to the other, around it, and back the same way."""
    start = np.linalg.norm(ring - other[0], axis=1).argmin()
    entry = np.linalg.norm(other - ring[start], axis=1).argmin()
    return np.concatenate([ring[: start + 1], other[entry:], other[: entry + 1], ring[start:]])
