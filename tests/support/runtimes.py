"""Runs ONNX models in both runtimes, and holds them against what TensorRT allows."""

import os
import sys

import onnx
from onnx import TensorProto

# Both would otherwise report their use to their makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import onnxruntime  # noqa: E402
import openvino  # noqa: E402

RUNTIMES = ("onnxruntime", "openvino")


def open_model(content, runtime):
    """A function from inputs by name to outputs by name."""
    if runtime == "onnxruntime":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(content, options)
        names = [output.name for output in session.get_outputs()]
        return lambda **feed: dict(zip(names, session.run(None, feed), strict=True))
    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = core.compile_model(core.read_model(content), "CPU", settings)
    names = [output.name for output in onnx.load_from_string(content).graph.output]

    def run(**feed):
        results = model(feed)
        return {name: results[name] for name in names}

    return run


FLOATS = {TensorProto.FLOAT}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
ANY = NUMBERS | {TensorProto.BOOL}
# The operators that our graphs use, by the types that TensorRT 10.15 takes as their first input.
TENSORRT = [
    (FLOATS, "BatchNormalization Conv ConvTranspose Gemm InstanceNormalization LayerNormalization"),
    (FLOATS, "MatMul MaxPool NonMaxSuppression QuantizeLinear Resize RoiAlign Softmax Gelu"),
    (FLOATS, "AveragePool DepthToSpace"),
    (FLOATS, "Ceil Clip CumSum Exp Floor Log NonZero Reciprocal Sigmoid Sqrt LeakyRelu"),
    (NUMBERS, "Abs Add Div Max Min Mod Mul Neg Pow Relu Sign Sub IsNaN Range ConstantOfShape"),
    (NUMBERS, "ArgMax ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum TopK"),
    (NUMBERS, "Equal Greater GreaterOrEqual Less LessOrEqual Pad ScatterElements ScatterND"),
    (ANY, "Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Shape Slice"),
    (ANY, "Split Squeeze Tile Transpose Unsqueeze Where"),
    (ANY | {TensorProto.UINT8}, "Cast CastLike"),
    ({TensorProto.BOOL}, "And Not Or Xor"),
    ({TensorProto.INT8}, "DequantizeLinear"),
]
ALLOWED = {operator: types for types, operators in TENSORRT for operator in operators.split()}
# These inputs must be constants.
CONSTANT_INPUTS = {"CumSum": 1, "Squeeze": 1, "Unsqueeze": 1} | {
    operator: 1 for operator in ALLOWED if operator.startswith("Reduce")
}


def objections(content):
    """What the model has beyond that list. Loops, sequences and float64 are not on it."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(content))
    graph, found = model.graph, set()
    constants = {tensor.name: tensor for tensor in graph.initializer}
    values = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {name: tensor.data_type for name, tensor in constants.items()}
    found |= {f"the domain {opset.domain}" for opset in model.opset_import if opset.domain}
    for node in graph.node:
        operator = node.op_type
        settings = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        if operator not in ALLOWED:
            found.add(operator)
        elif types[node.input[0]] not in ALLOWED[operator]:
            found.add(f"{operator} of {TensorProto.DataType.Name(types[node.input[0]])}")
        if any(types.get(name) in (TensorProto.DOUBLE, TensorProto.UINT8) for name in node.output):
            found.add(f"{operator} gives float64 or bytes")
        position = CONSTANT_INPUTS.get(operator, len(node.input))
        if position < len(node.input) and node.input[position] not in constants:
            found.add(f"{operator} over varying axes")
        if settings.get("antialias") or (operator == "TopK" and not settings.get("sorted", 1)):
            found.add(f"{operator} with {settings}")
        if operator == "ScatterND" and settings.get("reduction", b"none") != b"none":
            found.add("ScatterND with a reduction")
        if operator.endswith("uantizeLinear"):
            zero_point = onnx.numpy_helper.to_array(constants[node.input[2]])
            if zero_point.any():
                found.add(f"{operator} with a zero point")
    return found
