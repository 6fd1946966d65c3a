"""What R-CNN and RetinaNet share as hosts of the IoU branch and of zoom."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from ..boxes import clip, extent, is_valid
from ..iou.selection import Selection
from ..zoom.cropping import original_image
from ..zoom.masks import with_masks_drawn
from ..zoom.zoom import Zoom


class Detector(nn.Module):
    """Goes before a stock meta-architecture among the bases.

    `freeze_detector` lists the attached parts that train, while all else stays in evaluation
    mode. True stands for those of "iou_branch" and "zoom" that the model has.
    """

    zoom: Zoom | None
    freeze_detector: Sequence[str] = ()

    if TYPE_CHECKING:  # the stock class has the other attributes, and no types for them

        def __getattr__(self, name: str) -> Any: ...

    @property
    def selection(self) -> Selection:
        raise NotImplementedError

    def candidates(self, images: ImageList, features: dict[str, Tensor]) -> list[Instances]:
        """Each image's scored boxes before suppression, in the resized image's coordinates."""
        raise NotImplementedError

    def features(self, batched_inputs: list[dict]) -> tuple[ImageList, dict[str, Tensor]]:
        images = self.preprocess_image(batched_inputs)
        return images, self.backbone(images.tensor)

    def zoomed(self, batched_inputs: list[dict], detections: list[Instances]) -> list[Instances]:
        if self.zoom is None:
            return detections
        pairs = zip(map(original_image, batched_inputs), detections, strict=True)
        return [self.zoom.tighten(image, found, self.score_thresh) for image, found in pairs]

    def postprocessed(self, batched_inputs: list[dict], detections: list[Instances]) -> list[dict]:
        """In each input's own `height` and `width`, and with the masks drawn."""
        outputs = []
        for inputs, found in zip(batched_inputs, detections, strict=True):
            height, width = found.image_size
            size = inputs.get("height", height), inputs.get("width", width)
            outputs.append({"instances": with_masks_drawn(detector_postprocess(found, *size))})
        return outputs

    def refine(self, inputs: dict, boxes: Tensor, classes: Tensor) -> Instances:
        """Moves [R, 4] boxes in the original image's pixels, with the fields that `Zoom` gives.

        Without zoom the IoU head moves them, and there are no `class_probs`.
        """
        if self.zoom is not None:
            return self.zoom(original_image(inputs), boxes, classes)
        images, features = self.features([inputs])
        size, original_size = images.image_sizes[0], (inputs["height"], inputs["width"])
        scale = extent(size, boxes) / extent(original_size, boxes)
        scaled = clip(boxes * scale, size)
        moved = is_valid(scaled) & (classes >= 0)
        given = [Instances(size, pred_boxes=Boxes(scaled), pred_classes=classes)[moved]]
        (before,) = self.selection.assess(features, given)
        (after,) = self.selection.tighten(features, given)
        zeros = torch.zeros_like(boxes[:, 0])
        return Instances(
            original_size,
            pred_boxes=Boxes(boxes.index_put((moved,), after.pred_boxes.tensor / scale)),
            moved=moved,
            pred_ious=zeros.masked_scatter(moved, after.pred_ious),
            given_ious=zeros.masked_scatter(moved, before.pred_ious),
            reliability=moved.float(),
        )

    def _attach(self, zoom: Zoom | None, freeze_detector: bool | Sequence[str]) -> None:
        self.zoom = zoom
        if not freeze_detector:
            return
        names = ("iou_branch", "zoom") if freeze_detector is True else freeze_detector
        self.freeze_detector = [
            path for path, _ in self.named_modules() if path.rpartition(".")[2] in names
        ]
        if not self.freeze_detector:
            raise ValueError(
                f"freeze_detector leaves nothing to train without {' or '.join(names)}"
            )
        for name, weight in self.named_parameters():
            if not name.startswith(tuple(f"{part}." for part in self.freeze_detector)):
                weight.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> "Detector":
        super().train(mode and not self.freeze_detector)
        self.training = mode
        for name in self.freeze_detector:
            self.get_submodule(name).train(mode)
        return self

    def forward(self, batched_inputs: list[dict]) -> Any:
        if not self.training:
            return self.inference(batched_inputs)
        losses = {}
        if not self.freeze_detector:
            losses = super().forward(batched_inputs)
        elif parts := [part for part in self.freeze_detector if part != "zoom"]:
            with torch.no_grad():
                _, features = self.features(batched_inputs)
            targets = [item["instances"].to(self.device) for item in batched_inputs]
            for name in parts:
                losses |= self.get_submodule(name).losses(features, targets)  # type: ignore[operator]
        if self.zoom is not None and self.zoom.training:
            losses |= self.zoom.losses(batched_inputs)
        return losses
