"""Zoom as a model of its own, which has no detector."""

import torch
from detectron2.structures import Instances
from torch import Tensor, nn

from ..zoom.cropping import original_image
from ..zoom.masks import with_masks_drawn
from ..zoom.zoom import Zoom


class BoxRefiner(nn.Module):
    """At test, moves the `gt_boxes` of each input's `instances`.

    `num_classes` and `input_format` are here for the config's other keys to refer to.
    """

    def __init__(self, *, zoom: Zoom, num_classes: int, input_format: str = "RGB") -> None:
        super().__init__()
        self.zoom, self.num_classes, self.input_format = zoom, num_classes, input_format

    @property
    def device(self) -> torch.device:
        return self.zoom.device

    def refine(self, inputs: dict, boxes: Tensor, classes: Tensor) -> Instances:
        """As :meth:`Detector.refine`."""
        return self.zoom(original_image(inputs), boxes, classes)

    def forward(self, batched_inputs: list[dict]) -> dict[str, Tensor] | list[dict]:
        if self.training:
            return self.zoom.losses(batched_inputs)
        outputs = []
        for inputs in batched_inputs:
            given = inputs["instances"].to(self.device)
            moved = self.refine(inputs, given.gt_boxes.tensor, given.gt_classes)
            outputs.append({"instances": with_masks_drawn(moved)})
        return outputs
