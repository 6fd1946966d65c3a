"""Exports a run, and checks the file against PyTorch before it is written."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from detectron2.structures import Instances

from ..acceleration import use_our_convnext, use_our_poolers
from ..data.images import read_image
from ..data.shapes import draw
from ..engine.builders import read_data
from ..errors import UserError
from ..inference.predictor import Predictor
from ..inference.refiner import Refiner
from ..modeling.boxes import class_iou
from .graphs import DetectorGraph, RefinerGraph
from .quantising import to_int8
from .tracing import trace

logger = logging.getLogger(__name__)

_CHECKED, _CALIBRATED = 4, 64  # images
# A detection is the same at this IoU and this difference in score. NMS can turn a rounding error
# into another pick, so only this share must be.
_SAME = {False: (0.95, 0.02, 0.9), True: (0.7, 0.2, 0.7)}


def export(run: Predictor | Refiner, files: Sequence[Path], int8: bool) -> bytes:
    """`run` must be on the CPU, in float32 and not accelerated. `files` replace its own images."""
    files = list(files) or _own_images(run)
    if int8 and (not files or isinstance(run, Refiner)):
        raise UserError("--int8 is for detectors, and needs the run's training images or --images")
    images = [read_image(x, run.white_levels) for x in files[:_CHECKED]]
    images = images or [draw(np.random.default_rng(k), 256)[0] for k in range(_CHECKED)]
    # The checks must not all have the traced size.
    images += [images[0][: len(images[0]) * 3 // 4 + 1], np.zeros((67, 131, 3), np.uint8)]
    graph: DetectorGraph | RefinerGraph
    use_our_convnext(run.model)
    if isinstance(run, Refiner):
        graph = RefinerGraph(run.model.zoom, run.input_format)
    else:
        use_our_poolers(run.model)
        graph = DetectorGraph(run.model, run.mapper, run.score_thresh)
    model = trace(graph, tuple(map(torch.from_numpy, _feed(run, images[0]).values())), int8)
    if int8:
        model = to_int8(
            model, (_feed(run, read_image(x, run.white_levels)) for x in files[:_CALIBRATED])
        )
    names = {"class_names": run.class_names, "category_ids": run.category_ids}
    onnx.helper.set_model_props(model, {key: json.dumps(x) for key, x in names.items()})
    content = model.SerializeToString()
    _check(run, content, images, int8)
    return content


def _own_images(run: Predictor | Refiner) -> list[Path]:
    with suppress(UserError):
        if train := read_data(run.cfg, "train").train:
            order = np.random.default_rng(0).permutation(len(train))[:_CALIBRATED]
            return [Path(train[k]["file_name"]) for k in order]
    return []


def _feed(run: Predictor | Refiner, bgr: np.ndarray) -> dict[str, np.ndarray]:
    feed = {"image": cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)}
    if isinstance(run, Predictor):
        return feed
    rng, count = np.random.default_rng(len(bgr)), 3 + len(bgr) % 7
    corners = np.sort(rng.random((count, 2, 2)), 1) * bgr.shape[1::-1]
    classes = rng.integers(len(run.categories), size=count)
    return feed | {"given_boxes": corners.reshape(-1, 4).astype(np.float32), "classes": classes}


def _check(run: Predictor | Refiner, content: bytes, images: list[np.ndarray], int8: bool) -> None:
    onnxruntime.set_default_logger_severity(4)
    least_iou, most_change, least_share = _SAME[int8]
    agreements = []
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        names = [x.name for x in session.get_outputs()]
        feeds = [_feed(run, image) for image in images]
        outputs = [
            dict(zip(names, map(torch.from_numpy, session.run(None, x)), strict=True))
            for x in feeds
        ]
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise UserError(f"ONNX Runtime cannot run the export: {error}") from error
    for image, feed, got in zip(images, feeds, outputs, strict=True):
        if isinstance(run, Refiner):
            wanted = run(image, feed["given_boxes"], feed["classes"])
            agreements.append((got["boxes"] - wanted.pred_boxes.tensor).abs().amax(1) < 0.1)
        else:
            agreements += _matched(got, run(image)["instances"], least_iou, most_change, 0.3 * int8)
    agreed = torch.cat(agreements)
    if not len(agreed):
        logger.warning(
            "Neither side detects anything in the checked images. --images gives others."
        )
    elif (share := agreed.float().mean().item()) < least_share:
        raise UserError(
            f"the export gives only {share:.0%} of PyTorch's boxes, so it was not written"
        )
    else:
        logger.info(f"On {len(images)} images, {share:.0%} of the boxes are the same as in PyTorch")


def _matched(
    got: dict[str, torch.Tensor],
    wanted: Instances,
    least_iou: float,
    most_change: float,
    least_score: float,
) -> list[torch.Tensor]:
    """For the detections of each side from `least_score` on, whether the other has them too."""
    same = (
        class_iou(got["boxes"], got["classes"], wanted.pred_boxes.tensor, wanted.pred_classes)
        > least_iou
    )
    same &= (got["scores"][:, None] - wanted.scores).abs() < most_change
    if "ious" in got:
        same &= (got["ious"][:, None] - wanted.pred_ious).abs() < 2 * most_change
    for ours, theirs in same.nonzero().tolist() if "masks" in got else ():
        mask = wanted.pred_masks[theirs]
        same[ours, theirs] = (got["masks"][ours] ^ mask).sum() <= 2 * (
            1 - least_iou
        ) * mask.sum() + 2
    return [same.any(1)[got["scores"] >= least_score], same.any(0)[wanted.scores >= least_score]]
