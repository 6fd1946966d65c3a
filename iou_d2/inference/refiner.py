"""A trained zoom or IoU head, applied to any detector's boxes."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from ..data import ImageMapper
from ..data.dataset import class_names, positions_among
from ..data.images import encode_image, to_bgr
from ..data.mapper import as_planes
from ..engine.builders import build_test_mapper
from ..errors import UserError
from ..lazy import name_of, plain
from ..modeling import BoxRefiner, IoUBranch, Rescoring
from ..modeling.subclasses import overridden
from .model import TrainedModel, has_masks
from .opening import open_run


class ArrayInterface:
    """What :class:`Predictor` and :class:`Refiner` share: a trained model, fed from arrays.

    Attributes:
        class_names, category_ids: what each value of `pred_classes` was in the training data.
    """

    def __init__(self, trained: TrainedModel) -> None:
        self.trained, self.model, run = trained, trained.model, trained.run
        self.cfg, self.categories, self.has_ids = run.cfg, run.categories, run.has_ids
        self.class_names = class_names(self.categories)
        self.category_ids = [category["id"] for category in self.categories]
        self.white_levels = plain(self.cfg.data.white_levels)
        self.has_masks = has_masks(self.model)
        self.input_format = self.cfg.model.input_format
        self.mapper: Any = None
        if not isinstance(self.model, BoxRefiner):
            if "mapper" not in (loader := self.cfg.dataloader.test):
                raise UserError(f"{name_of(loader)} has no `mapper` to prepare images")
            self.mapper = build_test_mapper(self.cfg)

    def as_bgr(self, image: Any) -> np.ndarray:
        """Takes what OpenCV reads unchanged too: grey, with alpha, 16-bit or float."""
        if not isinstance(image, np.ndarray):
            raise UserError(f"an image must be an [H, W, 3] BGR array, not {type(image).__name__}")
        if not image.size or image.ndim < 2 or image.shape[2:] not in [(), (1,), (3,), (4,)]:
            raise UserError(f"an image must be an [H, W, 3] BGR array, not {image.shape}")
        return to_bgr(image, self.white_levels, "the image")

    def prepare(self, image: np.ndarray, name: str = "the image") -> dict:
        """The model's input for an image. Safe to call from other threads."""
        image = self.as_bgr(image)
        if self.mapper is None:
            return {"image": as_planes(image, self.input_format)}
        if not overridden(type(self.mapper), ImageMapper, "__call__"):
            return self.mapper.prepare(image, name)[0]
        with tempfile.TemporaryDirectory() as folder:  # a user's mapper takes a record
            file = Path(folder, "image.bmp")
            file.write_bytes(encode_image(image, ".bmp"))
            size = {"height": image.shape[0], "width": image.shape[1]}
            return size | self.mapper({"file_name": str(file), "image_id": 0, **size})

    def refine(self, image: np.ndarray, boxes: Any, classes: Any, scores: Any = None) -> Instances:
        """Tightens boxes from anywhere, by the run's zoom or else by its IoU head.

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
            A zoom that has learnt masks adds `pred_masks`.
        """
        self._require_refining()
        boxes, labels, groups, scores = self._checked(boxes, classes, scores)
        result = self.trained.refine(self.prepare(image), boxes, labels)
        result.pred_classes = labels
        if scores is None:
            return self.trained.calibrated(result)
        zoom = getattr(self.model, "zoom", None)
        rows, scores = (zoom.rescoring if zoom else Rescoring())(result, scores, groups)
        result = result[rows]
        result.scores, result.given_rows = scores, rows
        return self.trained.calibrated(result)

    def _require_refining(self) -> None:
        has_head = any(isinstance(module, IoUBranch) for module in self.model.modules())
        if not (getattr(self.model, "zoom", None) or has_head):
            raise UserError("refining needs a run with zoom or an IoU head: train with zoom,freeze")

    def _checked(self, boxes: Any, classes: Any, scores: Any) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Boxes, the model's classes, groups that keep unknown classes apart, and any scores."""
        try:
            boxes = torch.as_tensor(getattr(boxes, "tensor", boxes), dtype=torch.float32).cpu()
            if len(classes) and isinstance(classes[0], str):
                wanted = [{"id": None, "name": name} for name in classes]
                positions = positions_among(self.categories, wanted)
                labels = torch.tensor([-1 if k is None else k for k in positions])
                groups = torch.from_numpy(np.unique(classes, return_inverse=True)[1])
            else:
                groups = labels = torch.as_tensor(classes, dtype=torch.int64).cpu()
            scores = None if scores is None else torch.as_tensor(scores, dtype=torch.float32).cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"boxes, classes and scores must be arrays or lists: {error}"
            ) from error
        if labels.dim() != 1 or boxes.numel() != 4 * len(labels) or not boxes.isfinite().all():
            raise UserError("boxes must be finite and [R, 4], and classes [R]")
        last = len(self.categories) - 1
        if not ((labels >= -1) & (labels <= last)).all():
            raise UserError(f"classes must be names, or numbers from 0 to {last}, or -1")
        if scores is not None and not (
            scores.shape == labels.shape and ((scores >= 0) & (scores <= 1)).all()
        ):
            raise UserError("scores must be [R], from 0 to 1")
        return boxes.reshape(-1, 4), labels, groups, scores


class Refiner(ArrayInterface):
    """Called like :meth:`refine`. It takes the arguments of :func:`open_run`.

    If the run has zoom, no detector is built.
    """

    def __init__(self, run_dir: str | Path, **options: Any) -> None:
        super().__init__(open_run(run_dir, zoom_only=True, **options))
        self._require_refining()

    __call__ = ArrayInterface.refine
