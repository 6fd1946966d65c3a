"""Boxes in other conventions: converted where that is certain, and otherwise refused by cause."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.structures import BoxMode

from ..errors import UserError

# How far a box may cross the border, as a fraction of the image, before that says anything.
_FAR_OUTSIDE = 0.05
# The share of a file's boxes, and at least three, that must show another convention. The weaker
# the sign, the more are needed.
_SURE_SIGN_SHARE, _LIKELY_SIGN_SHARE, _WEAK_SIGN_SHARE = 0.002, 0.01, 0.2
_CORNER_ROUNDING = 1.5  # in pixels


def numbers(value: Any, name: str) -> list[float]:
    """A list of finite numbers, which may be written as text."""
    try:
        if isinstance(value, str | dict):
            raise TypeError
        parsed = list(map(float, value))
    except (TypeError, ValueError):
        raise UserError(f"{name} {str(value)[:80]} is not a list of numbers") from None
    if not all(map(math.isfinite, parsed)):
        raise UserError(f"{name} {str(value)[:80]} is not finite")
    return parsed


def hull(points: list[float]) -> list[float]:
    """[x, y, x, y, ...] -> the upright [x, y, width, height] around them."""
    xs, ys = points[0::2], points[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def outline_of(box: Sequence[float]) -> list[float]:
    """[x, y, width, height] -> the polygon of its corners."""
    x, y, width, height = box
    right, bottom = round(x + width, 3), round(y + height, 3)
    return [x, y, right, y, right, bottom, x, bottom]


def is_outline_of(box: Sequence[float], segmentation: Any) -> bool:
    """Converters give a box its own four corners for a polygon, perhaps rounded and closed."""
    if not (isinstance(segmentation, list) and len(segmentation) == 1):
        return False
    if len(polygon := segmentation[0]) not in (8, 10):
        return False
    points, corners = np.reshape(polygon, (-1, 1, 2)), np.reshape(outline_of(box), (4, 2))
    is_near = np.linalg.norm(points - corners, axis=2) < _CORNER_ROUNDING
    return bool(is_near.any(0).all() and is_near.any(1).all())


def rotation(entry: dict) -> float:
    """In degrees, about the box's centre, as CVAT writes it."""
    attributes = entry.get("attributes")
    given = attributes.get("rotation") if isinstance(attributes, dict) else None
    return numbers([given or 0], "attributes.rotation")[0] % 180


def is_plain(entry: dict) -> bool:
    """Whether the entry's `bbox` is itself the upright x, y, width and height."""
    mode = entry.get("bbox_mode")
    return bool(entry.get("bbox")) and mode in (None, BoxMode.XYWH_ABS) and not rotation(entry)


def parse_box(entry: dict) -> list[float]:
    """The upright [x, y, width, height] of an annotation or a result. It may leave the image."""
    value, mode, angle = entry.get("bbox"), entry.get("bbox_mode"), rotation(entry)
    if not value and isinstance(shapes := entry.get("segmentation"), list) and any(shapes):
        return hull([value for shape in shapes for value in numbers(shape, "segmentation")])
    box = numbers(entry["bbox"], "bbox")
    if mode == BoxMode.XYWHA_ABS and len(box) == 5:
        box, angle = [box[0] - box[2] / 2, box[1] - box[3] / 2, box[2], box[3]], box[4]
    elif len(box) != 4:
        rotated = ": a rotated box needs Detectron2's bbox_mode 4" if len(box) == 5 else ""
        raise UserError(f"bbox {value} is not four numbers{rotated}")
    elif mode == BoxMode.XYXY_ABS:
        box = [box[0], box[1], box[2] - box[0], box[3] - box[1]]
    elif mode not in (None, BoxMode.XYWH_ABS):
        raise UserError(
            f"bbox_mode {mode!r} is not 0 (corners), 1 (corner and size) or 4 (rotated)"
        )
    x, y, width, height = box
    if width < 0 or height < 0:
        raise UserError(f"bbox {value} has a negative size")
    if not angle:
        return box
    cos, sin = abs(math.cos(math.radians(angle))), abs(math.sin(math.radians(angle)))
    across, down = width * cos + height * sin, width * sin + height * cos
    return [x + (width - across) / 2, y + (height - down) / 2, across, down]


class ConventionCheck:
    """Looks at a file's boxes together, as one box alone rarely gives its convention away."""

    def __init__(self) -> None:
        self.count = self.crossing = 0
        self.fractions: list[str] = []
        self.corners: list[str] = []  # far outside as they are, but inside as x1, y1, x2, y2
        self.proven_corners: list[str] = []
        self.past_the_end: list[str] = []  # far past the right or bottom border in any reading
        self.before_the_start = 0

    def add(self, box: list[float], entry: dict, size: tuple[int, int], where: str) -> None:
        (x, y, w, h), (height, width) = box, size
        if not (w and h):
            return
        self.count += 1
        over = max((x + w) / width, (y + h) / height) - 1
        self.crossing += min(x, y) < -1 or x + w > width + 1 or y + h > height + 1
        self.before_the_start += min(x / width, y / height) < -_FAR_OUTSIDE
        as_corners = x < w <= width + 1 and y < h <= height + 1
        if min(size) > 8 and min(box) >= 0 and max(box) <= 1:
            self.fractions.append(where)
        elif as_corners and x + y > 0 and _agrees_with_corners(box, entry):
            self.proven_corners.append(where)
        elif over > _FAR_OUTSIDE:
            (self.corners if as_corners else self.past_the_end).append(where)

    def faults(self) -> list[str]:
        def many(places: list[str], share: float) -> bool:
            return len(places) >= min(max(3, share * self.count), max(self.count, 1))

        def fault(places: list[str], cause: str) -> str:
            return f"{places[0]}: {len(places)} of {self.count} boxes, this one first, {cause}"

        found = []
        if many(self.fractions, _SURE_SIGN_SHARE):
            found.append(fault(self.fractions, "are a fraction of the image, not in pixels"))
        # Boxes that are meant to cover hidden parts cross every border, not just two.
        others = self.before_the_start + len(self.past_the_end)
        likely = (
            len(self.corners) > 2 * others
            and many(self.corners, _LIKELY_SIGN_SHARE)
            and self.count > 1
        )
        outside = self.corners + self.past_the_end
        if likely or many(self.proven_corners, _SURE_SIGN_SHARE):
            cause = "seem to be corners (x1, y1, x2, y2), but a bbox is x, y, width, height"
            found.append(fault(self.proven_corners + self.corners, cause))
        elif not self.before_the_start and len(outside) >= max(10, _WEAK_SIGN_SHARE * self.count):
            cause = "run far past the border: x and y may be centres, or the images were resized"
            found.append(fault(outside, cause))
        return found


def _agrees_with_corners(box: list[float], entry: dict) -> bool:
    """Whether the entry's own polygon or area is that of the box read as corners."""
    x1, y1, x2, y2 = box
    shapes, area = entry.get("segmentation"), entry.get("area")
    if isinstance(shapes, list) and shapes and isinstance(shapes[0], list) and len(shapes[0]) > 5:
        try:
            x, y, w, h = hull([float(value) for shape in shapes for value in shape])
        except (TypeError, ValueError):
            return False
        return max(abs(x + w - x2), abs(y + h - y2)) < 1 and max(abs(w - x2), abs(h - y2)) > 4
    # A mask's area can be anything below its box's, so only an exact match says something.
    exact = isinstance(area, int | float) and math.isclose(
        area, (x2 - x1) * (y2 - y1), rel_tol=1e-4
    )
    return exact and not shapes and max(x1, y1) > 4
