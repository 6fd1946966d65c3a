"""Turns an exported model's hidden convolutions and linear layers into int8.

All ranges are symmetric about zero, which is the only form that TensorRT takes.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from detectron2.layers import Conv2d
from detectron2.modeling import Backbone
from onnx_ir.passes import common as passes
from torch import nn

from ..modeling import BalancePyramid, IoUHead, TimmBackbone
from .checking import open_session

# Without VNNI, an x86 processor adds two products of a byte and a weight in 16 bits. With weights
# up to this, that sum cannot overflow, so every processor gives the same result.
_LARGEST_WEIGHT = 63
_LARGEST_ACTIVATION = 127
_LEAST_REACH = 1e-6  # for what is always zero, since a scale must be positive
# ONNX Runtime merges equal roundings of one tensor, and then finds no int8 kernel for the layers
# that share the result. So each further one has a step that is larger by this factor.
_NUDGE = 1 + 2**-20


def hidden_weights(model: nn.Module) -> set[str]:
    """The names of the weights to quantise. What gives coordinates or scores is not among them."""
    hidden = {id(layer.weight) for layer in _hidden_layers(model)}
    return {name for name, weight in model.named_parameters() if id(weight) in hidden}


def _hidden_layers(module: nn.Module, is_hidden: bool = False) -> Iterator[nn.Module]:
    """Those in a backbone, and those of a head that lead to an activation."""
    if isinstance(module, IoUHead | BalancePyramid):  # gradient ascent and attention are delicate
        return
    if isinstance(module, TimmBackbone) and _has(module.model, nn.LayerNorm):
        # A ConvNeXt or a transformer adds small changes to a stream that has a few huge channels.
        # Eight bits would lose them, so only the inputs of its matrix products are rounded.
        yield from (layer for layer in module.modules() if isinstance(layer, nn.Linear))
    elif isinstance(module, nn.Conv2d | nn.Linear):
        if is_hidden or (isinstance(module, Conv2d) and module.activation is not None):
            yield module
    else:
        children = list(module.children())
        for k, child in enumerate(children):
            is_activated = isinstance(module, nn.Sequential) and any(
                isinstance(later, nn.ReLU) for later in children[k + 1 :]
            )
            yield from _hidden_layers(
                child, is_hidden or is_activated or isinstance(module, Backbone)
            )


def _has(module: nn.Module, kind: type) -> bool:
    return any(isinstance(part, kind) for part in module.modules())


def to_int8(
    model: ir.Model, weights: Collection[str], feeds: Iterable[dict[str, np.ndarray]]
) -> None:
    """In place. Each activation's range is the widest that it has on `feeds`."""
    graph = model.graph
    layers = [node for node in graph if (weight := _weight_of(node)) and weight.name in weights]
    for layer in layers:
        _round_weights(layer)
    passes.RemoveUnusedNodesPass()(model)
    # ONNX Runtime's int8 kernels must give int8 too, except that of `MatMul`.
    results = [layer.outputs[0] for layer in layers if layer.op_type != "MatMul"]
    activations = dict.fromkeys([layer.inputs[0] for layer in layers] + results)
    steps = _steps(model, list(activations), feeds)
    for layer in layers:
        given = layer.inputs[0]
        layer.replace_input_with(0, _rounded(layer, given, steps[given]))
        steps[given] *= _NUDGE
    for result in results:
        _round_result(result, steps[result])
    passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    passes.DeduplicateHashedInitializersPass()(model)  # a head may serve several levels
    passes.NameFixPass()(model)


def _weight_of(node: Any) -> Any:
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return None
    weight = node.inputs[1]
    source = weight.producer()
    return source.inputs[0] if source and source.op_type == "Transpose" else weight


def _round_weights(layer: Any) -> None:
    """With a scale for each output channel."""
    weight = _weight_of(layer).const_value.numpy()
    if layer.op_type == "Conv":
        weight = _with_norm_folded(layer, weight)
    reach = np.abs(weight).reshape(len(weight), -1).max(1)
    scale = reach.clip(min=_LEAST_REACH) / _LARGEST_WEIGHT
    integers = (weight.T / scale).round().astype(np.int8).T
    axis = 0
    if layer.op_type == "MatMul":  # it has no setting that transposes the weights
        integers, axis = integers.T, 1
    operands = [integers, scale, np.zeros(len(scale), np.int8)]
    layer.replace_input_with(1, _before(layer, "DequantizeLinear", operands, axis=axis))


def _with_norm_folded(conv: Any, weight: np.ndarray) -> np.ndarray:
    """Removes a batch norm that follows, and returns the weights that do its work."""
    users = conv.outputs[0].consumers()
    if [node.op_type for node in users] != ["BatchNormalization"]:
        return weight
    (norm,) = users
    gain, shift, mean, variance = (value.const_value.numpy() for value in norm.inputs[1:])
    gain = gain / np.sqrt(variance + norm.attributes["epsilon"].as_float())
    conv.resize_inputs(3)
    bias = conv.inputs[2].const_value.numpy() if conv.inputs[2] else 0
    conv.replace_input_with(2, _constant(conv, shift + (bias - mean) * gain))
    norm.outputs[0].replace_all_uses_with(conv.outputs[0])
    return weight * gain[:, None, None, None]


def _steps(
    model: ir.Model, activations: list[Any], feeds: Iterable[dict[str, np.ndarray]]
) -> dict[Any, float]:
    """What one unit of int8 stands for in each. The graph itself finds their largest values."""
    graph, outputs = model.graph, list(model.graph.outputs)
    probes = []
    for value in activations:
        # What a ReLU will cut off needs no room.
        is_cut = all(user.op_type == "Relu" for user in value.consumers())
        magnitudes = ir.node("Relu" if is_cut else "Abs", [value])
        probes += [magnitudes, ir.node("ReduceMax", magnitudes.outputs, {"keepdims": 0})]
    graph.extend(probes)
    graph.outputs[:] = [probe.outputs[0] for probe in probes[1::2]]
    passes.NameFixPass()(model)
    session = open_session(ir.to_proto(model).SerializeToString())
    graph.outputs[:] = outputs
    graph.remove(probes, safe=True)
    reaches = np.max([session.run(None, feed) for feed in feeds], 0).clip(min=_LEAST_REACH)
    return dict(zip(activations, reaches / _LARGEST_ACTIVATION, strict=True))


def _round_result(result: Any, step: float) -> None:
    uses, users = list(result.uses()), set(result.consumers())
    first = next(node for node in result.producer().graph if node in users)
    rounded = _rounded(first, result, step)
    if len(uses) > 1:  # this changes no value, but gives the rounding a single user
        rounded = _before(first, "Max", [rounded, np.finfo(np.float32).min])
    for node, position in uses:
        node.replace_input_with(position, rounded)


def _rounded(user: ir.Node, value: Any, step: float) -> ir.Value:
    settings = [np.float32(step), np.int8(0)]
    integers = _before(user, "QuantizeLinear", [value, *settings])
    return _before(user, "DequantizeLinear", [integers, *settings])


def _before(node: ir.Node, operator: str, operands: list[Any], **attributes: Any) -> ir.Value:
    """Adds an operator in front of `node`. Its operands are values or arrays."""
    inputs = [each if isinstance(each, ir.Value) else _constant(node, each) for each in operands]
    added = ir.node(operator, inputs, attributes)
    node.prepend(added)
    return added.outputs[0]


def _constant(node: ir.Node, array: np.ndarray) -> ir.Value:
    return _before(node, "Constant", [], value=ir.tensor(np.array(array, order="C")))
