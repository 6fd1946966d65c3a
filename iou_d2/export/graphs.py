"""What is captured: the run's own model, between an image's pixels and boxes in them."""

from typing import Any

import torch
from detectron2.data import transforms as T
from detectron2.structures import Instances
from PIL import Image
from torch import Tensor, nn

from ..data import ImageMapper
from ..data.scales import MAX_ENLARGEMENT, Scales
from ..errors import UserError
from ..inference import tiling
from ..inference.refiner import ArrayInterface
from ..modeling.subclasses import overridden
from ..modeling.zoom.masks import UNDRAWN
from ..ops.tensors import on_device
from .capturing import RESIZED
from .masks import in_windows, pasted
from .pixels import resized, shortest_edge_size, to_eight_bits

_LISTS = ("boxes", "scores", "classes", "ious", "given_boxes", "given_ious", "mask_windows")
# Any size will do, if its sides differ and a deep backbone leaves several cells of them.
_EXAMPLE_HEIGHT, _EXAMPLE_WIDTH = 611, 835
_EXAMPLE_BOXES = 7


class Graph(nn.Module):
    """Takes and returns tensors by name.

    Attributes:
        example: inputs to capture it with, whose values do not matter.
        axes: the names of the axes that vary, for each input and output.
    """

    def __init__(self, run: ArrayInterface) -> None:
        super().__init__()
        self.trained, self.input_format = run.trained, run.input_format
        self.white_level = max((run.white_levels or {}).values(), default=None)
        dtype = torch.float32 if self.white_level else torch.uint8
        self.example = {"image": torch.zeros(_EXAMPLE_HEIGHT, _EXAMPLE_WIDTH, 3, dtype=dtype)}
        self.axes = {name: {0: "count"} for name in _LISTS}
        self.axes["image"] = {0: "height", 1: "width"}
        self.axes["masks"] = {0: "count", 1: "height", 2: "width"}
        self.axes["mask_pixels"] = {0: "pixels"}

    def pixels(self, image: Tensor) -> Tensor:
        """[H, W, 3] RGB -> the same from 0 to 255, in float32 and in the model's colour order."""
        pixels = image.float()
        if self.white_level:
            pixels = to_eight_bits(pixels, self.white_level)
        return pixels if self.input_format == "RGB" else pixels.flip(2)


class RefinerGraph(Graph):
    def __init__(self, run: ArrayInterface) -> None:
        super().__init__(run)
        self.example["given_boxes"] = torch.zeros(_EXAMPLE_BOXES, 4)
        self.example["classes"] = torch.zeros(_EXAMPLE_BOXES, dtype=torch.int64)

    def forward(self, image: Tensor, given_boxes: Tensor, classes: Tensor) -> dict[str, Tensor]:
        inputs = {"image": self.pixels(image).permute(2, 0, 1)}
        moved = self.trained.calibrated(self.trained.model.refine(inputs, given_boxes, classes))
        return {
            "boxes": moved.pred_boxes.tensor,
            "ious": moved.pred_ious,
            "given_ious": moved.given_ious,
        } | _zoom_masks(moved)


class DetectorGraph(Graph):
    def __init__(self, run: ArrayInterface) -> None:
        super().__init__(run)
        if getattr(getattr(run.model, "roi_heads", None), "keypoint_on", False):
            raise UserError(
                "a keypoint head cannot be exported: set model.roi_heads.keypoint_in_features=None"
            )
        self.input_format, self.scales = run.mapper.image_format, run.trained.settings.scales
        self.resize: Any = None if self.scales else _only_step(run.mapper)
        for level in range(len(self.scales.levels) if self.scales else 1):
            name = f"{RESIZED}_{level}"
            self.example[name] = torch.zeros(3, _EXAMPLE_HEIGHT, _EXAMPLE_WIDTH)
            self.axes[name] = {1: "resized_height", 2: "resized_width"}

    def forward(self, image: Tensor, **levels: Tensor) -> dict[str, Tensor]:
        pixels, (height, width) = self.pixels(image), image.shape[:2]
        size = on_device([height, width], image, torch.int64)
        inputs: dict[str, Any] = {"height": height, "width": width}
        inputs["image"] = inputs["original_image"] = pixels.permute(2, 0, 1)
        if self.scales:
            factors = _factors(self.scales, size)
            sizes = list((size * factors[:, None] + tiling.ROUNDING).long())
            object_sides = tiling.object_sides(self.scales, factors)
            inputs["levels"] = zip(levels.values(), object_sides, strict=True)
        else:
            short_edge, max_size = self.resize.short_edge_length[0], self.resize.max_size
            sizes = [shortest_edge_size(size, short_edge, max_size)]
            (inputs["image"],) = levels.values()
        made = {name: resized(pixels, wanted) for name, wanted in zip(levels, sizes, strict=True)}
        return _outputs(self.trained.core(inputs)) | made


def _factors(scales: Scales, size: Tensor) -> Tensor:
    """:meth:`Scales.factors` for a size that is a tensor, with any repeats."""
    side = scales.typical_side if scales.same_pixel_size else size.min()
    return (scales.size * torch.tensor(list(scales.levels)) / side).clamp(max=MAX_ENLARGEMENT)


def _only_step(mapper: Any) -> T.ResizeShortestEdge:
    steps = getattr(getattr(mapper, "augmentations", None), "augs", [])
    if (
        overridden(type(mapper), ImageMapper, "__call__", "prepare")
        or [type(step) for step in steps] != [T.ResizeShortestEdge]
        or steps[0].interp != Image.Resampling.BILINEAR
    ):
        raise UserError(
            "export needs a test mapper whose one step is a bilinear ResizeShortestEdge"
        )
    return steps[0]


def _outputs(found: Instances) -> dict[str, Tensor]:
    boxes = found.pred_boxes.tensor
    outputs = {"boxes": boxes, "scores": found.scores, "classes": found.pred_classes}
    if found.has("pred_ious"):
        outputs["ious"] = found.pred_ious
    if found.has("pred_masks"):
        outputs["masks"] = pasted(found.pred_masks[:, 0], boxes, *found.image_size)
    return outputs | _zoom_masks(found)


def _zoom_masks(found: Instances) -> dict[str, Tensor]:
    return in_windows(found.get(UNDRAWN)) if found.has(UNDRAWN) else {}
