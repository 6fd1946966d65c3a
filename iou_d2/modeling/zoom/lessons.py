"""The boxes that zoom trains on, made from annotations alone."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..boxes import clip, extent, iou, sides

MIN_SIDE = 2.0  # in pixels; a thinner box has too little to look at


class Lesson(NamedTuple):
    """R boxes in one image, and the object that each should move to."""

    boxes: Tensor
    objects: Tensor
    classes: Tensor


@dataclass(kw_only=True)
class ZoomLessons:
    """Draws objects, rare classes and sparse images more often, and loosens their boxes.

    Args:
        boxes_per_image: on average over a batch.
        noise: each box gets a deviation from this range, as a fraction of its sides, and each of
            its edges moves by Gaussian noise of that deviation.
        stray_fraction: this share of the boxes lands anywhere, to teach what is no object.
    """

    boxes_per_image: int = 4
    noise: tuple[float, float] = (0.02, 0.16)
    stray_fraction: float = 0.2

    def __post_init__(self) -> None:
        if self.boxes_per_image < 1 or not 0 <= self.stray_fraction < 1:
            raise ValueError(f"boxes_per_image must be positive, stray_fraction in [0, 1): {self}")

    def __call__(
        self, sizes: list[tuple[int, int]], boxes: list[Tensor], classes: list[Tensor], seen: Tensor
    ) -> list[Lesson]:
        """One lesson an image, on the CPU. `seen` counts each class's objects so far."""
        weights = [
            seen[labels].clamp(min=1).rsqrt() * (sides(x) >= MIN_SIDE).all(1)
            for x, labels in zip(boxes, classes, strict=True)
        ]
        shares = torch.stack([x.sum() for x in weights]).sqrt()
        counts = [0] * len(sizes)
        if shares.any():
            drawn = shares.multinomial(self.boxes_per_image * len(sizes), replacement=True)
            counts = drawn.bincount(minlength=len(sizes)).tolist()
        return [self._draw(*x) for x in zip(sizes, boxes, classes, weights, counts, strict=True)]

    def _draw(
        self, size: tuple[int, int], objects: Tensor, classes: Tensor, weights: Tensor, count: int
    ) -> Lesson:
        if not count:
            return Lesson(objects[:0], objects[:0], classes[:0])
        owners = weights.multinomial(count, replacement=True)
        origin = objects[owners]
        deviation = torch.empty(count, 1).uniform_(*self.noise)
        loose = origin + torch.randn(count, 4).clamp(-2.2, 2.2) * deviation * sides(origin)

        # Half of the strays are near an object, where a detector's false alarms are.
        shape = sides(origin)[:, :2]
        near = (origin[:, :2] + origin[:, 2:]) / 2 + 0.6 * torch.randn(count, 2) * shape
        anywhere = torch.rand(count, 2) * extent(size, origin)[:2]
        centre = near.where(torch.rand(count, 1) < 0.5, anywhere)
        half = shape * (0.4 * torch.randn(count, 1) + 0.25 * torch.randn(count, 2)).exp() / 2
        strays = torch.rand(count) < self.stray_fraction
        boxes = clip(
            torch.cat([centre - half, centre + half], 1).where(strays[:, None], loose), size
        )
        boxes[:, 2:] = boxes[:, 2:].maximum(boxes[:, :2] + 1)
        owners = iou(boxes[:, None], objects).argmax(1).where(strays, owners)
        return Lesson(boxes, objects[owners], classes[owners])


def augmented(crops: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """Mirrors half of the crops with their [R, 4] edges, and varies brightness and colour."""
    count = len(crops)
    mirrored = torch.rand(count) < 0.5
    crops[mirrored] = crops[mirrored].flip(3)
    turned = torch.stack([1 - edges[:, 2], edges[:, 1], 1 - edges[:, 0], edges[:, 3]], 1)
    gain = torch.empty(count, 1, 1, 1).uniform_(0.8, 1.25)
    shift = 115 * (1 - gain) + 9 * torch.randn(count, 3, 1, 1)
    return crops.mul_(gain).add_(shift), turned.where(mirrored[:, None], edges)
