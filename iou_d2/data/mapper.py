"""From a data set's record to a model's input."""

from typing import Any

import cv2
import numpy as np
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.structures import Boxes, BoxMode, Instances

from ..errors import UserError
from .images import read_image


class ImageMapper(DatasetMapper):
    """`DatasetMapper` on :func:`read_image`: Detectron2's reader turns 16-bit images white.

    Args:
        keep_original: adds `original_image` and, in training, `original_instances`, for zoom.
        augment: False skips the augmentations, which training zoom alone has no use for.
    """

    def __init__(
        self, *args: Any, keep_original: bool = False, augment: bool = True, **stock: Any
    ) -> None:
        super().__init__(*args, **stock)
        if self.image_format not in ("BGR", "RGB"):
            raise UserError(f"the input format must be BGR or RGB, not {self.image_format!r}")
        self.keep_original, self.augment = keep_original, augment

    def __call__(self, record: dict) -> dict:
        if self.proposal_topk is not None or "sem_seg_file_name" in record:
            return super().__call__(record)
        image = read_image(record["file_name"], record.get("white_levels"))
        size = image.shape[0], image.shape[1]
        if size != (record.get("height", size[0]), record.get("width", size[1])):
            raise UserError(f"{record['file_name']} does not have the size that its record states")
        inputs, transforms = self.prepare(image, record["file_name"])
        inputs = record | inputs
        annotations = inputs.pop("annotations", [])
        if not self.is_train:
            return inputs
        if self.keep_original or not self.augment:
            inputs["original_instances"] = inputs["instances"] = boxes_of(annotations, size)
        if self.augment:
            inputs["annotations"] = [dict(annotation) for annotation in annotations]
            self._transform_annotations(inputs, transforms, inputs["image"].shape[1:])
        return inputs

    def prepare(self, bgr: np.ndarray, name: str = "the image") -> tuple[dict, T.Transform | None]:
        """A model's input for an [H, W, 3] BGR image, and the transforms that made it."""
        pixels, (height, width) = self._in_format(bgr), bgr.shape[:2]
        original = torch.from_numpy(pixels).permute(2, 0, 1)
        inputs = {"image": original, "height": height, "width": width}
        if self.keep_original:
            inputs["original_image"] = original
        if not self.augment:
            return inputs, None
        augmented = T.AugInput(pixels)
        try:
            transforms = self.augmentations(augmented)
        except ValueError as error:  # such as a side that shrinks to nothing
            raise UserError(f"cannot resize {name}, of {width}x{height}: {error}") from error
        image = torch.from_numpy(np.array(augmented.image.transpose(2, 0, 1), order="C"))
        return inputs | {"image": image}, transforms

    def _in_format(self, bgr: np.ndarray) -> np.ndarray:
        if self.image_format == "RGB":
            return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
        return np.require(bgr, requirements="W")


def boxes_of(annotations: list[dict], size: tuple[int, int]) -> Instances:
    """The objects' `gt_boxes`, clipped, and `gt_classes`. Crowd regions are left out."""
    objects = [x for x in annotations if not x.get("iscrowd")]
    boxes = torch.tensor([list(x["bbox"]) for x in objects], dtype=torch.float32).reshape(-1, 4)
    sized = torch.tensor([x["bbox_mode"] == BoxMode.XYWH_ABS for x in objects], dtype=torch.bool)
    boxes[:, 2:] += boxes[:, :2] * sized[:, None]
    classes = torch.tensor([x["category_id"] for x in objects], dtype=torch.int64)
    instances = Instances(size, gt_boxes=Boxes(boxes), gt_classes=classes)
    instances.gt_boxes.clip(size)
    return instances
