"""Zoom as a model of its own, which has no detector."""

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ..zoom.zoom import Zoom, originals, zoom_losses


class BoxRefiner(nn.Module):
    """At test, moves the `gt_boxes` of each input's `instances`.

    `num_classes` and `input_format` are here for the config's other keys to refer to.
    """

    def __init__(self, *, zoom: Zoom, num_classes: int, input_format: str = "RGB") -> None:
        super().__init__()
        self.zoom, self.num_classes, self.input_format = zoom, num_classes, input_format

    @property
    def device(self) -> torch.device:
        return self.zoom.seen.device

    def forward(self, batched_inputs: list[dict]) -> dict[str, Tensor] | list[dict]:
        if self.training:
            return zoom_losses(self.zoom, batched_inputs)
        outputs = []
        for image, inputs in zip(originals(batched_inputs), batched_inputs, strict=True):
            given = inputs["instances"].to(self.device)
            zoomed = self.zoom(image, given.gt_boxes.tensor, given.gt_classes)
            moved = Instances(
                given.image_size, pred_boxes=Boxes(zoomed.boxes), pred_ious=zoomed.ious
            )
            outputs.append({"instances": moved})
        return outputs
