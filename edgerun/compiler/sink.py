"""Moves the nodes between markers into standard ONNX If and Loop nodes. The result runs in stock ONNX Runtime."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from edgerun import markers
from edgerun.compiler import pin
from edgerun.compiler.program import OPSET
from edgerun.errors import ExportError

# The two markers that stay are defined in standard operators, for any ONNX reader.
COMPACT_FUNCTION = f"""
<domain: "{markers.DOMAIN}", opset_import: ["": {OPSET}]>
{markers.COMPACT} (keep) => (token, order, slot, count) {{
    token = Constant <value = bool {{1}}> ()
    zero = Constant <value = int64 {{0}}> ()
    one = Constant <value = int64 {{1}}> ()
    flags = Cast <to = 7> (keep)
    slot = CumSum <exclusive = 1> (flags, zero)
    count = ReduceSum <keepdims = 0> (flags)
    dropped = Sub (one, flags)
    dropped_before = CumSum <exclusive = 1> (dropped, zero)
    rows = Add (slot, dropped_before)
    tail = Add (count, dropped_before)
    targets = Where (keep, slot, tail)
    entries = Mul (rows, flags)
    order = ScatterElements (rows, targets, entries)
}}"""
_CHECK_FUNCTION = f"""
<domain: "{markers.DOMAIN}", opset_import: ["": {OPSET}]>
{markers.CHECK} <message> (ok) => (token) {{ token = Identity (ok) }}"""


def sink(model: ir.Model) -> None:
    graph = model.graph
    _remove_dead_nodes(graph)
    nodes = list(graph)
    graph.remove(nodes)
    constants: set[ir.Value] = set(graph.initializers.values())
    blocks: list[list[ir.Node]] = [[]]
    for node in nodes:
        marker = node.op_type if node.domain == markers.DOMAIN else None
        if marker == markers.STALE:
            raise ExportError(
                f"'{node.attributes['name'].value}' changes an argument in place, and that argument is read "
                "afterwards; work on a copy (h = h + layer(h)), or use only the result"
            )
        if marker == markers.ENTER:
            blocks.append([node])
        elif marker in (markers.EXIT, markers.EXIT_LOOP):
            enter, *body = blocks.pop()
            _refuse_escapes([enter, *body], node)
            blocks[-1] += (_make_if if marker == markers.EXIT else _make_loop)(enter, body, node)
        elif not marker and not _subgraphs(node) and all(value is None or value in constants for value in node.inputs):
            # The exporter shares constants across the whole model, wherever it met them first.
            constants.update(node.outputs)
            blocks[0].append(node)
        else:
            blocks[-1].append(node)
    graph.extend(blocks[0])
    for text in (COMPACT_FUNCTION, _CHECK_FUNCTION):
        function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        model.functions[function.identifier()] = function
    model.opset_imports[markers.DOMAIN] = 1
    _number_values(model)


def _number_values(model: ir.Model) -> None:
    """ONNX wants a value's name unique across all nested graphs. The user's inputs and outputs keep theirs."""
    ports = {*model.graph.inputs, *model.graph.outputs}
    numbers = itertools.count()
    for graph in model.graphs():
        for node in graph:
            node.name = f"node_{node.op_type}_{next(numbers)}"
        for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
            if value not in ports:
                value.name = f"%{next(numbers)}"


def _remove_dead_nodes(graph: ir.Graph) -> None:
    """Like any dead-code pass, except that markers stay."""
    for node in reversed(graph):
        marker = node.domain == markers.DOMAIN and node.op_type != markers.STALE
        if not marker and not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def _with_nested(nodes: Iterable[ir.Node]) -> Iterable[ir.Node]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _with_nested(graph)


def _refuse_escapes(region: Sequence[ir.Node], exit_node: ir.Node) -> None:
    inside = set(_with_nested(region))
    result_count = len(exit_node.outputs) - 1
    for node in region:
        for value in node.outputs:
            escapes = any(
                reader not in inside and not (reader is exit_node and position <= result_count)
                for reader, position in value.uses()
            )
            if escapes or value.is_graph_output():
                raise ExportError(
                    f"a value made inside '{exit_node.attributes['name'].value}' (by {node.op_type} in module "
                    f"'{pin.module_of(node)}') is used outside it, where it may not exist; return it from the "
                    "function instead of storing it or changing an outer tensor in place"
                )


def _constant(array: object, dtype: str) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.asarray(array, dtype))})


def _graph(name: str, inputs: list[ir.Value], nodes: list[ir.Node], results: Sequence[ir.Value | None]) -> ir.Graph:
    # A graph may not return an outer value, or one value twice.
    copies = [ir.node("Identity", [result]) for result in results]
    for copy, result in zip(copies, results, strict=True):
        if result is not None:
            copy.outputs[0].type, copy.outputs[0].shape = result.type, result.shape
    return ir.Graph(inputs, [copy.outputs[0] for copy in copies], nodes=[*nodes, *copies], name=name)


def _replace_markers(enter: ir.Node, exit_node: ir.Node, control: ir.Node) -> None:
    for old, new in zip(exit_node.outputs[1:], control.outputs, strict=False):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    for marker in (enter, exit_node):
        marker.resize_inputs(0)
    control.metadata_props[pin.NAME] = exit_node.attributes["name"].as_string()


def _make_if(enter: ir.Node, body: list[ir.Node], exit_node: ir.Node) -> list[ir.Node]:
    for outside, inside in zip(enter.inputs, enter.outputs[1:], strict=False):
        assert outside is not None
        inside.replace_all_uses_with(outside)
    count, attributes = len(exit_node.outputs) - 1, exit_node.attributes
    predicate, results, otherwise = exit_node.inputs[0], exit_node.inputs[1 : count + 1], exit_node.inputs[count + 1 :]
    kind = attributes["kind"].as_string()
    stand_ins: list[ir.Node] = []
    if len(otherwise) < count:
        kind = pin.FIRST_ARM
        for output in exit_node.outputs[1:]:
            assert output.shape is not None and output.dtype is not None
            shape = _constant(output.shape.numpy(), "int64")
            zeros = ir.node("ConstantOfShape", shape.outputs, {"value": ir.tensor(np.zeros(1, output.dtype.numpy()))})
            stand_ins += [shape, zeros]
        otherwise = [zeros.outputs[0] for zeros in stand_ins[1::2]]
    # An If needs an output even when its body only checks something.
    sides = {
        "then_branch": _graph("taken", [], body, results or [predicate]),
        "else_branch": _graph("skipped", [], stand_ins, otherwise or [predicate]),
    }
    control = ir.node("If", [predicate], sides, num_outputs=max(count, 1))
    control.metadata_props[pin.KIND] = kind
    control.metadata_props[pin.LABEL] = str(attributes.get_int("label", 0))
    control.metadata_props[pin.OPTIONAL] = str(attributes.get_int("optional", 0))
    _replace_markers(enter, exit_node, control)
    return [control]


def _make_loop(enter: ir.Node, body: list[ir.Node], exit_node: ir.Node) -> list[ir.Node]:
    carries = [ir.Value(name=inside.name, type=inside.type, shape=inside.shape) for inside in enter.outputs[1:]]
    ir.convenience.replace_all_uses_with(enter.outputs[1:], carries)
    controls = [ir.val("trip", ir.DataType.INT64, ()), ir.val("go", ir.DataType.BOOL, ())]
    limit, go = _constant(exit_node.attributes["max_steps"].value, "int64"), _constant(True, "bool")
    control = ir.node(
        "Loop",
        [*limit.outputs, *go.outputs, *enter.inputs],
        {"body": _graph("step", [*controls, *carries], body, exit_node.inputs)},
        num_outputs=len(carries),
    )
    _replace_markers(enter, exit_node, control)
    return [limit, go, control]
