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
# Runtimes can do these on int8, which saves converting between two convolutions.
_BETWEEN_LAYERS = ("Add", "MaxPool", "Relu", "Resize")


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
    chosen = [node for node in graph if (weight := _weight_of(node)) and weight.name in weights]
    layers = [_with_int8_weights(node) for node in chosen]
    passes.RemoveUnusedNodesPass()(model)
    # A convolution must give int8 too. Then so may what follows it, up to the next layer.
    everywhere = {node.outputs[0] for node in layers if node.op_type == "Conv"}
    for node in graph:
        operands = node.inputs if node.op_type == "Add" else node.inputs[:1]
        if node.op_type in _BETWEEN_LAYERS and everywhere.issuperset(operands):
            everywhere.add(node.outputs[0])
    rounded = everywhere | {node.inputs[0] for node in layers}
    activations = [value for node in graph for value in node.outputs if value in rounded]
    reaches = _reaches(model, activations, feeds)
    for value in activations:
        uses = [use for use in value.uses() if value in everywhere or use.node in layers]
        # What a ReLU will cut off needs no room.
        cut = [use.node.outputs[0] for use in uses if use.node.op_type == "Relu"]
        reach = reaches[cut[0] if len(cut) == len(uses) else value]
        _round(value, uses, max(reach, _LEAST_REACH) / _LARGEST_ACTIVATION)
    for node in graph:
        if node.op_type == "Gelu":  # within 0.0005, and twice as fast in ONNX Runtime
            node.attributes["approximate"] = ir.AttrString("approximate", "tanh")
    passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    passes.DeduplicateHashedInitializersPass()(model)  # a head may serve several levels
    passes.NameFixPass()(model)


def _weight_of(node: Any) -> Any:
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return None
    weight = node.inputs[1]
    source = weight.producer()
    return source.inputs[0] if source and source.op_type == "Transpose" else weight


def _with_int8_weights(layer: Any) -> Any:
    """The convolution or `MatMul` that takes its place, with a scale for each output channel."""
    weight = _weight_of(layer).const_value.numpy()
    if layer.op_type == "Conv":
        weight = _with_norm_folded(layer, weight)
    reach = np.abs(weight).reshape(len(weight), -1).max(1)
    scale = reach.clip(min=_LEAST_REACH) / _LARGEST_WEIGHT
    integers = (weight.T / scale).round().astype(np.int8)  # the output channels are now last
    axis = 0 if layer.op_type == "Conv" else 1
    operands = [integers.T if axis == 0 else integers, scale, np.zeros(len(scale), np.int8)]
    restored = _before(layer, "DequantizeLinear", operands, axis=axis)
    if layer.op_type != "Gemm":
        layer.replace_input_with(1, restored)
        return layer
    result = product = _before(layer, "MatMul", [layer.inputs[0], restored])
    if bias := layer.inputs[2:]:
        result = _before(layer, "Add", [product, *bias])
    layer.outputs[0].replace_all_uses_with(result)
    return product.producer()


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


def _reaches(
    model: ir.Model, activations: list[Any], feeds: Iterable[dict[str, np.ndarray]]
) -> dict[ir.Value, float]:
    """The largest magnitude of each, which the graph itself works out, to bound the memory."""
    graph, outputs = model.graph, list(model.graph.outputs)
    probes = []
    for value in activations:
        magnitudes = ir.node("Abs", [value])
        probes += [magnitudes, ir.node("ReduceMax", magnitudes.outputs, {"keepdims": 0})]
        value.producer().append(probes[-2:])
    graph.outputs[:] = [probe.outputs[0] for probe in probes[1::2]]
    passes.NameFixPass()(model)
    session = open_session(ir.to_proto(model).SerializeToString())
    graph.outputs[:] = outputs
    graph.remove(probes, safe=True)
    largest = np.max([session.run(None, feed) for feed in feeds], 0)
    return dict(zip(activations, largest, strict=True))


def _round(value: Any, uses: list[Any], step: float) -> None:
    settings = [np.float32(step), np.int8(0)]
    users = {use.node for use in uses}
    following = next(node for node in value.producer().graph if node in users)
    integers = _before(following, "QuantizeLinear", [value, *settings])
    restored = _before(following, "DequantizeLinear", [integers, *settings])
    for node, position in uses:
        node.replace_input_with(position, restored)


def _before(node: ir.Node, operator: str, operands: list[Any], **attributes: Any) -> ir.Value:
    """Adds an operator in front of `node`. Its operands are values or arrays."""
    inputs = [each if isinstance(each, ir.Value) else _constant(node, each) for each in operands]
    added = ir.node(operator, inputs, attributes)
    node.prepend(added)
    return added.outputs[0]


def _constant(node: ir.Node, array: np.ndarray) -> ir.Value:
    return _before(node, "Constant", [], value=ir.tensor(np.array(array, order="C")))
