"""ONNX forms for our own operator, and for those whose usual form some runtime handles badly."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20
from onnxscript.function_libs.torch_lib.ops.core import aten_index

from ..ops import exported  # noqa: F401 (it defines the operator)

op: Any = opset20  # it also takes plain numbers, which its annotations do not say
OPSET = op.version

# TensorRT lacks these operators for these types. The integers are counts and positions below 2^24,
# which float32 holds exactly.
_LACKING = {
    "Clip": ir.DataType.INT64,
    "CumSum": ir.DataType.INT64,
    "Equal": ir.DataType.BOOL,
    "NonZero": ir.DataType.BOOL,
    "Shape": ir.DataType.UINT8,
}


def _greedy_nms(boxes: Any, scores: Any, threshold: float, limit: int) -> Any:
    """ONNX Runtime and OpenVINO both let the earlier box win a tie."""
    batch = op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1])
    return op.Gather(op.NonMaxSuppression(*batch, [limit], [threshold]), 2, axis=1)


def _index(values: Any, indices: Sequence[Any]) -> Any:
    """One tensor of positions needs only `Gather`, which is faster than `GatherND`."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, index = given[0]
    if len(given) == 1 and index.dtype != ir.DataType.BOOL:
        return op.Gather(values, index, axis=axis)
    return aten_index(values, indices)


def _at_most(size: Any, bound: Any) -> Any:
    """PyTorch asserts bounds on sums of counts, and those bounds can pass 64 bits."""
    if isinstance(bound, int):
        bound = min(bound, torch.iinfo(torch.int64).max)
    return op.LessOrEqual(size, bound)


TRANSLATIONS: dict[Any, Callable] = {
    operator.le: _at_most,
    torch.ops.iou_d2.greedy_nms.default: _greedy_nms,
    torch.ops.aten.index.Tensor: _index,
}


def use_floats_where_needed(graph: ir.Graph) -> None:
    nodes: list[Any] = list(graph.all_nodes())
    for node in nodes:
        if node.op_type not in _LACKING or node.inputs[0].dtype != _LACKING[node.op_type]:
            continue
        operands = node.inputs[:1] if node.op_type == "CumSum" else node.inputs
        for position, operand in enumerate(operands):
            if operand is not None:
                cast = ir.node("Cast", [operand], {"to": ir.DataType.FLOAT})
                node.prepend(cast)
                node.replace_input_with(position, cast.outputs[0])
        if node.op_type in ("Clip", "CumSum"):
            (result,) = node.outputs
            cast = ir.node("Cast", [None], {"to": result.dtype})
            node.append(cast)
            result.replace_all_uses_with(cast.outputs[0])
            cast.replace_input_with(0, result)
            result.dtype = ir.DataType.FLOAT
