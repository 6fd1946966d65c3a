"""From a data set's record to a model's input."""

from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.structures import Boxes, BoxMode, Instances

from ..errors import UserError
from .images import in_format, read_image
from .mosaic import Mosaic, Scene
from .symmetries import class_after


class ImageMapper(DatasetMapper):
    """`DatasetMapper` on :func:`read_image`: Detectron2's reader turns 16-bit images white.

    Args:
        keep_original: adds `original_image` and, in training, `original_instances`, for zoom.
        augment: False skips the augmentations. Zoom alone has no use for them, nor has a model
            that scales its own images.
        mosaic: makes the training image from the record and its `companions`, which
            :class:`TrainLoader` adds. The first augmentation, a `ResizeShortestEdge`, scales each
            of them, and the others apply to the result.
    """

    def __init__(
        self,
        *args: Any,
        keep_original: bool = False,
        augment: bool = True,
        mosaic: Mosaic | None = None,
        **stock: Any,
    ) -> None:
        super().__init__(*args, **stock)
        if self.image_format not in ("BGR", "RGB"):
            raise UserError(f"the input format must be BGR or RGB, not {self.image_format!r}")
        self.keep_original, self.augment = keep_original, augment
        self.mosaic = mosaic if self.is_train and augment else None
        first = next(iter(self.augmentations.augs), None)
        if self.mosaic and (
            self.use_instance_mask
            or self.use_keypoint
            or not isinstance(first, T.ResizeShortestEdge)
        ):
            raise UserError(
                "a mosaic keeps no masks or keypoints, and needs ResizeShortestEdge as the first "
                "augmentation. Set the mapper's mosaic to None."
            )

    def __call__(self, record: dict) -> dict:
        if self.proposal_topk is not None or "sem_seg_file_name" in record:
            return super().__call__(record)
        if self.mosaic:
            return self._from_mosaic(self.mosaic, record)
        image = _read(record)
        inputs, transforms = self.prepare(image, record["file_name"])
        inputs = record | inputs
        annotations = inputs.pop("annotations", [])
        if not self.is_train:
            return inputs
        if self.keep_original or not self.augment:
            inputs["original_instances"] = boxes_of(annotations, image.shape[:2])
            inputs["instances"] = inputs["original_instances"]
        if self.augment:
            inputs["annotations"] = [
                item | {"category_id": class_after(transforms, item["category_id"])}
                for item in annotations
            ]
            self._transform_annotations(inputs, transforms, inputs["image"].shape[1:])
        return inputs

    def _from_mosaic(self, mosaic: Mosaic, record: dict) -> dict:
        inputs = {key: record[key] for key in record.keys() - {"annotations", "companions"}}
        own = mosaic.scene(record, self._scene, is_new=True).pixels
        resize, *others = self.augmentations.augs
        records = [record, *record.get("companions", ())]
        scene = mosaic(records, self._scene, resize)
        augmented = T.AugInput(scene.pixels, boxes=scene.boxes)
        transforms = T.AugmentationList(others)(augmented)
        classes = [class_after(transforms, label) for label in scene.classes.tolist()]
        instances = _instances(augmented.image.shape[:2], augmented.boxes, classes)
        inputs["image"] = _planes(np.array(augmented.image, order="C"))
        inputs["instances"] = instances[instances.gt_boxes.nonempty()]
        if self.keep_original:
            inputs["original_image"] = _planes(own)
            inputs["original_instances"] = boxes_of(record.get("annotations", []), own.shape[:2])
        return inputs

    def _scene(self, record: dict) -> Scene:
        pixels = in_format(_read(record), self.image_format)
        objects = boxes_of(record.get("annotations", []), pixels.shape[:2])
        return Scene(pixels, objects.gt_boxes.tensor.numpy(), objects.gt_classes.numpy())

    def prepare(self, bgr: np.ndarray, name: str = "the image") -> tuple[dict, T.TransformList]:
        """A model's input for an [H, W, 3] BGR image, and the transforms that made it."""
        pixels, (height, width) = in_format(bgr, self.image_format), bgr.shape[:2]
        original = _planes(pixels)
        inputs = {"image": original, "height": height, "width": width}
        if self.keep_original:
            inputs["original_image"] = original
        if not self.augment:
            return inputs, T.TransformList([])
        augmented = T.AugInput(pixels)
        try:
            transforms = self.augmentations(augmented)
        except ValueError as error:  # such as a side that shrinks to nothing
            raise UserError(f"cannot resize {name}, of {width}x{height}: {error}") from error
        return inputs | {"image": _planes(np.array(augmented.image, order="C"))}, transforms


def _read(record: dict) -> np.ndarray:
    image = read_image(record["file_name"], record.get("white_levels"))
    height, width = image.shape[:2]
    if (height, width) != (record.get("height", height), record.get("width", width)):
        raise UserError(f"{record['file_name']} does not have the size that its record states")
    return image


def as_planes(bgr: np.ndarray, input_format: str) -> torch.Tensor:
    """[3, H, W] bytes in a model's colour order."""
    return _planes(in_format(bgr, input_format))


def _planes(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _instances(size: tuple[int, ...], boxes: Any, classes: Any) -> Instances:
    """With the boxes clipped."""
    instances = Instances(size, gt_classes=torch.as_tensor(classes, dtype=torch.int64))
    instances.gt_boxes = Boxes(torch.as_tensor(boxes))
    instances.gt_boxes.clip(size)
    return instances


def boxes_of(annotations: list[dict], size: tuple[int, ...]) -> Instances:
    """The objects' `gt_boxes`, clipped, `gt_classes` and any `gt_segmentations`, without crowds."""
    objects = [item for item in annotations if not item.get("iscrowd")]
    boxes = torch.tensor([list(item["bbox"]) for item in objects], dtype=torch.float32).reshape(
        -1, 4
    )
    sized = torch.tensor(
        [item["bbox_mode"] == BoxMode.XYWH_ABS for item in objects], dtype=torch.bool
    )
    boxes[sized, 2:] += boxes[sized, :2]
    instances = _instances(size, boxes, [item["category_id"] for item in objects])
    instances.gt_segmentations = np.fromiter((item.get("segmentation") for item in objects), object)
    return instances
