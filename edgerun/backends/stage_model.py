"""Reads a stage's ONNX file for the engines that need to see inside it."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass


def load_stage(path: Path) -> ir.Model:
    """The stage with its FP16 weights made real. A bundle stores each weight once, in FP32, behind a Cast."""
    model = ir.load(path)
    LiftConstantsToInitializersPass(size_limit=0)(model)
    graph = model.graph
    for node in graph:
        source, result = node.inputs[0], node.outputs[0]
        if (
            node.op_type == "Cast"
            and source is not None
            and source.const_value is not None
            and not result.is_graph_output()
        ):
            assert result.dtype is not None
            converted = ir.tensor(source.const_value.numpy().astype(result.dtype.numpy()), name=result.name)
            weight = ir.Value(name=result.name, shape=result.shape, type=result.type, const_value=converted)
            result.replace_all_uses_with(weight)
            graph.remove(node, safe=True)
            graph.register_initializer(weight)
            if not source.uses():
                del graph.initializers[str(source.name)]
    return model
