"""The mirrors and turns that training may use, and what each makes of a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from detectron2.data import transforms as T

NAMES = ("mirror", "upside_down", "quarter_turn")


class Turn(NamedTuple):
    """Left and right change places, then top and bottom, and then the image turns anticlockwise."""

    mirror: bool = False
    upside_down: bool = False
    quarter_turn: int = 0  # how many

    def image(self, pixels: np.ndarray) -> np.ndarray:
        """A view of [H, W, ...]."""
        pixels = np.fliplr(pixels) if self.mirror else pixels
        pixels = np.flipud(pixels) if self.upside_down else pixels
        return np.rot90(pixels, self.quarter_turn)

    def points(self, points: np.ndarray, height: float, width: float) -> np.ndarray:
        """[..., 2] as x, y."""
        x, y = points[..., 0], points[..., 1]
        x = width - x if self.mirror else x
        y = height - y if self.upside_down else y
        for _ in range(self.quarter_turn):
            x, y, height, width = y, width - x, width, height
        return np.stack([x, y], -1)


@dataclass(kw_only=True)
class Symmetries:
    """Each is None if it must not be used. Otherwise it lists the classes that it changes, as
    pairs of positions: [[0, 1], [1, 0]] swaps the first two."""

    mirror: Sequence[Sequence[int]] | None = ()
    upside_down: Sequence[Sequence[int]] | None = None
    quarter_turn: Sequence[Sequence[int]] | None = None

    def turn(self, chances: Sequence[float]) -> Turn:
        """Any that is allowed, each as often, from three uniform numbers in [0, 1)."""
        return Turn(
            self.mirror is not None and chances[0] < 0.5,
            self.upside_down is not None and chances[1] < 0.5,
            0 if self.quarter_turn is None else int(4 * chances[2]),
        )

    def class_after(self, turn: Turn, label: int) -> int:
        for name, times in turn._asdict().items():
            for _ in range(times):
                label = dict(getattr(self, name)).get(label, label)
        return label


class TurnTransform(T.Transform):
    def __init__(self, symmetries: Symmetries, turn: Turn, height: int, width: int) -> None:
        self.symmetries, self.turn, self.height, self.width = symmetries, turn, height, width

    def apply_image(self, img: np.ndarray) -> np.ndarray:
        return self.turn.image(img)

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return self.turn.points(coords, self.height, self.width)


class RandomSymmetry(T.Augmentation):
    """In place of `RandomFlip`. :class:`ImageMapper` changes the classes to match."""

    def __init__(self, symmetries: Symmetries) -> None:
        self.symmetries = symmetries

    def get_transform(self, image: np.ndarray) -> TurnTransform:
        turn = self.symmetries.turn(np.random.rand(3).tolist())
        return TurnTransform(self.symmetries, turn, *image.shape[:2])


def class_after(transforms: T.TransformList, label: int) -> int:
    for step in transforms.transforms:
        if isinstance(step, TurnTransform):
            label = step.symmetries.class_after(step.turn, label)
    return label
