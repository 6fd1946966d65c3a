"""The boxes that zoom trains on, made from annotations alone."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.symmetries import Symmetries
from ..boxes import clip, extent, iou, sides
from .samples import Samples

MIN_SIDE = 2.0  # in pixels; a thinner box has too little to look at

# In deviations. With the default noise, opposite edges then never cross.
_MAX_SHIFT = 2.2
# A negative lies about this many of its object's sides away, where false alarms are.
_NEGATIVE_DISTANCE = 0.6
# The deviations of a negative's log size and log aspect, so that its shape gives nothing away.
_NEGATIVE_SIZE, _NEGATIVE_ASPECT = 0.4, 0.25
# Contrast varies about ImageNet's mean grey, and each channel shifts, as lighting would make it.
_CONTRAST, _MEAN_GREY, _COLOUR_SHIFT = (0.8, 1.25), 115, 9


class JitteredBoxes(NamedTuple):
    """R boxes in one image, and the object that each should move to."""

    boxes: Tensor
    objects: Tensor
    classes: Tensor
    owners: Tensor  # the objects' rows


@dataclass(kw_only=True)
class ZoomJitter:
    """Draws objects, rare classes and sparse images more often, and loosens their boxes.

    Args:
        boxes_per_image: on average over a batch.
        noise: each box gets a deviation from this range, as a fraction of its sides, and each of
            its edges moves by Gaussian noise of that deviation.
        negative_fraction: this share of the boxes lands anywhere, to teach what is no object.
        label_noise: how far a label's edge may be off by chance. Errors up to this count by their
            square, as the mean of such labels is nearer to the truth than their median.
        symmetries: the mirrors and turns that a crop may get.
    """

    boxes_per_image: int = 4
    noise: tuple[float, float] = (0.02, 0.19)
    negative_fraction: float = 0.2
    label_noise: float = 0.0
    symmetries: Symmetries = field(default_factory=Symmetries)

    def __post_init__(self) -> None:
        if self.boxes_per_image < 1 or not 0 <= self.negative_fraction < 1:
            raise ValueError(
                f"boxes_per_image must be positive, and negative_fraction in [0, 1): {self}"
            )

    def __call__(
        self,
        sizes: list[tuple[int, int]],
        boxes: list[Tensor],
        classes: list[Tensor],
        class_counts: Tensor,
    ) -> list[JitteredBoxes]:
        """For each image of a batch, on the CPU."""
        weights = [
            class_counts[labels].clamp(min=1).rsqrt() * (sides(objects) >= MIN_SIDE).all(1)
            for objects, labels in zip(boxes, classes, strict=True)
        ]
        shares = torch.stack([image.sum() for image in weights]).sqrt()
        counts = [0] * len(sizes)
        if shares.any():
            drawn = shares.multinomial(self.boxes_per_image * len(sizes), replacement=True)
            counts = drawn.bincount(minlength=len(sizes)).tolist()
        return list(map(self._draw, sizes, boxes, classes, weights, counts))

    def _draw(
        self, size: tuple[int, int], objects: Tensor, classes: Tensor, weights: Tensor, count: int
    ) -> JitteredBoxes:
        if not count:
            return JitteredBoxes(objects[:0], objects[:0], classes[:0], classes[:0])
        owners = weights.multinomial(count, replacement=True)
        origin = objects[owners]
        deviation = torch.empty(count, 1).uniform_(*self.noise)
        shifts = torch.randn(count, 4).clamp(-_MAX_SHIFT, _MAX_SHIFT)
        loose = origin + shifts * deviation * sides(origin)

        negatives = _negatives(origin, size)
        is_negative = torch.rand(count) < self.negative_fraction
        boxes = clip(negatives.where(is_negative[:, None], loose), size)
        boxes[:, 2:] = boxes[:, 2:].maximum(boxes[:, :2] + 1)
        owners = iou(boxes[:, None], objects).argmax(1).where(is_negative, owners)
        return JitteredBoxes(boxes, objects[owners], classes[owners], owners)

    def augmented(self, samples: Samples) -> Samples:
        """Turns each crop with all that belongs to it, and varies its colours. In place."""
        count = len(samples.crops)
        for k, chances in enumerate(torch.rand(count, 3).tolist()):
            turn = self.symmetries.turn(chances)
            samples.turn(k, turn)
            samples.classes[k] = self.symmetries.class_after(turn, int(samples.classes[k]))
        gain = torch.empty(count, 1, 1, 1).uniform_(*_CONTRAST)
        shift = _MEAN_GREY * (1 - gain) + _COLOUR_SHIFT * torch.randn(count, 3, 1, 1)
        samples.crops.mul_(gain).add_(shift)
        samples.pixels.mul_(gain).add_(shift)
        return samples


def _negatives(objects: Tensor, size: tuple[int, int]) -> Tensor:
    """A box of about each object's shape: half of them near it, and the others anywhere."""
    count, shape = len(objects), sides(objects)[:, :2]
    middle = (objects[:, :2] + objects[:, 2:]) / 2
    near = middle + _NEGATIVE_DISTANCE * torch.randn(count, 2) * shape
    anywhere = torch.rand(count, 2) * extent(size, objects)[:2]
    centre = near.where(torch.rand(count, 1) < 0.5, anywhere)
    log_scale = _NEGATIVE_SIZE * torch.randn(count, 1) + _NEGATIVE_ASPECT * torch.randn(count, 2)
    half = shape * log_scale.exp() / 2
    return torch.cat([centre - half, centre + half], 1)
