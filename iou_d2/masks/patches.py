"""One object's mask as a small array, to and from COCO's run lengths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pycocotools.mask as rle

# As in COCO: polygons of [x, y, x, y, ...], or compressed run lengths down the image's columns.
type Segmentation = list[list[float]] | dict[str, Any]


def as_rle(segmentation: Segmentation, size: Sequence[int]) -> Any:
    """`size` is the image's height and width."""
    if isinstance(segmentation, dict):
        return segmentation
    return rle.merge(rle.frPyObjects(segmentation, *size))


def compressed(runs: list[int], size: Sequence[int]) -> dict[str, Any]:
    """In the form that JSON can hold."""
    packed = rle.frPyObjects({"counts": runs, "size": list(size)}, *size)
    return {"size": list(size), "counts": packed["counts"].decode()}


class Patch(NamedTuple):
    """`pixels` are [h, w] bool, and their top left one is at `x`, `y` in the image."""

    x: int
    y: int
    pixels: np.ndarray

    @classmethod
    def of(cls, segmentation: Segmentation, size: Sequence[int]) -> "Patch":
        """Tight around the object. pycocotools would decode all of the image."""
        changes = np.cumsum(_run_lengths(as_rle(segmentation, size)["counts"]))
        starts, ends = changes[:-1:2], changes[1::2]
        starts, ends = starts[ends > starts], ends[ends > starts]
        if not len(starts):
            return cls(0, 0, np.zeros((0, 0), bool))
        (first_x, first_y), (last_x, last_y) = divmod(starts, size[0]), divmod(ends - 1, size[0])
        wraps = (last_x > first_x).any()  # a run that goes on in the next column
        top, bottom = (0, size[0]) if wraps else (first_y.min(), last_y.max() + 1)
        left, width, height = first_x[0], last_x[-1] + 1 - first_x[0], bottom - top
        steps = np.zeros(width * height + 1, np.int8)
        steps[(first_x - left) * height + first_y - top] += 1
        steps[(last_x - left) * height + last_y - top + 1] -= 1
        columns = np.cumsum(steps[:-1], dtype=np.int8).view(bool).reshape(width, height)
        return cls(int(left), int(top), columns.T)

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    @property
    def region(self) -> tuple[slice, slice]:
        """Its rows and columns in the image."""
        height, width = self.pixels.shape
        return slice(self.y, self.y + height), slice(self.x, self.x + width)

    def to_rle(self, size: Sequence[int]) -> dict[str, Any]:
        height, width = map(int, size)
        columns = np.zeros((self.pixels.shape[1], self.pixels.shape[0] + 2), bool)
        columns[:, 1:-1] = self.pixels.T
        x, y = np.nonzero(columns[:, 1:] != columns[:, :-1])
        # A run that ends at the bottom and one that starts at the next column's top are one.
        places, counts = np.unique((x + self.x) * height + y + self.y, return_counts=True)
        changes = places[(counts == 1) & (places < height * width)]
        runs = np.diff(changes, prepend=0, append=height * width)
        return compressed(runs.tolist(), (height, width))

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """[rows, columns] of the image."""
        height, width = self.pixels.shape
        rows = np.clip(rows - self.y, -1, height) + 1
        columns = np.clip(columns - self.x, -1, width) + 1
        return np.pad(self.pixels, 1)[np.ix_(rows, columns)]

    def overlap(self, other: "Patch") -> int:
        rows, columns = (np.arange(span.start, span.stop) for span in self.region)
        return int(np.count_nonzero(self.pixels & other.at(rows, columns)))

    def iou(self, other: "Patch") -> float:
        common = self.overlap(other)
        return common / max(self.area + other.area - common, 1)


def _run_lengths(text: str | bytes) -> np.ndarray:
    """COCO writes each number in groups of five bits, with a sixth that says that more follow."""
    letters = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8)
    codes = letters.astype(np.int64) - ord("0")
    lasts = np.flatnonzero(~codes & 0x20)
    counts = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - counts
    shifts = 5 * (np.arange(len(codes)) - np.repeat(firsts, counts))
    runs = np.add.reduceat((codes & 0x1F) << shifts, firsts)
    runs -= np.where(codes[lasts] & 0x10, 1 << 5 * counts, 0)  # the sign
    # From the fourth on, each is written as its difference from the one two before.
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs
