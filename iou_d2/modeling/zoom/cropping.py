"""Cuts zoom's crops. It needs no weights, so a loader's workers can do it for a batch."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.structures import BitMasks, Instances, PolygonMasks
from torch import Tensor

from ...masks import Patch
from ...ops import prroi_pool
from ..boxes import clip, sides, widened
from .jitter import JitteredBoxes, ZoomJitter
from .samples import Samples

CROPS = "zoom_crops"  # the key of an input's `Samples`

# A mask is learnt at so many rows and columns, in its box with this margin.
_GRID, _GRID_MARGIN = 48, 0.15


@dataclass
class Cropper:
    crop_size: int
    context: float
    jitter: ZoomJitter
    masks: bool = False
    replaced: Collection[str] = ("original_image",)  # the keys that nothing else reads

    def crops(self, image: Tensor, boxes: Tensor) -> Tensor:
        return prroi_pool(image[None], [widened(boxes, self.context)], self.crop_size)

    def __call__(self, batched_inputs: list[dict], class_counts: Tensor) -> list[dict]:
        """Each input with its training crops in place of the full-size image."""
        targets = [original_objects(item).to("cpu") for item in batched_inputs]
        drawn = self.jitter(
            [target.image_size for target in targets],
            [target.gt_boxes.tensor for target in targets],
            [target.gt_classes for target in targets],
            class_counts,
        )
        results = []
        for item, target, own in zip(batched_inputs, targets, drawn, strict=True):
            samples = self._samples(original_image(item).cpu(), target, own)
            rest = {key: value for key, value in item.items() if key not in self.replaced}
            results.append(rest | {CROPS: self.jitter.augmented(samples)})
        return results

    def _samples(self, image: Tensor, target: Instances, drawn: JitteredBoxes) -> Samples:
        boxes, grid = drawn.boxes, _GRID if self.masks else 0
        edges = (drawn.objects - boxes[:, :2].repeat(1, 2)) / sides(boxes)
        # One pixel from each of the grid's equal stretches.
        shares = (torch.arange(grid)[:, None] + torch.rand(len(boxes), grid, 2)) / grid
        spans = clip(widened(drawn.objects, _GRID_MARGIN), image.shape[1:])[:, None]
        cells = (spans[..., :2] + shares * sides(spans)[..., :2]).long()
        cells = cells.minimum(torch.tensor(image.shape[:0:-1]) - 1)
        regions = widened(boxes, self.context)[:, None]
        places = (cells + 0.5 - regions[..., :2]) / sides(regions)[..., :2]
        xs, ys = cells.unbind(2)
        pixels = image[:, ys[:, :, None], xs[:, None]].transpose(0, 1).float()
        masks = np.zeros((len(boxes), 1, grid, grid), bool)
        if self.masks:
            for k, owner in enumerate(drawn.owners.tolist()):
                if patch := _patch(target, owner):
                    masks[k] = patch.at(ys[k].numpy(), xs[k].numpy())
        crops = self.crops(image, boxes)
        return Samples(crops, edges, drawn.classes, places, pixels, torch.from_numpy(masks))


def _patch(objects: Instances, row: int) -> Patch | None:
    """From what our mapper adds, or else from the masks of Detectron2's."""
    fields = objects.get_fields()
    match fields.get("gt_segmentations", fields.get("gt_masks")):
        case BitMasks() as masks:
            return Patch(0, 0, masks.tensor[row].numpy())
        case PolygonMasks() as masks:
            shape = [polygon.tolist() for polygon in masks.polygons[row]]
        case None:
            raise ValueError("zoom's masks need an ImageMapper, or `gt_masks` from another mapper")
        case shapes:
            shape = shapes[row]
    return Patch.of(shape, objects.image_size) if shape else None


def original_image(inputs: dict) -> Tensor:
    """The full-size image that our mapper adds, or else the one that the detector sees."""
    return inputs["original_image" if "original_image" in inputs else "image"]


def original_objects(inputs: dict) -> Instances:
    return inputs.get("original_instances", inputs["instances"])
