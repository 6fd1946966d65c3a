"""What R-CNN and RetinaNet share as hosts of the IoU branch."""

from typing import TYPE_CHECKING, Any

import torch
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from .fast_layers import speed_up
from .inference import Selection


class Detector(nn.Module):
    """Goes before a stock meta-architecture among the bases.

    With `freeze_detector`, only the IoU branch trains, and all else stays in evaluation mode.
    """

    freeze_detector = False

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

    def _finish(self, freeze_detector: bool) -> None:
        speed_up(self)
        if not freeze_detector:
            return
        if self.selection.iou_branch is None:
            raise ValueError("freeze_detector leaves nothing to train without an iou_branch")
        self.freeze_detector = True
        self.requires_grad_(False)
        self.selection.iou_branch.requires_grad_(True)
        self.train()

    def train(self, mode: bool = True) -> "Detector":
        super().train(mode and not self.freeze_detector)
        self.training = mode
        if self.selection.iou_branch:
            self.selection.iou_branch.train(mode)
        return self

    def forward(self, batched_inputs: list[dict]) -> Any:
        if not (self.training and self.freeze_detector):
            return super().forward(batched_inputs)
        assert self.selection.iou_branch is not None
        with torch.no_grad():
            _, features = self.features(batched_inputs)
        targets = [x["instances"].to(self.device) for x in batched_inputs]
        return self.selection.iou_branch.losses(features, targets)
