"""Emits an ONNX graph as a Program, with the inputs' shapes pinned. What depends only on shapes folds away."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from edgerun import markers
from edgerun.compiler import rewrites, support
from edgerun.compiler.builder import Builder, Scope
from edgerun.compiler.onnx_nodes import function_body
from edgerun.compiler.program import OPSET, Branch, Program, Value
from edgerun.compiler.rewrites import loops
from edgerun.errors import ExportError
from edgerun.plan import STATUS_STATE_NOT_FINITE, Array

# Keys of a node's metadata. `sink` writes the first four.
NAME, KIND, LABEL, OPTIONAL = "edgerun.name", "edgerun.kind", "edgerun.label", "edgerun.optional"
FIRST_ARM = "first_arm"
TORCH_SCOPES = "pkg.torch.onnx.name_scopes"
TRACED_ROOT = "edgerun_model"
_MALFORMED = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, LookupError, ValueError)


def pin(model: ir.Model, example: Mapping[str, Array], state: Mapping[str, str]) -> Program:
    walker = _Walker(model.opset_imports.get("", OPSET))
    inputs = {name: Value(array.shape, array.dtype) for name, array in example.items()}
    graph, build = model.graph, walker.build
    walker.values.update({value: inputs[value.name] for value in graph.inputs if value.name in inputs})
    outputs = dict(zip([str(value.name) for value in graph.outputs], walker.run(graph), strict=True))
    for name, output in outputs.items():
        if isinstance(output, list):
            raise ExportError(f"output '{name}' is a sequence; join it with ConcatFromSequence, or return its tensors")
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


def _label(node: ir.Node) -> str:
    """How a user finds a node in a file. A traced module has no file."""
    made = next((value.name for value in node.outputs if value.name), "%")
    if TORCH_SCOPES in node.metadata_props or made.startswith("%"):
        return ""
    return f"the {node.op_type} node " + (f"'{node.name}'" if node.name else f"that makes '{made}'")


class _Walker:
    def __init__(self, opset: int) -> None:
        self.build = Builder()
        self.values: dict[ir.Value, Any] = {}
        self._opset = opset
        self._unnamed: dict[ir.Node, int] = {}
        self._inside_function = False

    def run(self, graph: ir.Graph) -> list[Any]:
        """A graph's results: values, and lists of them for sequences."""
        build = self.build
        outer = build.module, build.node
        try:
            for node in graph:
                if not self._inside_function:
                    build.module, build.node = module_of(node), _label(node)
                try:
                    outputs = self._emit(node)
                except _MALFORMED as error:
                    raise build.refuse(node.op_type, f"is not valid at these shapes and types: {error}") from error
                self.values.update(zip(node.outputs, outputs, strict=False))
        finally:
            build.module, build.node = outer
        return [self._value(value) for value in graph.outputs]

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
        if node.op_type == "Scan":
            return self._scan(node, inputs)
        is_known = support.is_listed(node.op_type) or rewrites.has_rewrite(node.op_type)
        if not is_known and (outputs := self._expanded(node, inputs)):
            return outputs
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
        return f"{node.op_type.lower()}_{self._unnamed.setdefault(node, len(self._unnamed) + 1)}"

    def _branch(self, node: ir.Node, predicate: Value) -> list[Any]:
        build, name = self.build, self._name(node)
        graphs = [node.attributes[side].as_graph() for side in ("then_branch", "else_branch")]
        if predicate.constant is not None:
            return self.run(graphs[0 if predicate.constant.item() else 1])
        scopes = [Scope(), Scope()]
        for graph, scope in zip(graphs, scopes, strict=True):
            with build.inside(scope):
                scope.block.results = [*self.run(graph), build.status()]
        taken, skipped = (scope.block for scope in scopes)
        if any(isinstance(result, list) for result in taken.results + skipped.results):
            raise ExportError(f"'{name}' returns a sequence; return tensors of a fixed shape from both its sides")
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

    def _loop(self, node: ir.Node, limit: Value | None = None, go: Value | None = None, *initial: Any) -> list[Any]:
        build, graph = self.build, node.attributes["body"].as_graph()

        def step(trip: Value, carries: Sequence[Any]) -> list[Any]:
            # The two loop-control inputs may be declared as scalars or with one element.
            controls = [
                build.reshape(value, [1] * len(declared.shape or ()))
                for value, declared in zip((trip, build.constant(True)), graph.inputs, strict=False)
            ]
            return self._call(graph, [*controls, *carries])

        lengths = [stack.shape[0] for stack in node.outputs[len(initial) :] if stack.shape]
        declared = next((length for length in lengths if isinstance(length, int)), None)
        return loops.emit_loop(build, loops.LoopSource(self._name(node), limit, go, initial, step, declared))

    def _scan(self, node: ir.Node, inputs: list[Value]) -> list[Value]:
        graph, settings = node.attributes["body"].as_graph(), node.attributes
        carry_count = len(inputs) - settings["num_scan_inputs"].as_int()

        def moved(values: Sequence[Value], axes: str, to_front: bool) -> list[Value]:
            results: list[Value] = []
            for value, axis in zip(values, settings.get_ints(axes, [0] * len(values)), strict=True):
                order = [*range(len(value.shape))]
                order.insert(0, order.pop(axis))
                perm = {"perm": order if to_front else np.argsort(order).tolist()}
                results += rewrites.emit(self.build, rewrites.Call("Transpose", [value], perm)) if axis else [value]
            return results

        outputs = loops.scan(
            self.build,
            self._name(node),
            inputs[:carry_count],
            moved(inputs[carry_count:], "scan_input_axes", to_front=True),
            lambda carries, rows: self._call(graph, [*carries, *rows]),
            settings.get_ints("scan_input_directions", ()),
            settings.get_ints("scan_output_directions", ()),
        )
        return [*outputs[:carry_count], *moved(outputs[carry_count:], "scan_output_axes", to_front=False)]

    def _call(self, graph: ir.Graph, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(graph.inputs, arguments, strict=True))
        return self.run(graph)

    def _expanded(self, node: ir.Node, inputs: list[Any]) -> list[Any] | None:
        """An operator that ONNX defines by simpler ones, such as Attention, as those. Errors name the operator."""
        body = None if node.domain else function_body(node, inputs, self._opset)
        if body is None:
            return None
        outer, self._inside_function = self._inside_function, True
        try:
            results = iter(self._call(body, [value for value in inputs if value]))
        finally:
            self._inside_function = outer
        return [next(results) if output.name else None for output in node.outputs]


def _output_count(node: ir.Node) -> int:
    """Optional outputs that nothing reads are not computed."""
    count = len(node.outputs)
    if node.op_type in ("Dropout", "LayerNormalization", "MaxPool"):
        while count > 1 and not (node.outputs[count - 1].uses() or node.outputs[count - 1].is_graph_output()):
            count -= 1
    return count
