"""A trained zoom, applied to any detector's boxes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from omegaconf import DictConfig

from ..engine.builders import build_model
from ..engine.hardware import inferring, mixed_dtype
from ..errors import UserError
from ..lazy import plain, slots_of
from ..modeling import BoxRefiner
from ..modeling.zoom.rescoring import Moved
from .moving import move_boxes, move_by_zoom
from .trained import TrainedRun


class Refiner(TrainedRun):
    """Opens the zoom of a run, alone or on a detector, and builds no detector.

    It takes the arguments of :class:`TrainedRun`, and `accelerate` as :class:`Predictor` does.
    """

    def __init__(self, run_dir: str | Path, *, accelerate: bool = True, **run: Any) -> None:
        super().__init__(run_dir, **run)
        whole, weights = self.cfg.model, self.weights
        if not whole.get("zoom"):
            raise UserError(f"{run_dir} has no zoom. For an IoU head, use Predictor.refine.")
        self.input_format = whole.input_format
        alone = {
            "_target_": BoxRefiner,
            "zoom": plain(whole.zoom),
            "num_classes": slots_of(whole).num_classes,
        }
        cfg = DictConfig(
            {"model": alone, "train": plain(self.cfg.train)}, flags={"allow_objects": True}
        )
        weights.tensors = {k: x for k, x in weights.tensors.items() if k.startswith("zoom.")}
        self.model = build_model(cfg, weights, self.categories, "all", accelerate).eval()
        weights.tensors, weights.training = {}, None
        self.dtype = mixed_dtype(cfg.train.amp, self.model.device, training=False)

    def __call__(
        self, image: np.ndarray, boxes: Any, classes: Any, scores: Any = None
    ) -> Instances:
        """
        Args:
            image: [H, W, 3] BGR.
            boxes: [R, 4] as (x1, y1, x2, y2) in the image's pixels.
            classes: [R] names, or positions in :attr:`class_names`.
            scores: [R]. If given, they are weighed anew and duplicates are removed.

        Returns:
            On the CPU: `pred_boxes`, their `pred_ious`, and `given_ious`, the prediction for the
            boxes as given. A box of an unknown class, or under two pixels wide or high inside the
            image, comes back as it was, with both IoUs 0 and `moved` False. The order is as given
            or, with scores, by falling `scores`, and `given_rows` says where each came from.
        """
        image, zoom = self.as_bgr(image), self.model.zoom

        def move(given: torch.Tensor, labels: torch.Tensor) -> Moved:
            with inferring(self.model, self.dtype):
                return move_by_zoom(zoom, self.input_format, image, given, labels)

        return move_boxes(
            move, zoom.rescoring, self.categories, image.shape[:2], boxes, classes, scores
        )

    refine = __call__
