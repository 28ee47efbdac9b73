"""Emits an ONNX graph as a Program, with the inputs' shapes pinned. What depends only on shapes folds away."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from edgerun import markers
from edgerun.compiler import rewrites
from edgerun.compiler.builder import Builder, Scope
from edgerun.compiler.program import OPSET, Branch, Loop, Program, Value
from edgerun.errors import ExportError
from edgerun.plan import MAX_LOOP_TRIPS, STATUS_CLEAN, STATUS_STATE_NOT_FINITE, Array

# Keys of a node's metadata. `sink` writes the first four.
NAME, KIND, LABEL, OPTIONAL = "edgerun.name", "edgerun.kind", "edgerun.label", "edgerun.optional"
FIRST_ARM = "first_arm"
TORCH_SCOPES = "pkg.torch.onnx.name_scopes"
TRACED_ROOT = "edgerun_model"


def pin(model: ir.Model, example: Mapping[str, Array], state: Mapping[str, str]) -> Program:
    walker = _Walker(model.opset_imports.get("", OPSET))
    inputs = {name: Value(array.shape, array.dtype) for name, array in example.items()}
    graph, build = model.graph, walker.build
    walker.values.update({value: inputs[value.name] for value in graph.inputs if value.name in inputs})
    outputs = dict(zip([str(value.name) for value in graph.outputs], walker.run(graph), strict=True))
    for name, output in outputs.items():
        if output.size == 0:
            raise ExportError(f"output '{name}' is empty ({output.tensor}); leave it out")

    for name, source in state.items():
        if source not in outputs:
            raise ExportError(f"state '{name}' is fed by '{source}', but the outputs are {', '.join(outputs)}")
        following = outputs[source]
        if following.tensor != inputs[name].tensor:
            raise ExportError(
                f"state '{name}' is {inputs[name].tensor}, but its output '{source}' is {following.tensor}"
            )
        if following.dtype.kind == "f":
            finite = build.op("Less", build.op("Abs", following), build.constant(np.inf, following.dtype))
            build.report_unless(finite, STATUS_STATE_NOT_FINITE)
    status = build.status() if build.scope.statuses else None
    return Program(inputs, outputs, status, tuple(build.failures), build.scope.block.items)


def module_of(node: ir.Node) -> str:
    """The path of the PyTorch module that made a node, or the nearest that the file offers."""
    if scopes := node.metadata_props.get(TORCH_SCOPES):
        modules = ast.literal_eval(scopes)[:-1]
        return str(modules[-1]).removeprefix(TRACED_ROOT).lstrip(".") if modules else ""
    name = node.name or ""
    if name.startswith("node_"):  # numbered by the exporter
        return ""
    return name.rpartition("/")[0].strip("/").replace("/", ".") if "/" in name else name


class _Walker:
    def __init__(self, opset: int) -> None:
        self.build = Builder()
        self.values: dict[ir.Value, Any] = {}
        self._opset = opset
        self._unnamed_count = 0

    def run(self, graph: ir.Graph) -> list[Value]:
        for node in graph:
            self.build.module = module_of(node)
            try:
                outputs = self._emit(node)
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
                raise self.build.refuse(node.op_type, f"is not valid at these shapes and types: {error}") from error
            self.values.update(zip(node.outputs, outputs, strict=False))
        results = [self._value(value) for value in graph.outputs]
        if any(isinstance(result, list) for result in results):
            raise ExportError(f"graph '{graph.name}' returns a sequence; return tensors of a fixed shape")
        return results

    def _value(self, value: ir.Value | None) -> Any:
        if value is None:
            return None
        if value not in self.values:
            if value.const_value is None:
                raise ExportError(f"the model reads '{value.name}' before anything defines it")
            self.values[value] = self.build.constant(value.const_value.numpy())
        return self.values[value]

    def _emit(self, node: ir.Node) -> Sequence[Any]:
        if node.domain not in ("", markers.DOMAIN):
            reason = "is a custom operator; export the model with standard ONNX operators, before any optimiser"
            raise self.build.refuse(f"{node.domain}::{node.op_type}", reason)
        inputs = [self._value(value) for value in node.inputs]
        if node.op_type == "If":
            return self._branch(node, inputs[0])
        if node.op_type == "Loop":
            return self._loop(node, *inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        first = node.inputs[0] if node.inputs else None
        shared = first is None or len(first.uses()) > 1 or first.is_graph_output()
        return rewrites.emit(
            self.build, rewrites.Call(node.op_type, inputs, self._attributes(node), _output_count(node), shared)
        )

    def _attributes(self, node: ir.Node) -> dict[str, Any]:
        """Attributes as plain values. A newer opset reads as opset 20 once those left at their default are gone."""
        known = not node.domain and onnx.defs.has(node.op_type, self._opset)
        schema = onnx.defs.get_schema(node.op_type, self._opset).attributes if known else {}
        attributes = {}
        for name, attribute in node.attributes.items():
            value = attribute.value
            if attribute.type == ir.AttributeType.TENSOR:
                value = value.numpy()
            elif name in schema and schema[name].default_value.type:
                default = onnx.helper.get_attribute_value(schema[name].default_value)
                if value == (default.decode() if isinstance(default, bytes) else default):
                    continue
            attributes[name] = list(value) if isinstance(value, tuple) else value
        return attributes

    def _name(self, node: ir.Node) -> str:
        if name := node.metadata_props.get(NAME, node.name):
            return name
        self._unnamed_count += 1
        return f"{node.op_type.lower()}_{self._unnamed_count}"

    def _branch(self, node: ir.Node, predicate: Value) -> list[Value]:
        build, name = self.build, self._name(node)
        graphs = [node.attributes[side].as_graph() for side in ("then_branch", "else_branch")]
        if predicate.constant is not None:
            return self.run(graphs[0 if predicate.constant.item() else 1])
        scopes = [Scope(), Scope()]
        for graph, scope in zip(graphs, scopes, strict=True):
            with build.inside(scope):
                scope.block.results = [*self.run(graph), build.status()]
        taken, skipped = (scope.block for scope in scopes)
        sides = [[str(result.tensor) for result in block.results[:-1]] for block in (taken, skipped)]
        if sides[0] != sides[1]:
            raise ExportError(
                f"the two sides of '{name}' must agree in shape and type, but are {sides[0]} and {sides[1]}; "
                "pad them to one shape"
            )
        outputs = [result.like() for result in taken.results]
        if any(scope.statuses for scope in scopes):
            build.scope.statuses.append(outputs[-1])
        kind = node.metadata_props.get(KIND, "gate")
        for output, first, second in zip(outputs, taken.results, skipped.results, strict=True):
            if first.bounds and second.bounds:
                output.bounds = (min(first.bounds[0], second.bounds[0]), max(first.bounds[1], second.bounds[1]))
        build.scope.block.items.append(
            Branch(
                name,
                "gate" if kind == "gate" else "arm",
                predicate,
                taken,
                skipped,
                outputs,
                undefined=set(outputs[:-1]) if kind == FIRST_ARM else set(),
                label=int(node.metadata_props.get(LABEL, 0)),
                optional=node.metadata_props.get(OPTIONAL) == "1",
            )
        )
        return outputs[:-1]

    def _loop(self, node: ir.Node, limit: Value | None, go: Value | None, *initial: Value) -> list[Value]:
        build, name, graph = self.build, self._name(node), node.attributes["body"].as_graph()
        true, zero = build.constant(True), build.constant(0, "int64")
        go = build.reshape(go, ()) if go else true
        limit = build.reshape(limit, ()) if limit else None
        fixed_limit = max(limit.constant.item(), 0) if limit and limit.constant is not None else None
        if limit and fixed_limit is None:
            go = build.op("And", go, build.op("Less", zero, limit))
        starts = [go, zero, build.constant(STATUS_CLEAN, "int32"), *initial]
        carries = [start.like() for start in starts]
        _, trip, status, *carried = carries
        # The two loop-control inputs may be declared as scalars or with one element.
        controls = [
            build.reshape(value, [1] * len(declared.shape or ()))
            for value, declared in zip((trip, true), graph.inputs, strict=False)
        ]
        self.values.update(zip(graph.inputs, [*controls, *carried], strict=True))

        with build.inside(Scope()) as scope:
            go_on, *results = self.run(graph)
            go_on, following_trip = build.reshape(go_on, ()), build.op("Add", trip, build.constant(1, "int64"))
            if limit and fixed_limit is None:
                go_on = build.op("And", go_on, build.op("Less", following_trip, limit))
            for position, row in enumerate(results[len(initial) :], len(initial)):
                if not fixed_limit or fixed_limit > MAX_LOOP_TRIPS or go is not true or go_on is not true:
                    raise ExportError(
                        f"loop '{name}' stacks an output over a number of trips that depends on the data; "
                        "carry a buffer of a fixed size instead"
                    )
                starts.append(build.expand(build.constant(0, row.dtype), (fixed_limit, *row.shape)))
                carries.append(starts[-1].like())
                where = build.op(
                    "Equal", build.constant(np.arange(fixed_limit).reshape(-1, *[1] * len(row.shape))), trip
                )
                results[position] = rewrites.emit(build, rewrites.Call("Where", [where, row, carries[-1]], {}, 1))[0]
            checked = bool(scope.statuses)
            scope.statuses.append(status)
            scope.block.results = [go_on, following_trip, build.status(), *results]

        for start, result in zip(starts, scope.block.results, strict=True):
            if start.tensor != result.tensor:
                raise ExportError(
                    f"a carry of loop '{name}' changes from {start.tensor} to {result.tensor}; "
                    "carry a buffer of a fixed size instead"
                )
        outputs = [start.like() for start in starts]
        max_trips = MAX_LOOP_TRIPS if fixed_limit is None else min(fixed_limit, MAX_LOOP_TRIPS)
        build.scope.block.items.append(Loop(name, max_trips, starts, carries, scope.block, outputs))
        if checked:
            build.scope.statuses.append(outputs[2])
        if max_trips != fixed_limit:
            build.check(build.op("Not", outputs[0]), f"loop '{name}' passed the limit of {MAX_LOOP_TRIPS} trips")
        return outputs[3:]


def _output_count(node: ir.Node) -> int:
    """Optional outputs that nothing reads are not computed."""
    count = len(node.outputs)
    if node.op_type in ("Dropout", "LayerNormalization", "MaxPool"):
        while count > 1 and not (node.outputs[count - 1].uses() or node.outputs[count - 1].is_graph_output()):
            count -= 1
    return count
