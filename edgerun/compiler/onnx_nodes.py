"""One operator as ONNX: its proto, its output types, its value on constant inputs, and its definition."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from onnx import helper, numpy_helper

from edgerun.backends.onnx_runtime import plain_session
from edgerun.compiler.program import IR_VERSION, OPSET, Op, Value
from edgerun.plan import Array

_SHAPE_OPERAND_ELEMENTS = 4096  # larger constants are data, and never decide a shape
# Opset 22 corrected the stated output size under ceil_mode to the one that every engine computes.
_INFERENCE_OPSETS = {"AveragePool": 22, "MaxPool": 22}


def onnx_type(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def value_info(name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx_type(dtype), list(shape))


def make_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])


def _proto(op: Op, output_count: int) -> tuple[onnx.NodeProto, dict[str, Value]]:
    names = [f"x{position}" if value else "" for position, value in enumerate(op.inputs)]
    node = helper.make_node(op.type, names, [f"y{position}" for position in range(output_count)], **op.attributes)
    return node, {name: value for name, value in zip(names, op.inputs, strict=True) if value}


def infer_outputs(op: Op, output_count: int) -> list[Value] | None:
    """None where a shape depends on the data."""
    node, operands = _proto(op, output_count)
    inferred = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(op.type, _INFERENCE_OPSETS.get(op.type, OPSET)),
        node,
        {name: value_info(name, value.shape, value.dtype).type for name, value in operands.items()},
        {
            name: numpy_helper.from_array(value.constant, name)
            for name, value in operands.items()
            if value.constant is not None and value.size <= _SHAPE_OPERAND_ELEMENTS
        },
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    outputs = []
    for name in node.output:
        found = inferred.get(name, onnx.TypeProto()).tensor_type
        if not found.HasField("shape") or not all(axis.HasField("dim_value") for axis in found.shape.dim):
            return None
        shape = tuple(axis.dim_value for axis in found.shape.dim)
        outputs.append(Value(shape, helper.tensor_dtype_to_np_dtype(found.elem_type), producer=op))
    return outputs


def evaluate(op: Op, output_count: int) -> list[Array]:
    node, operands = _proto(op, output_count)
    graph = helper.make_graph(
        [node],
        "constant",
        [value_info(name, value.shape, value.dtype) for name, value in operands.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    session = plain_session(make_model(graph).SerializeToString(), threaded=False)
    return list(session.run(None, {name: value.constant for name, value in operands.items()}))


def function_body(node: ir.Node, inputs: Sequence[Any], opset: int) -> ir.Graph | None:
    """The graph by which ONNX defines a node at these inputs, if it does. Absent inputs and outputs are left out."""
    if not onnx.defs.has(node.op_type, opset) or any(isinstance(value, list) for value in inputs):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    if not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        return None
    names = [f"x{position}" if value else "" for position, value in enumerate(inputs)]
    results = [f"y{position}" if value.name else "" for position, value in enumerate(node.outputs)]
    call = helper.make_node(node.op_type, names, results)
    call.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    call.attribute.extend(
        attribute.default_value
        for name, attribute in schema.attributes.items()
        if name not in node.attributes and attribute.default_value.type
    )
    graph = helper.make_graph(
        [call],
        node.op_type,
        [value_info(name, value.shape, value.dtype) for name, value in zip(names, inputs, strict=True) if value],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    body = onnx.inliner.inline_selected_functions(model, [("", node.op_type)], inline_schema_functions=True).graph
    return None if any(inner.op_type == node.op_type for inner in body.node) else ir.serde.deserialize_graph(body)
