"""From a graph module to an ONNX model, by `torch.export` and PyTorch's ONNX exporter."""

from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor

from ..errors import UserError
from .substitutes import capturable_detectron2
from .translations import OPSET, TRANSLATIONS, use_floats_where_needed

# A graph returns each resized image under a name that begins so, and also takes it as an input.
# Joining the two only afterwards spares PyTorch from reasoning about its sides at every layer.
RESIZED = "resized"


class _Capturable(torch.nn.Module):
    def __init__(self, graph: torch.nn.Module) -> None:
        super().__init__()
        self.inner = graph

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        with capturable_detectron2():
            return self.inner(**inputs)


def capture(
    graph: torch.nn.Module, example: dict[str, Tensor], axes: dict[str, dict[int, str]]
) -> ir.Model:
    """`graph` takes and returns tensors by name. `axes` names those of their axes that vary."""
    free = {name: dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in example}
    # Stack traces take time to collect, and the file keeps none.
    with torch.no_grad(), patch.object(torch.fx.config, "do_not_emit_stack_traces", True):
        try:
            program = torch.export.export(
                _Capturable(graph).eval(), (example,), dynamic_shapes=(free,), strict=False
            )
            exported: Any = torch.onnx.export(
                program,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
        except RuntimeError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(f"the model cannot be exported: {cause}") from error
    model = exported.model
    inputs = dict(zip(example, model.graph.inputs, strict=True))
    outputs = dict(zip(program.call_spec.out_spec.context, model.graph.outputs, strict=True))
    for name in example:
        if name.startswith(RESIZED):
            _join(model.graph, outputs.pop(name), inputs.pop(name))
    for weight in list(model.graph.initializers.values()):
        weight.name = weight.name.removeprefix("inner.")
    _simplify(model)
    _name_ends(model.graph, [*inputs, *outputs], axes)
    passes.NameFixPass()(model)
    return model


def _join(graph: ir.Graph, made: ir.Value, taken: ir.Value) -> None:
    taken.replace_all_uses_with(made)
    graph.inputs.remove(taken)
    graph.outputs.remove(made)
    graph.sort()


def _simplify(model: ir.Model) -> None:
    """The exporter's own optimiser takes several times as long, for what runtimes do anyway."""
    passes.InlinePass()(model)
    passes.RemoveUnusedNodesPass()(model)
    # Linear layers' weights stay as they are, so that they can be found by name.
    optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        should_fold=lambda node: False if node.op_type == "Transpose" else None,
    )
    use_floats_where_needed(model.graph)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(size_limit=8),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.OutputFixPass(),
        passes.ClearMetadataAndDocStringPass(),
    )(model)


def _name_ends(graph: ir.Graph, names: list[str], axes: dict[str, dict[int, str]]) -> None:
    # Inner shapes were worked out for counts above zero, and runtimes would rely on them.
    for node in graph.all_nodes():
        for value in node.outputs:
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.shape = None
    for name, value in zip(names, [*graph.inputs, *graph.outputs], strict=True):
        value.name = name
        value.shape = ir.Shape(
            [axes.get(name, {}).get(k, size) for k, size in enumerate(value.shape or ())]
        )
