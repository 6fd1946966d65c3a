"""Compares an exported model's results with PyTorch's."""

import logging
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
from detectron2.structures import Instances
from torch import Tensor

from ..errors import UserError
from ..inference import TrainedModel
from ..inference.refiner import ArrayInterface
from ..masks import Patch, patches_of
from ..modeling import BoxRefiner
from ..modeling.boxes import class_iou

logger = logging.getLogger(__name__)


class Tolerance(NamedTuple):
    """When two detections are the same, and how many must be."""

    least_iou: float
    most_score_change: float
    least_share: float  # NMS can turn a rounding error into another pick
    least_score: float  # detections below this need no counterpart


FLOAT32 = Tolerance(least_iou=0.95, most_score_change=0.02, least_share=0.9, least_score=0.0)
INT8 = Tolerance(least_iou=0.7, most_score_change=0.2, least_share=0.7, least_score=0.3)
_MOST_REFINER_ERROR = 0.1  # in pixels
_SPARE_MASK_PIXELS = 2  # a tiny mask would otherwise have to be exact


def feed_for(run: ArrayInterface, image: np.ndarray) -> dict[str, np.ndarray]:
    """The inputs for an RGB image. A refiner gets random boxes, in varying numbers."""
    if not isinstance(run.model, BoxRefiner):
        return {"image": image}
    rng = np.random.default_rng(len(image))
    count = rng.integers(3, 10)
    corners = np.sort(rng.random((count, 2, 2)), 1) * image.shape[1::-1]
    boxes = corners.reshape(-1, 4).astype(np.float32)
    classes = rng.integers(len(run.categories), size=count)
    return {"image": image, "given_boxes": boxes, "classes": classes}


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def check(
    run: ArrayInterface,
    content: bytes,
    images: list[tuple[np.ndarray, np.ndarray]],
    tolerance: Tolerance,
) -> None:
    """Raises if they differ. Each image is given as the export takes it, and as 8-bit BGR."""
    feeds = [feed_for(run, image) for image, _ in images]
    try:
        session = open_session(content)
        results = [session.run(None, feed) for feed in feeds]
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise UserError(f"ONNX Runtime cannot run the export: {error}") from error
    names, agreements = [output.name for output in session.get_outputs()], []
    for (_, bgr), feed, result in zip(images, feeds, results, strict=True):
        got = dict(zip(names, map(torch.from_numpy, result), strict=True))
        if isinstance(run.model, BoxRefiner):
            wanted = run.refine(bgr, feed["given_boxes"], feed["classes"])
            agreements.append(_same_moves(got, wanted, tolerance))
        else:
            (output,) = _without_tiles(run.trained)([run.prepare(bgr)])
            agreements += _matched(got, output["instances"], tolerance)
    agreed = torch.cat(agreements)
    if not len(agreed):
        logger.warning(
            "Neither side detects anything in the checked images. --images gives others."
        )
        return
    share = agreed.float().mean().item()
    if share < tolerance.least_share:
        raise UserError(
            f"the export gives only {share:.0%} of PyTorch's boxes, so it was not written. "
            "If the images are very dense, raise train.max_detections with --set."
        )
    logger.info(f"On {len(images)} images, {share:.0%} of the boxes are the same as in PyTorch")


def _without_tiles(trained: TrainedModel) -> TrainedModel:
    """As the graph looks at an image. Each tile would have proposals of its own."""
    settings = trained.settings
    if settings.scales is None:
        return trained
    whole = replace(settings.scales, tile=sys.maxsize)
    return TrainedModel(trained.model, replace(settings, scales=whole))


def _patches(got: dict[str, Tensor]) -> list[Patch]:
    if "masks" in got:
        return patches_of(got["masks"])
    windows = got["mask_windows"]
    sizes = (windows[:, 2:] - windows[:, :2]).clamp(min=0)
    parts = got["mask_pixels"].split(sizes.prod(1).tolist())
    return [
        Patch(x, y, part.view(height, width).numpy())
        for (x, y), (width, height), part in zip(
            windows[:, :2].tolist(), sizes.tolist(), parts, strict=True
        )
    ]


def _same_mask(ours: Patch, theirs: Patch, tolerance: Tolerance) -> bool:
    differing = ours.area + theirs.area - 2 * ours.overlap(theirs)
    return differing <= 2 * (1 - tolerance.least_iou) * theirs.area + _SPARE_MASK_PIXELS


def _same_moves(got: dict[str, Tensor], wanted: Instances, tolerance: Tolerance) -> Tensor:
    same = (got["boxes"] - wanted.pred_boxes.tensor).abs().amax(1) < _MOST_REFINER_ERROR
    if wanted.has("pred_masks"):
        pairs = zip(_patches(got), patches_of(wanted.pred_masks), strict=True)
        same &= torch.tensor([_same_mask(*pair, tolerance) for pair in pairs])
    return same


def _matched(got: dict[str, Tensor], wanted: Instances, tolerance: Tolerance) -> list[Tensor]:
    """For each side's detections, whether the other has them too."""
    overlaps = class_iou(
        got["boxes"], got["classes"], wanted.pred_boxes.tensor, wanted.pred_classes
    )
    same = overlaps > tolerance.least_iou
    same &= (got["scores"][:, None] - wanted.scores).abs() < tolerance.most_score_change
    if "ious" in got:
        same &= (got["ious"][:, None] - wanted.pred_ious).abs() < 2 * tolerance.most_score_change
    if wanted.has("pred_masks"):
        ours, theirs = _patches(got), patches_of(wanted.pred_masks)
        for row, column in same.nonzero().tolist():
            same[row, column] = _same_mask(ours[row], theirs[column], tolerance)
    return [
        same.any(1)[got["scores"] >= tolerance.least_score],
        same.any(0)[wanted.scores >= tolerance.least_score],
    ]
