"""From a data set's record to a model's input."""

import cv2
import numpy as np
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T

from ..errors import UserError
from .images import read_image


class ImageMapper(DatasetMapper):
    """`DatasetMapper` on :func:`read_image`: Detectron2's reader turns 16-bit images white."""

    def __call__(self, record: dict) -> dict:
        inputs, transforms = self.prepare(read_image(record["file_name"]))
        if (inputs["height"], inputs["width"]) != (record["height"], record["width"]):
            raise UserError(f"{record['file_name']} no longer has the size that was checked")
        inputs = record | inputs
        annotations = inputs.pop("annotations", [])
        if self.is_train:
            inputs["annotations"] = [dict(annotation) for annotation in annotations]
            self._transform_annotations(inputs, transforms, inputs["image"].shape[1:])
        return inputs

    def prepare(self, bgr: np.ndarray) -> tuple[dict, T.Transform]:
        """A model's input for an [H, W, 3] BGR image, and the transforms that made it."""
        if self.image_format not in ("BGR", "RGB"):
            raise UserError(f"the input format must be BGR or RGB, not {self.image_format!r}")
        augmented = T.AugInput(
            bgr if self.image_format == "BGR" else cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
        )
        transforms = self.augmentations(augmented)
        image = torch.from_numpy(np.array(augmented.image.transpose(2, 0, 1), order="C"))
        return {"image": image, "height": bgr.shape[0], "width": bgr.shape[1]}, transforms
