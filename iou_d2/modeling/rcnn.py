"""Faster, Mask, Keypoint and Cascade R-CNN."""

from typing import Any

from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from torch import Tensor

from .detector import Detector
from .inference import Selection


class IoURCNN(Detector, GeneralizedRCNN):
    """`GeneralizedRCNN` over :class:`StagedROIHeads`, which hold the slots."""

    def __init__(self, *, freeze_detector: bool = False, **stock: Any) -> None:
        GeneralizedRCNN.__init__(self, **stock)
        self._finish(freeze_detector)

    @property
    def selection(self) -> Selection:
        return self.roi_heads.selection

    def candidates(self, images: ImageList, features: dict[str, Tensor]) -> list[Instances]:
        proposals, _ = self.proposal_generator(images, features)
        return self.roi_heads.candidates(features, proposals)
