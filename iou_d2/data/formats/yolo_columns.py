"""What the numbers on YOLO lines mean. One line rarely tells, so all are looked at together."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ...errors import UserError

# A line's numbers after its class, as they are written.
Words = Sequence[str]

# A point may lie somewhat outside the image, but not this far.
LARGEST_FRACTION = 1.5
# How far a box may cross the border, as a fraction of the image, before that says anything.
_BORDER_SLACK = 0.02
# Keypoints may lie a little outside their box, and a few objects may have some far outside.
_KEYPOINT_REACH, _POSE_SHARE = 0.6, 0.9
# The share of lines that must make no sense as polygons before they are doubted.
_ODD_POLYGON_SHARE = 0.3
# An outline fills most of its convex hull, and a path through keypoints does not.
_LEAST_SOLIDITY = 0.75
_LINES_TRIED = 200


class Columns(NamedTuple):
    """Ultralytics writes a box or polygon, any keypoints, any score and any track id, in turn."""

    keypoint_shape: tuple[int, int]
    has_scores: bool

    def parts(self, values: list[float]) -> tuple[list[float], list[float], float | None]:
        """The box or polygon, the keypoints and the score of a line."""
        count, width = self.keypoint_shape
        if count and len(values) > 4:
            shape_end, keypoints_end = 4, 4 + count * width
            if not 0 <= len(values) - keypoints_end <= 2:
                raise UserError(
                    f"a line must be a class, cx cy w h, and {count} keypoints of {width} numbers"
                )
        else:
            extra = len(values) % 2
            if not extra and self.has_scores and len(values) > 4 and values[-1] >= 1:
                extra = 2  # a score and a track id
            shape_end = keypoints_end = len(values) - extra
        shape, rest = values[:shape_end], values[keypoints_end:]
        is_scored = len(rest) == 2 or (bool(rest) and self.has_scores)
        is_valid = 0 <= rest[0] <= 1 if is_scored else all(value.is_integer() for value in rest)
        if len(shape) < 4 or not is_valid:
            raise UserError(
                "a line must be a class, then cx cy w h or a polygon's points, and then any "
                "score or track id"
            )
        return shape, values[shape_end:keypoints_end], rest[0] if is_scored else None


def find_columns(lines: Sequence[Words], keypoint_shape: tuple[int, int] | None) -> Columns:
    """`lines` hold numbers only. `keypoint_shape` is the description's."""
    longer = [words for words in lines if len(words) > 4]
    count, width = shape = keypoint_shape or _keypoint_shape(longer)
    longer = [[*words[:4], *words[4 + count * width :]] for words in longer]
    # A track id is written as a whole number, and so is the rare score of exactly 1.
    last = [words[-1] for words in longer if len(words) % 2]
    has_scores = any(not word.isdecimal() and 0 < float(word) <= 1 for word in last)
    return Columns(shape, has_scores or (bool(longer) and all(map(_ends_in_score_and_id, longer))))


def _ends_in_score_and_id(words: Words) -> bool:
    """A polygon may end in a 1 too, on the bottom border, but not all of them will."""
    *values, track_id = map(float, words)
    if (
        len(values) % 2 == 0
        or not words[-1].isdecimal()
        or not track_id
        or max(values) > LARGEST_FRACTION
    ):
        return False
    x, y, width, height = values[:4]
    is_a_box = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _BORDER_SLACK
    return len(words) > 6 or track_id > 1 or is_a_box


def _keypoint_shape(lines: Sequence[Words]) -> tuple[int, int]:
    """Of lines that are all equally long, and have keypoints although nothing says so."""
    if len({len(words) for words in lines}) != 1 or (extra := len(lines[0]) - 4) < 3:
        return 0, 2
    table = np.array(lines[:: max(1, len(lines) // _LINES_TRIED)], dtype=float)
    flags = table[:, 6::3]  # of visibility. No polygon has a 2, or an odd count of numbers.
    if extra % 3 == 0 and np.isin(flags, (0, 1, 2)).all() and (extra % 2 or (flags == 2).any()):
        return extra // 3, 3
    for width in (2, 3):
        if extra % width == 0 and _look_like_poses(table, width):
            raise UserError(
                "the lines could be polygons, or boxes with keypoints. Say which in data.yaml: "
                f"`kpt_shape: [{extra // width}, {width}]` for keypoints, or `kpt_shape: []` "
                "for polygons."
            )
    return 0, 2


def _look_like_poses(table: np.ndarray, width: int) -> bool:
    """Whether the first four numbers make a box around the rest, and the lines poor polygons."""
    centres, sizes = table[:, None, :2], table[:, None, 2:4]
    points = table[:, 4:].reshape(len(table), -1, width)[..., :2]
    is_absent = (points <= 0).all(2)
    in_box = ((abs(points - centres) <= _KEYPOINT_REACH * sizes).all(2) | is_absent).all(1)
    in_image = (abs(centres - 0.5) + sizes / 2 <= 0.5 + _BORDER_SLACK).all((1, 2))
    if (in_box & in_image).mean() < _POSE_SHARE:
        return False
    # Read as a polygon, a pose has its size for a corner, which lies anywhere.
    has_stray_corner = (abs(sizes - centres) > _KEYPOINT_REACH * sizes).any((1, 2))
    corners = table[:, : table.shape[1] // 2 * 2].reshape(len(table), -1, 2).astype(np.float32)
    is_tangled = [
        cv2.contourArea(polygon) <= _LEAST_SOLIDITY * cv2.contourArea(cv2.convexHull(polygon))
        for polygon in corners
    ]
    return (has_stray_corner | is_tangled).mean() >= _ODD_POLYGON_SHARE


def other_convention(boxes: np.ndarray) -> tuple[int, str] | None:
    """For [N, 4] boxes that cannot all be cx cy w h: the first that shows it, and the cause."""
    first, second = boxes[:, :2], boxes[:, 2:]
    before = (first - second / 2 < -_BORDER_SLACK).any(1)
    crossing = before | (first + second / 2 > 1 + _BORDER_SLACK).any(1)
    as_corners = crossing & (first < second).all(1) & (second <= 1 + _BORDER_SLACK).all(1)
    # Boxes that are meant to cover hidden parts cross every border, and few of them fit as corners.
    enough = min(max(3, 0.01 * len(boxes)), max(len(boxes), 2))
    if as_corners.sum() >= enough and as_corners.sum() > 2 * (crossing & ~as_corners).sum():
        return int(as_corners.argmax()), "seem to be corners (x1 y1 x2 y2)"
    all_fit = (first >= 0).all() and (first + second <= 1 + _BORDER_SLACK).all()
    if all_fit and before.sum() >= max(10, 0.05 * len(boxes)):
        return int(before.argmax()), "seem to start at their top left corner"
    return None
