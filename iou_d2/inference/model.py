"""The one owner of running a trained model."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import batched
from typing import Any

import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ..calibration import Calibration
from ..data.scales import Scales
from ..devices import autocast
from ..modeling import views
from ..modeling.boxes import clip, extent, is_valid, rows_where
from ..modeling.meta_arch.detector import Detector
from ..modeling.subclasses import overridden
from ..modeling.zoom.cropping import original_image
from ..modeling.zoom.masks import with_masks_drawn
from . import tiling

# An image has filled its limit if detections above this score take this share of it. Removing
# duplicates keeps the count a little below the limit itself.
_CONFIDENT, _FULL = 0.3, 0.9
# And only if one scores this much. An untrained model of one class gives every anchor about 0.5.
_SURE = 0.7
_GROWTH = 4  # of the limit, at each further try
# Objects crowd together, so a tile gets this many times its share of an image's limit.
_CROWDING = 2
# In one pass. A CPU gains from a batch only while its images are small.
_CPU_PIXELS, _GPU_PIXELS = 2**20, 2**23


@dataclass(frozen=True, kw_only=True)
class InferenceSettings:
    """
    Args:
        dtype: for mixed precision.
        score_thresh: the least score to return, if not the model's own.
        max_detections: an image has room for so many, and gets more if it fills that.
        kept_limits: the names of the model's limits that the user set, which stay as they are.
        scales: looks at each input's original image in this way, and not at its resized one.
    """

    dtype: torch.dtype | None = None
    score_thresh: float | None = None
    max_detections: int = 0
    kept_limits: Collection[str] = ()
    scales: Scales | None = None
    calibration: Calibration | None = None


class TrainedModel(nn.Module):
    """A model in evaluation mode, with Detectron2's interface and all that a test adds to it.

    It keeps nothing between calls and never changes `model`, so threads can share it.

    Attributes:
        model: has the weights of the one that was given, with the threshold and limits applied.
        run: the run that it came from, if :func:`open_run` made it.
    """

    def __init__(self, model: Any, settings: InferenceSettings, run: Any = None) -> None:
        super().__init__()
        self.settings, self.run, self.training = settings, run, False
        if settings.score_thresh is not None:
            model = views.with_threshold(model, settings.score_thresh)
        # With scales, each tile gets the room that it needs.
        self.model = model if settings.scales else self._with_room(model, settings.max_detections)
        # A model of the user's own shows only its finished outputs.
        self.is_open = isinstance(model, Detector) and not overridden(
            type(model), Detector, "forward"
        )

    @torch.no_grad()
    def forward(self, batched_inputs: list[dict]) -> list[dict]:
        with autocast(self.model.device, self.settings.dtype):
            if self.settings.scales:
                detections = self._detect_at_scales(batched_inputs)
            elif self.is_open:
                detections = self._detect(self.model, batched_inputs)
            else:
                outputs = self.model(batched_inputs)
                return [each | {"instances": self._finished(each["instances"])} for each in outputs]
        return [{"instances": _with_masks_pasted(self._finished(found))} for found in detections]

    def core(self, inputs: dict) -> Instances:
        """One pass at fixed limits, which can be exported. Masks are not drawn yet.

        With scales there is one for each of `inputs["levels"]`, which holds the whole image at
        that level and the range of its objects' sides.
        """
        model = self._with_room(self.model, self.settings.max_detections)
        if not self.settings.scales:
            return self._finished(_one_pass(model, [inputs])[0])
        detector, parts = _before_zoom(model), []
        for image, object_sides in inputs["levels"]:
            (found,) = _one_pass(detector, [inputs | {"image": image}])
            parts.append(tiling.of_size(found, *object_sides))
        return self._finished(self._merged(inputs, parts))

    @torch.no_grad()
    def refine(self, inputs: dict, boxes: Tensor, classes: Tensor) -> Instances:
        """Moves boxes from elsewhere, as :meth:`Detector.refine` does. Both ends are on the CPU.

        The IoUs are not :meth:`calibrated` yet, since rescoring takes them as they are.
        """
        device = self.model.device
        with autocast(device, self.settings.dtype):
            moved = self.model.refine(inputs, boxes.to(device), classes.to(device))
        return with_masks_drawn(moved).to("cpu")

    def _with_room(self, model: nn.Module, detections: int) -> Any:
        return views.with_room(model, detections, self.settings.kept_limits)

    def calibrated(self, found: Instances) -> Instances:
        return self.settings.calibration.applied(found) if self.settings.calibration else found

    def _finished(self, found: Instances) -> Instances:
        least = self.settings.score_thresh
        return self.calibrated(found[rows_where(found.scores >= least)] if least else found)

    def _detect(self, model: nn.Module, batched_inputs: list[dict]) -> list[Instances]:
        """An image that is denser than expected gets more room, until it has enough."""
        detections = _one_pass(model, batched_inputs)
        for k, found in enumerate(detections):
            if limit := self._filled_limit(model, found):
                roomier = self._with_room(model, _GROWTH * limit)
                (detections[k],) = self._detect(roomier, [batched_inputs[k]])
        return detections

    def _filled_limit(self, model: nn.Module, found: Instances) -> int | None:
        if len(found) < _FULL * views.USUAL_LIMIT or views.is_fixed(self.settings.kept_limits):
            return None
        limit = views.detection_limit(model)
        # A model that keeps fewer than COCO's number was set up to find only the best few.
        if limit is None or limit < views.USUAL_LIMIT:
            return None
        is_full = (found.scores > _CONFIDENT).sum() >= _FULL * limit
        return limit if is_full and found.scores.max() > _SURE else None

    def _detect_at_scales(self, batched_inputs: list[dict]) -> list[Instances]:
        """Tiles share a pass only if they have one size, since padding would change the results."""
        assert self.settings.scales is not None
        images = list(map(original_image, batched_inputs))
        alike = defaultdict(list)
        for k, image in enumerate(images):
            height, width = image.shape[1:]
            for tile in tiling.tiles(self.settings.scales, height, width):
                share = min(1, _CROWDING * math.prod(tile.size) / (height * width))
                alike[tile.input_size, round(share * self.settings.max_detections)].append(
                    (k, tile)
                )

        detector = _before_zoom(self.model)
        pixels = _CPU_PIXELS if self.model.device.type == "cpu" else _GPU_PIXELS
        parts: list[list[Instances]] = [[] for _ in images]
        for (size, room), jobs in alike.items():
            roomy = self._with_room(detector, room)
            for batch in batched(jobs, max(1, pixels // math.prod(size))):
                inputs = [tiling.tile_inputs(images[k], tile) for k, tile in batch]
                for (k, tile), found in zip(batch, self._detect(roomy, inputs), strict=True):
                    parts[k].append(tiling.owned(found, tile, tuple(images[k].shape[1:])))
        return list(map(self._merged, batched_inputs, parts))

    def _merged(self, inputs: dict, parts: list[Instances]) -> Instances:
        """Zoom comes last, so that it looks at each object once, in the whole image."""
        selection = self.model.selection
        found = tiling.merged(parts, selection.nms_thresh)
        if views.is_fixed(self.settings.kept_limits) and selection.topk >= 0:
            found = found[: selection.topk]
        return self.model.zoomed([inputs], [found])[0]


def has_masks(model: Any) -> bool:
    return _zoom_has_masks(model) or getattr(getattr(model, "roi_heads", None), "mask_on", False)


def _zoom_has_masks(model: Any) -> bool:
    return getattr(getattr(model, "zoom", None), "has_masks", False)


def _before_zoom(model: Any) -> Any:
    detector = views.without(model, "zoom")
    return views.without(detector, "mask_on") if _zoom_has_masks(model) else detector


def _one_pass(model: Any, batched_inputs: list[dict]) -> list[Instances]:
    detections = model.inference(batched_inputs, do_postprocess=False)
    return list(map(_in_original_pixels, detections, batched_inputs))


def _in_original_pixels(found: Instances, inputs: dict) -> Instances:
    size = inputs.get("height", found.image_size[0]), inputs.get("width", found.image_size[1])
    boxes = found.pred_boxes.tensor
    scale = extent(size, boxes) / extent(found.image_size, boxes)
    result = Instances(
        size, **found.get_fields() | {"pred_boxes": Boxes(clip(boxes * scale, size))}
    )
    if result.has("pred_keypoints"):
        result.pred_keypoints[:, :, :2] *= scale[:2]
    return result[rows_where(is_valid(result.pred_boxes.tensor))]


def _with_masks_pasted(found: Instances) -> Instances:
    if found.has("pred_masks"):
        return detector_postprocess(found, *found.image_size)
    return with_masks_drawn(found)
