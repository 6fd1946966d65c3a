"""Training boxes for the IoU head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..boxes import clip, iou, sides

# The IoU is measured at this many steps along a box's way, and is nearly linear between them.
_PROBES = 16
# A box goes this much too far, so that rounding cannot leave the wanted IoU beyond the last probe.
_OVERSHOOT = 1.001


@dataclass(kw_only=True)
class BoxJitter:
    """Perturbs objects so that their IoU is uniform on [`min_iou`, 1] (IoU-Net, section 3.1).

    The paper draws boxes and rejects most. Here each box gets an IoU to reach and a random
    direction for its four edges, and moves that way until, clipped to the image, it has that IoU.
    The histogram is then flat for any object, however small or close to the border.
    Each class in the image gets the same share of the boxes, as each has the same share of AP.
    """

    boxes_per_image: int = 96
    min_iou: float = 0.5

    def __post_init__(self) -> None:
        if self.boxes_per_image < 1 or not 0.1 <= self.min_iou < 1:
            raise ValueError(f"boxes_per_image must be positive and min_iou in [0.1, 1): {self}")

    def __call__(
        self, objects: Tensor, classes: Tensor, image_size: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """[G, 4] and [G] -> [R, 4] boxes and [R], their objects. R is 0 if G is."""
        if not len(objects):
            return objects, classes
        count, device = self.boxes_per_image, objects.device
        ordered = classes.sort().values
        class_starts = torch.searchsorted(ordered, classes)
        peers = torch.searchsorted(ordered, classes, right=True) - class_starts
        owners = torch.multinomial(1 / peers, count, replacement=True)
        origin = objects[owners]
        wanted = self.min_iou + (1 - self.min_iou) * torch.rand(count, 1, device=device)
        direction = torch.randn(count, 4, device=device)
        direction *= sides(origin) / direction.abs().amax(1, keepdim=True)

        # An edge that moves out by 1 / wanted - 1 of its side, or in by less, reaches the IoU.
        # If the border stops it going out, the opposite direction takes it in.
        reach = direction * (1 / wanted - 1) * _OVERSHOOT
        blocked = iou(clip(origin + reach, image_size), origin)[:, None] > wanted
        reach = torch.where(blocked, -reach, reach)

        steps = torch.linspace(0, 1, _PROBES + 1, device=device)[:, None]
        probes = clip(origin[:, None] + steps * reach[:, None], image_size)
        ious = iou(probes, origin[:, None])  # [R, probes], falling from 1
        last_above = ((ious > wanted).sum(1, keepdim=True) - 1).clamp(0, _PROBES - 1)
        above, below = ious.gather(1, last_above), ious.gather(1, last_above + 1)
        between = ((above - wanted) / (above - below).clamp(min=1e-9)).clamp(0, 1)
        return clip(origin + (last_above + between) / _PROBES * reach, image_size), owners
