"""Cuts zoom's crops. It needs no weights, so a loader's workers can do it for a batch."""

from collections.abc import Collection
from dataclasses import dataclass

from detectron2.structures import Instances
from torch import Tensor

from ...ops import prroi_pool
from ..boxes import sides, widened
from .jitter import ZoomJitter

# In an input: [R, 3, side, side] crops, their objects' [R, 4] edges in box units, and [R] classes.
CROPS = "zoom_crops"


@dataclass
class Cropper:
    crop_size: int
    context: float
    jitter: ZoomJitter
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
        for item, (boxes, objects, classes) in zip(batched_inputs, drawn, strict=True):
            image = original_image(item)
            edges = (objects - boxes[:, :2].repeat(1, 2)) / sides(boxes)
            crops = self.jitter.augmented(self.crops(image.cpu(), boxes), edges, classes)
            rest = {key: value for key, value in item.items() if key not in self.replaced}
            results.append(rest | {CROPS: crops})
        return results


def original_image(inputs: dict) -> Tensor:
    """The full-size image that our mapper adds, or else the one that the detector sees."""
    return inputs["original_image" if "original_image" in inputs else "image"]


def original_objects(inputs: dict) -> Instances:
    return inputs.get("original_instances", inputs["instances"])
