"""One stage's operators and ports, and the ONNX model that holds them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from edgerun import markers
from edgerun.compiler import onnx_nodes, support
from edgerun.compiler.grouping import is_kernel
from edgerun.compiler.program import Op, Value
from edgerun.compiler.sink import COMPACT_FUNCTION
from edgerun.plan import Array, Kernel

_LARGEST_INLINE_BYTES = 1024
_FLOAT16, _FLOAT32, _INT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("int64")
# Operands that keep their type when the operator runs in FP16.
_FLOAT32_OPERANDS = {"Resize": (1, 2)}


@dataclass(eq=False)
class StageGraph:
    ops: list[Op]  # in an order that can run, floating ones included
    inputs: list[Value]
    outputs: list[Value]
    weights: list[Value] = field(default_factory=list)  # constants that come as inputs, after the others
    half_ops: set[Op] = field(default_factory=set)
    half_ports: set[Value] = field(default_factory=set)

    @property
    def values(self) -> list[Value]:
        return [*self.inputs, *(value for op in self.ops for value in op.outputs)]

    @property
    def kernel(self) -> Kernel | None:
        op = self.ops[-1]
        if not is_kernel(op):
            return None
        if op.type == markers.COMPACT:
            return Kernel("compact", {})
        if op.type == "CumSum":
            return Kernel("prefix_sum", {name: op.attributes.get(name, 0) for name in ("exclusive", "reverse")})
        fill = uniform_fill(op.operands[0])
        options: dict[str, int | str] = {} if fill is None else {"fill_bits": int.from_bytes(fill.tobytes(), "little")}
        return Kernel("scatter", {"reduction": op.attributes["reduction"], **options})

    def identity(self) -> Any:
        """Equal for stages that compute the same thing with the same weights. Equal constants are one object."""
        position = {value: index for index, value in enumerate(self.values)}
        return (
            tuple(value.tensor for value in self.inputs),
            tuple(
                (
                    op.type,
                    repr(op.attributes),
                    len(op.outputs),
                    *(value and position.get(value, value) for value in op.inputs),
                )
                for op in self.ops
            ),
            tuple(position[value] for value in self.outputs),
        )

    def module(self) -> str:
        """The innermost module that holds the stage's work, or the first and the last where none does."""
        ops = [op for op in self.ops if op.module and not op.floating]
        paths = [op.module.split(".") for op in ops]
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        common = ".".join(parts[0] for parts in shared)
        return common if common or not paths else "..".join(dict.fromkeys([paths[0][0], paths[-1][0]]))

    def check_for_tensorrt(self) -> None:
        for op in self.ops:
            if op.type != markers.COMPACT:
                support.check_for_tensorrt(op, {*self.inputs, *self.outputs})


def uniform_fill(value: Value) -> Array | None:
    """The one number that fills a constant, if there is one."""
    broadcast = value.made_by("Expand")
    array = (broadcast.operands[0] if broadcast else value).constant
    return array.reshape(-1)[:1] if array is not None and (array == array.flat[0]).all() else None


def kernel_ports(op: Op) -> list[int]:
    """The operands that a kernel reads from the arena."""
    if op.type != "ScatterND":
        return [0]
    return [0, 1, 2] if uniform_fill(op.operands[0]) is None else [1, 2]


def collect(members: list[Op], needed_outside: Callable[[Value], bool]) -> StageGraph:
    """A stage of `members` and the floating operators that feed them."""
    if is_kernel(op := members[0]):
        # Fresh ports, since a kernel takes constants and repeated operands from the arena too.
        ports = {position: op.operands[position].like() for position in kernel_ports(op)}
        inputs = [ports.get(position, value) for position, value in enumerate(op.inputs)]
        fills = [value.producer for value in inputs if value and value.producer]
        return StageGraph(
            [*fills, Op(op.type, inputs, op.attributes, op.outputs, op.module)], [*ports.values()], op.outputs
        )

    own, stage = set(members), StageGraph([], [], [])
    seen: set[Op | Value] = set()
    pending: list[tuple[Op, Iterable[Value]]] = []
    for member in members:
        if member not in seen:
            seen.add(member)
            pending.append((member, iter(member.operands)))
        while pending:
            op, operands = pending[-1]
            value = next(iter(operands), None)
            if value is None:
                stage.ops.append(pending.pop()[0])
            elif (source := value.storage.producer) and (source in own or source.floating):
                assert value.producer is not None
                if value.producer not in seen:
                    seen.add(value.producer)
                    pending.append((value.producer, iter(value.producer.operands)))
            elif value.constant is None and value not in seen:
                seen.add(value)
                stage.inputs.append(value)
    stage.outputs = [value for op in stage.ops if op in own for value in op.outputs if needed_outside(value)]
    return stage


class _ModelWriter:
    def __init__(self, store_weight: Callable[[Value], str]) -> None:
        self.graph = onnx.GraphProto(name="stage")
        self._store_weight = store_weight
        self._names: dict[tuple[Value, np.dtype[Any]], str] = {}
        self._stored_as: dict[Value, np.dtype[Any]] = {}
        self._counter = itertools.count()

    def define(self, value: Value, dtype: np.dtype[Any], name: str | None = None) -> str:
        if name is None:
            name = f"v{next(self._counter)}"
            self.graph.value_info.append(onnx_nodes.value_info(name, value.shape, dtype))
        self._names[value, dtype] = name
        self._stored_as.setdefault(value, dtype)
        return name

    def read(self, value: Value, dtype: np.dtype[Any]) -> str:
        if value not in self._stored_as:
            self._add_constant(value)
        if (value, dtype) not in self._names:
            self.add("Cast", [self.stored(value)], [self.define(value, dtype)], to=onnx_nodes.onnx_type(dtype))
        return self._names[value, dtype]

    def stored(self, value: Value) -> str:
        return self._names[value, self._stored_as[value]]

    def add(self, op_type: str, inputs: list[str], outputs: list[str], **attributes: Any) -> None:
        name = f"{op_type}_{len(self.graph.node)}"
        domain = markers.DOMAIN if op_type == markers.COMPACT else None
        self.graph.node.append(helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes))

    def _add_constant(self, value: Value) -> None:
        assert value.constant is not None
        name = self.define(value, value.dtype, f"w{next(self._counter)}")
        if value.constant.nbytes <= _LARGEST_INLINE_BYTES:
            self.graph.initializer.append(numpy_helper.from_array(value.constant, name))
            return
        weight = self.graph.initializer.add(name=name, dims=value.shape, data_type=onnx_nodes.onnx_type(value.dtype))
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, text in (
            ("location", self._store_weight(value)),
            ("offset", "0"),
            ("length", str(value.constant.nbytes)),
        ):
            weight.external_data.add(key=key, value=text)


def to_onnx(
    stage: StageGraph,
    store_weight: Callable[[Value], str],
    half: bool = False,
    probes: Mapping[Value, int | None] | None = None,
) -> bytes:
    """The stage as a model. FP16 casts the same stored weights. Each probe adds its least and greatest as outputs."""
    writer = _ModelWriter(store_weight)
    graph = writer.graph
    probe_outputs: list[onnx.ValueInfoProto] = []

    def typed(value: Value, as_half: bool) -> np.dtype[Any]:
        return _FLOAT16 if half and as_half and value.dtype == _FLOAT32 else value.dtype

    def probe(values: Iterable[Value]) -> None:
        for value in values:
            if not probes or value not in probes:
                continue
            source = writer.stored(value)
            if (axis := probes[value]) is not None:
                axes = writer.read(Value((1,), _INT64, np.array([axis], _INT64)), _INT64)
                writer.add("ReduceMax", [source, axes], [source := f"{source}_greatest"])
            for op_type in ("ReduceMin", "ReduceMax"):
                probe_outputs.append(onnx_nodes.value_info(f"probe{len(probe_outputs)}", (), value.dtype))
                writer.add(op_type, [source], [probe_outputs[-1].name], keepdims=0)

    for position, value in enumerate(stage.inputs + stage.weights):
        dtype = typed(value, value in stage.half_ports)
        graph.input.append(onnx_nodes.value_info(writer.define(value, dtype, f"in{position}"), value.shape, dtype))
    probe(stage.inputs)
    output_names = {value: f"out{position}" for position, value in enumerate(stage.outputs)}
    for op in stage.ops:
        as_half, fixed = op in stage.half_ops, _FLOAT32_OPERANDS.get(op.type, ())
        inputs = [
            writer.read(value, typed(value, as_half and position not in fixed)) if value else ""
            for position, value in enumerate(op.inputs)
        ]
        outputs = ["token"] if op.type == markers.COMPACT else []
        for value in op.outputs:
            dtype = typed(value, as_half)
            is_port = dtype == typed(value, value in stage.half_ports)
            outputs.append(writer.define(value, dtype, output_names.get(value) if is_port else None))
        writer.add(op.type, inputs, outputs, **op.attributes)
        probe(op.outputs)
    for value, name in output_names.items():
        dtype = typed(value, value in stage.half_ports)
        if writer.stored(value) != name:
            writer.add("Cast", [writer.stored(value)], [name], to=onnx_nodes.onnx_type(dtype))
        graph.output.append(onnx_nodes.value_info(name, value.shape, dtype))
    graph.output.extend(probe_outputs)

    model = onnx_nodes.make_model(graph)
    if stage.ops[-1].type == markers.COMPACT:
        model.functions.append(onnx.parser.parse_function(COMPACT_FUNCTION))
        model.opset_import.append(helper.make_opsetid(markers.DOMAIN, 1))
        model = onnx.inliner.inline_local_functions(model)
    return bytes(model.SerializeToString())
