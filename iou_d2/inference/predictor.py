"""A trained detector, applied to images in memory."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from ..data import ImageMapper
from ..data.images import encode_image
from ..engine.builders import build_model
from ..engine.hardware import inferring, mixed_dtype
from ..errors import UserError
from ..lazy import build, name_of
from ..modeling.boxes import clip, extent, is_valid
from ..modeling.subclasses import overridden
from ..modeling.zoom.rescoring import Moved, Rescoring
from .limits import is_full, more_room
from .moving import move_boxes, move_by_zoom
from .trained import TrainedRun

_MAX_BATCH = 8


class Predictor(TrainedRun):
    """Called like Detectron2's `DefaultPredictor`, with the run's own resizing and colour order.

    It takes the arguments of :class:`TrainedRun`, and:

    Args:
        score_thresh: the least score to return. The default is the config's.
        accelerate: False leaves the model's layers and the process's allocator as they are.
    """

    def __init__(
        self,
        run_dir: str | Path,
        *,
        score_thresh: float | None = None,
        accelerate: bool = True,
        **run: Any,
    ) -> None:
        super().__init__(run_dir, **run)
        if "backbone" not in self.cfg.model:
            raise UserError(f"{run_dir} has no detector, only a refiner: use `refine` or Refiner")
        if "mapper" not in self.cfg.dataloader.test:
            raise UserError(
                f"{name_of(self.cfg.dataloader.test)} has no `mapper` to prepare images"
            )
        if score_thresh is not None and not 0 <= score_thresh <= 1:
            raise UserError(f"the score threshold must be from 0 to 1, not {score_thresh}")
        self.model = build_model(self.cfg, self.weights, self.categories, "all", accelerate).eval()
        self.weights.tensors, self.weights.training = {}, None
        self.dtype = mixed_dtype(self.cfg.train.amp, self.model.device, training=False)
        self.mapper = build(self.cfg, "dataloader.test.mapper")
        self.score_thresh = score_thresh
        self.limit_is_typed = any(
            x.endswith("_per_image") and "batch" not in x for x in self.cfg.overridden
        )
        # Raising the model's own threshold would also change which boxes vote.
        for module in self.model.modules() if score_thresh is not None else ():
            if hasattr(module, "test_score_thresh"):
                module.test_score_thresh = min(module.test_score_thresh, score_thresh)

    @overload
    def __call__(self, images: np.ndarray) -> Any: ...
    @overload
    def __call__(self, images: Sequence[np.ndarray]) -> list[dict]: ...
    def __call__(self, images: np.ndarray | Sequence[np.ndarray]) -> dict | list[dict]:
        """An [H, W, 3] BGR image -> {"instances": Instances}. Several images -> a list of those."""
        if isinstance(images, np.ndarray) and images.ndim < 4:
            return self([images])[0]
        if not isinstance(images, np.ndarray | list | tuple):
            raise UserError(f"expected a BGR array or a list of them, not {type(images).__name__}")
        # Only images of one size share a pass: padding would change their results.
        by_size = defaultdict(list)
        for index, image in enumerate(images):
            by_size[np.shape(image)[:2]].append(index)
        outputs: dict[int, dict] = {}
        for indices in by_size.values():
            for start in range(0, len(indices), _MAX_BATCH):
                batch = indices[start : start + _MAX_BATCH]
                outputs.update(
                    zip(batch, self.run([self.prepare(images[k]) for k in batch]), strict=True)
                )
        return [outputs[index] for index in range(len(outputs))]

    def prepare(self, image: np.ndarray, name: str = "the image") -> dict:
        """The model's input for an image. Safe to call from other threads."""
        image = self.as_bgr(image)
        if not overridden(type(self.mapper), ImageMapper, "__call__"):
            return self.mapper.prepare(image, name)[0]
        with tempfile.NamedTemporaryFile(suffix=".bmp") as file:  # a user's mapper takes a record
            Path(file.name).write_bytes(encode_image(image, ".bmp"))
            size = {"height": image.shape[0], "width": image.shape[1]}
            return size | self.mapper({"file_name": file.name, "image_id": 0, **size})

    def run(self, inputs: list[dict]) -> list[dict]:
        """The model's outputs for what :meth:`prepare` gave."""
        with inferring(self.model, self.dtype):
            outputs = self.model(inputs)
            for k, output in enumerate(outputs):
                factor = 1
                # An image denser than the training data's gets more room, until it has enough.
                while not self.limit_is_typed and is_full(self.model, output["instances"], factor):
                    factor *= 4
                    with more_room(self.model, factor):
                        outputs[k] = output = self.model([inputs[k]])[0]
        for output in outputs if self.score_thresh else ():
            output["instances"] = output["instances"][
                output["instances"].scores >= self.score_thresh
            ]
        return outputs

    def refine(self, image: np.ndarray, boxes: Any, classes: Any, scores: Any = None) -> Instances:
        """As :class:`Refiner`, by the run's zoom or else by its IoU head."""
        image, zoom = self.as_bgr(image), getattr(self.model, "zoom", None)
        if zoom is None and not any(
            name.endswith("iou_branch") for name, _ in self.model.named_modules()
        ):
            raise UserError("refining needs a run with zoom or an IoU head: train with zoom,freeze")

        def move(given: torch.Tensor, labels: torch.Tensor) -> Moved:
            with inferring(self.model, self.dtype):
                if zoom is None:
                    return self._move_by_head(image, given, labels)
                return move_by_zoom(zoom, self.cfg.model.input_format, image, given, labels)

        rescoring = zoom.rescoring if zoom else Rescoring()
        return move_boxes(move, rescoring, self.categories, image.shape[:2], boxes, classes, scores)

    def _move_by_head(self, image: np.ndarray, given: torch.Tensor, labels: torch.Tensor) -> Moved:
        inputs, selection = self.prepare(image), self.model.selection
        size = tuple(inputs["image"].shape[1:])
        scale = extent(size, given) / extent(image.shape, given)
        scaled = clip(given * scale, size)
        usable = is_valid(scaled) & (labels >= 0)
        moved = Moved(
            given.clone(),
            torch.zeros(len(given)),
            torch.zeros(len(given)),
            usable / 2,
            usable.float(),
            usable,
        )
        before = [
            Instances(size, pred_boxes=Boxes(scaled), pred_classes=labels)[usable].to(
                self.model.device
            )
        ]
        _, features = self.model.features([inputs])
        after = selection.tighten(features, before)[0].to("cpu")
        moved.given_ious[usable] = selection.assess(features, before)[0].pred_ious.cpu()
        moved.boxes[usable], moved.ious[usable] = after.pred_boxes.tensor / scale, after.pred_ious
        return moved
