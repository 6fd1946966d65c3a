"""Zoom's masks on their way through a model, and their drawing once the detections are final."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from ...masks import CroppedMasks, Patch
from ..boxes import clip, extent
from .mask_head import MaskMaps

UNDRAWN = "undrawn_masks"  # the field of `Instances`
# An object is drawn in bands of about so many pixels, whose logits stay in the cache.
_BAND_PIXELS = 2**16


@dataclass
class UndrawnMasks:
    """For R boxes, L of which zoom looked at. Boxes are in the pixels of `image`."""

    image: Tensor  # [3, H, W]
    maps: MaskMaps  # [L]
    regions: Tensor  # [L, 4]: what each crop showed
    slots: Tensor  # [R]: the row among those, or -1 for a box that is its own mask
    bounds: Tensor  # [R, 4]: each mask lies in here

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: Any) -> "UndrawnMasks":
        return replace(self, slots=self.slots[rows], bounds=self.bounds[rows])

    def windows(self) -> Tensor:
        """[R, 4]: the whole pixels that the bounds touch."""
        rounded = torch.cat([self.bounds[:, :2].floor(), self.bounds[:, 2:].ceil()], 1)
        return clip(rounded, self.image.shape[1:]).long()

    def logits(self, slots: Tensor, ys: Tensor, xs: Tensor, pixels: Tensor) -> Tensor:
        """[B, h, w] for [B, 3, h, w] pixels, in [B, h] rows and [B, w] columns of the image."""
        x1, y1, x2, y2 = self.regions[slots].split(1, 1)
        down, across = (ys + 0.5 - y1) / (y2 - y1), (xs + 0.5 - x1) / (x2 - x1)
        return self.maps.rows(slots).logits(down, across, pixels)

    def drawn(self, size: tuple[int, ...]) -> CroppedMasks:
        """In an image of this height and width."""
        masks = self._on_the_cpu_at(size)
        pairs = zip(masks.slots.tolist(), masks.windows().tolist(), strict=True)
        return CroppedMasks([masks._patch(slot, *window) for slot, window in pairs], size)

    def _on_the_cpu_at(self, size: tuple[int, ...]) -> "UndrawnMasks":
        image, regions, bounds = self.image.cpu(), self.regions.cpu(), self.bounds.cpu()
        if image.shape[1:] != size:  # a mapper of Detectron2's passes on only the resized image
            scale = extent(size, bounds) / extent(image.shape[1:], bounds)
            image = F.interpolate(image[None].float(), size, mode="bilinear")[0]
            regions, bounds = regions * scale, bounds * scale
        maps = MaskMaps(*(part.detach().cpu() for part in self.maps))
        return UndrawnMasks(image, maps, regions, self.slots.cpu(), bounds)

    def _patch(self, slot: int, x1: int, y1: int, x2: int, y2: int) -> Patch:
        height, width = max(y2 - y1, 0), max(x2 - x1, 0)
        if slot < 0:
            return Patch(x1, y1, np.broadcast_to(True, (height, width)))
        mask, step = np.empty((height, width), bool), max(1, _BAND_PIXELS // max(width, 1))
        slots, xs = torch.tensor([slot]), torch.arange(x1, x1 + width)[None]
        for top in range(y1, y2, step):
            bottom = min(top + step, y2)
            pixels = self.image[None, :, top:bottom, x1:x2]
            logits = self.logits(slots, torch.arange(top, bottom)[None], xs, pixels)
            mask[top - y1 : bottom - y1] = logits[0].numpy() > 0
        return Patch(x1, y1, mask)


def with_masks_drawn(found: Instances) -> Instances:
    """Zoom's masks become `pred_masks`, in place."""
    if found.has(UNDRAWN):
        found.pred_masks = found.get_fields().pop(UNDRAWN).drawn(tuple(found.image_size))
    return found
