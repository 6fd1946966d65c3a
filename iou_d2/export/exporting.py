"""Exports a run, and checks the file against PyTorch before it is written."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx_ir as ir

from ..acceleration import use_our_poolers
from ..data.images import read_image
from ..data.shapes import draw
from ..engine.builders import read_data
from ..errors import UserError
from ..inference import TrainedModel, tiling
from ..inference.refiner import ArrayInterface
from ..modeling import BoxRefiner
from . import checking
from .capturing import capture
from .graphs import DetectorGraph, Graph, RefinerGraph
from .layers import use_matrix_products
from .quantising import hidden_weights, to_int8

_CHECKED_IMAGES = 4
_CALIBRATION_IMAGES = 64
_DRAWN_SIDE = 256  # of the images that are checked if the run's own have gone
_BLANK_SHAPE = (67, 131, 3)


def export(run: ArrayInterface, files: Sequence[Path] = (), int8: bool = False) -> bytes:
    """`run` must be on the CPU, in float32 and not accelerated. `files` replace its own images."""
    files = list(files) or _own_images(run)
    if int8 and (not files or isinstance(run.model, BoxRefiner)):
        raise UserError("--int8 is for detectors, and needs the run's training images or --images")
    graph = graph_of(run)
    images = [read_image(file, run.white_levels) for file in files[:_CHECKED_IMAGES]]
    if not images:
        images = [draw(np.random.default_rng(k), _DRAWN_SIDE)[0] for k in range(_CHECKED_IMAGES)]
    # Also another size than the data's, and an image in which there is nothing to find.
    images += [images[0][: len(images[0]) * 3 // 4 + 1], np.zeros(_BLANK_SHAPE, np.uint8)]

    model = capture(graph, graph.example, graph.axes)
    if int8:
        calibration = (read_image(file, run.white_levels) for file in files[:_CALIBRATION_IMAGES])
        feeds = ({"image": as_input(bgr, graph.white_level)} for bgr in calibration)
        to_int8(model, hidden_weights(graph), feeds)
    model.metadata_props.update(
        {key: json.dumps(value) for key, value in _metadata(run, graph).items()}
    )
    content = ir.to_proto(model).SerializeToString()
    pairs = [(as_input(bgr, graph.white_level), bgr) for bgr in images]
    checking.check(run, content, pairs, checking.INT8 if int8 else checking.FLOAT32)
    return content


def graph_of(run: ArrayInterface) -> Graph:
    """With a copy of the model, so that the check also covers the change of layers."""
    model = deepcopy(run.model)
    use_matrix_products(model)
    use_our_poolers(model)
    copied = ArrayInterface(TrainedModel(model, run.trained.settings, run.trained.run))
    return RefinerGraph(copied) if isinstance(model, BoxRefiner) else DetectorGraph(copied)


def as_input(bgr: np.ndarray, white: float | None) -> np.ndarray:
    """An 8-bit image as the export takes it."""
    rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    if white is None:
        return rgb
    return rgb * np.float32(1 / 255 if white == 1 else white / 256)


def _own_images(run: ArrayInterface) -> list[Path]:
    with suppress(UserError):
        if train := read_data(run.cfg, "train").train:
            order = np.random.default_rng(0).permutation(len(train))[:_CALIBRATION_IMAGES]
            return [Path(train[k]["file_name"]) for k in order.tolist()]
    return []


def _metadata(run: ArrayInterface, graph: Graph) -> dict[str, Any]:
    metadata: dict[str, Any] = {"class_names": run.class_names, "category_ids": run.category_ids}
    if graph.white_level:
        metadata["white_level"] = graph.white_level
    if scales := run.trained.settings.scales:
        metadata["scales"] = asdict(scales) | {"levels": list(scales.levels)}
        if scales.same_pixel_size:  # a part of an image is then seen at the scale of the whole
            side = scales.typical_side
            margins = [
                tiling.tile_margin(scales, factor, side) for factor in scales.factors(side, side)
            ]
            metadata["tile_margin"] = math.ceil(max(margins))
    return metadata
