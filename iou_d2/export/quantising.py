"""Turns an exported model's large convolutions and linear layers into int8."""

import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

# What gives coordinates or scores stays in float32, and so does zoom, whose job is precision.
_EXACT = re.compile(
    r"zoom|iou_branch|predictor|cls_score|bbox_pred|objectness|anchor_deltas|balance"
)


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, np.ndarray]]) -> None:
        self.feeds: Iterator = iter(feeds)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def to_int8(model: onnx.ModelProto, feeds: Iterable[dict[str, np.ndarray]]) -> onnx.ModelProto:
    """Each activation's range is the widest that it has on `feeds`."""
    kinds = ["Conv", "Gemm", "Relu", "Add", "MaxPool", "Resize"]
    inside = re.compile(r"backbone|rpn_head|box_head|/head/|/fc\d")
    chosen = [
        x.name
        for x in model.graph.node
        if x.op_type in kinds and inside.search(x.name) and not _EXACT.search(x.name)
    ]
    quiet = logging.getLogger().manager.disable
    with tempfile.TemporaryDirectory() as folder:
        logging.disable(logging.WARNING)  # it advises the root logger on its own options
        try:
            quantization.quantize_static(
                model,
                output := Path(folder, "int8.onnx"),
                _Feeds(feeds),
                op_types_to_quantize=kinds,
                nodes_to_quantize=chosen,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
            )
        finally:
            logging.disable(quiet)
        return onnx.load(output)
