"""Faster, Mask, Keypoint and Cascade R-CNN."""

from collections.abc import Sequence
from typing import Any

from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from torch import Tensor

from .. import views
from ..iou.selection import Selection
from ..roi_heads.staged import StagedROIHeads
from ..subclasses import overridden
from ..zoom.zoom import Zoom
from .detector import Detector


class IoURCNN(Detector, GeneralizedRCNN):
    """`GeneralizedRCNN` with `zoom` and freezing. :class:`StagedROIHeads` hold the other slots."""

    # A subclass of the stock class that has its own of these could bypass the slots.
    BYPASSED = ("forward", "inference")

    def __init__(
        self,
        *,
        zoom: Zoom | None = None,
        freeze_detector: bool | Sequence[str] = False,
        **stock: Any,
    ) -> None:
        GeneralizedRCNN.__init__(self, **stock)
        self._attach(zoom, freeze_detector)

    @property
    def selection(self) -> Selection:
        return self.roi_heads.selection

    @property
    def score_thresh(self) -> float:
        found = [
            part.test_score_thresh
            for part in self.roi_heads.modules()
            if hasattr(part, "test_score_thresh")
        ]
        return found[-1] if found else 0.0

    def candidates(self, images: ImageList, features: dict[str, Tensor]) -> list[Instances]:
        proposals, _ = self.proposal_generator(images, features)
        return self.roi_heads.candidates(features, proposals)

    def inference(
        self,
        batched_inputs: list[dict],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list:
        if self.zoom is None or detected_instances is not None:
            return GeneralizedRCNN.inference(
                self, batched_inputs, detected_instances, do_postprocess
            )
        images, features = self.features(batched_inputs)
        proposals, _ = self.proposal_generator(images, features, None)
        heads = self.roi_heads
        if self.zoom.has_masks:
            heads = views.without(heads, "mask_on")
        if overridden(type(heads), StagedROIHeads, "forward"):
            found, _ = heads(images, features, proposals, None)
        else:
            found = heads.detect(features, proposals)
        # Masks and keypoints are made for the final boxes.
        found = heads.forward_with_given_boxes(features, self.zoomed(batched_inputs, found))
        return self.postprocessed(batched_inputs, found) if do_postprocess else found
