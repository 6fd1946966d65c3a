"""Turns an exported model's large convolutions and linear layers into int8."""

import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

_KINDS = ["Conv", "Gemm", "MatMul", "Relu", "Add", "MaxPool", "Resize"]
_LARGE = re.compile(r"backbone|rpn_head|box_head|/head/|/fc\d")
# What gives coordinates or scores stays in float32, and so do zoom's convolutions.
_EXACT = re.compile(
    r"zoom|iou_branch|predictor|cls_score|bbox_pred|objectness|anchor_deltas|balance"
)
# A ConvNeXt or a transformer adds small changes to a stream that has a few huge channels. Eight
# bits would lose them, so only the inputs of its matrix products are rounded.
_TIMM = re.compile(r"/model/")


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, np.ndarray]]) -> None:
        self.feeds: Iterator = iter(feeds)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def _chosen(model: onnx.ModelProto) -> list[str]:
    weights = {x.name for x in model.graph.initializer}
    nodes = [x for x in model.graph.node if x.op_type in _KINDS and _LARGE.search(x.name)]
    products = [x for x in nodes if x.op_type == "MatMul" and x.input[1] in weights]
    products = [x.name for x in products if _TIMM.search(x.name)]
    others = [x.name for x in nodes if x.op_type != "MatMul" and not _EXACT.search(x.name)]
    has_stream = any("zoom" not in x for x in products)
    return products + [x for x in others if not (has_stream and _TIMM.search(x))]


def to_int8(model: onnx.ModelProto, feeds: Iterable[dict[str, np.ndarray]]) -> onnx.ModelProto:
    """Each activation's range is the widest that it has on `feeds`."""
    quiet = logging.getLogger().manager.disable
    with tempfile.TemporaryDirectory() as folder:
        folded, output = Path(folder, "folded.onnx"), Path(folder, "int8.onnx")
        # Weights that the graph works out from others become constants. At this level, ONNX
        # Runtime keeps to standard operators.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(folded), 3
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        logging.disable(logging.WARNING)  # it advises the root logger on its own options
        try:
            quantization.quantize_static(
                folded,
                output,
                _Feeds(feeds),
                op_types_to_quantize=_KINDS,
                nodes_to_quantize=_chosen(onnx.load(folded)),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
            )
        finally:
            logging.disable(quiet)
        return onnx.load(output)
