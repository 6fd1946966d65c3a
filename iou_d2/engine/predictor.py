"""A trained run, applied to images in memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, overload

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from ..config import build, load_config
from ..data.dataset import class_names
from ..errors import UserError
from ..modeling.boxes import is_valid
from .evaluation import inferring
from .run_folder import RunFolder
from .weight_files import read_weights
from .weights import build_model, load_weights

_MAX_BATCH = 8


class Predictor:
    """Called like Detectron2's `DefaultPredictor`, with the run's own resizing and colour order.

    Args:
        run_dir: a folder that training wrote. It may have moved, and needs no data.
        checkpoint: a file in it. The default is model_final.pth.
        methods, overrides: as for train_net.py, such as "soft_nms" and ["train.device=cpu"].

    Attributes:
        class_names, category_ids: what each value of `pred_classes` was in the training data.
    """

    def __init__(
        self,
        run_dir: str | Path,
        *,
        checkpoint: str | None = None,
        methods: str = "",
        overrides: Iterable[str] = (),
    ) -> None:
        folder = RunFolder(run_dir)
        if not folder.config.is_file():
            raise UserError(f"{run_dir} is not a run folder: it has no {folder.config.name}")
        self.cfg = load_config(folder.config, methods, ["train.device=auto", *overrides])
        weights = read_weights(str(folder.path / checkpoint if checkpoint else folder.final))
        if not weights.classes:
            raise UserError(
                f"{weights.source} does not name its classes. Attach an IoU head to it with "
                "train_net.py --methods iou_net_plus,freeze, and use that run."
            )
        self.categories = weights.classes
        self.class_names = class_names(self.categories)
        self.category_ids = [category["id"] for category in self.categories]
        with torch.inference_mode(False):  # refinement needs weights that autograd can use
            self.model = build_model(self.cfg, self.categories).eval()
            load_weights(self.model, self.cfg, weights, self.categories, "all")
        self._mapper = build(self.cfg, "dataloader.test.mapper")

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

    def prepare(self, image: np.ndarray) -> dict:
        """The model's input for an image. Safe to call from other threads."""
        return self._mapper.prepare(_as_bgr(image))[0]

    def run(self, inputs: list[dict]) -> list[dict]:
        """The model's outputs for what :meth:`prepare` gave."""
        with inferring(self.model, self.cfg):
            return self.model(inputs)

    def refine(self, image: np.ndarray, boxes: Any, classes: Any) -> Instances:
        """Tightens boxes that came from elsewhere.

        Args:
            image: [H, W, 3] BGR.
            boxes: [R, 4] as (x1, y1, x2, y2) in the image's pixels.
            classes: [R] positions in :attr:`class_names`.

        Returns:
            On the CPU and in the same order: `pred_boxes`, their `pred_ious`, and `given_ious`,
            the prediction for the boxes as given. A box with no area inside the image comes back
            as it was, with both IoUs 0.
        """
        selection = self.model.selection
        if selection.iou_branch is None:
            raise UserError("refining needs a run with an IoU head: train with iou_net_plus")
        given = torch.as_tensor(getattr(boxes, "tensor", boxes), dtype=torch.float32).cpu()
        labels = torch.as_tensor(classes, dtype=torch.int64).cpu()
        if labels.dim() != 1 or given.numel() != 4 * len(labels) or not given.isfinite().all():
            raise UserError("boxes must be finite and [R, 4], and classes [R]")
        if not ((labels >= 0) & (labels < len(self.categories))).all():
            raise UserError(f"classes must be from 0 to {len(self.categories) - 1}")

        inputs, given = self.prepare(image), given.reshape(-1, 4)
        size, resized = (inputs["height"], inputs["width"]), inputs["image"].shape[1:]
        scale = torch.tensor([resized[1] / size[1], resized[0] / size[0]] * 2)
        scaled = Instances(tuple(resized), pred_boxes=Boxes(given * scale), pred_classes=labels)
        scaled.pred_boxes.clip(scaled.image_size)
        usable = is_valid(scaled.pred_boxes.tensor)
        result = Instances(size, pred_boxes=Boxes(given.clone()), pred_classes=labels)
        result.pred_ious, result.given_ious = torch.zeros(2, len(labels))
        if usable.any():
            with inferring(self.model, self.cfg):
                _, features = self.model.features([inputs])
                before = [scaled[usable].to(self.model.device)]
                after = selection.tighten(features, before)[0].to("cpu")
                result.given_ious[usable] = selection.assess(features, before)[0].pred_ious.cpu()
            result.pred_boxes.tensor[usable] = after.pred_boxes.tensor / scale
            result.pred_ious[usable] = after.pred_ious
        return result


def _as_bgr(image: np.ndarray) -> np.ndarray:
    """Takes what OpenCV reads unchanged too: grey, with alpha, or 16-bit."""
    if (
        not isinstance(image, np.ndarray)
        or not image.size
        or image.shape[2:] not in [(), (1,), (3,), (4,)]
        or image.ndim < 2
    ):
        found = image.shape if isinstance(image, np.ndarray) else type(image).__name__
        raise UserError(f"an image must be an [H, W, 3] BGR array, not {found}")
    if image.dtype == np.uint16:
        image = (image >> 8).astype(np.uint8)
    elif image.dtype != np.uint8:
        if not 1 < image.max() <= 255 or image.min() < 0:
            raise UserError(f"an image of {image.dtype} must use the range from 0 to 255")
        image = image.astype(np.float32)
    if image.shape[2:] in [(), (1,)]:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    return np.ascontiguousarray(image[:, :, :3])
