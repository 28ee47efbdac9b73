"""Emits operators into blocks. Each gets its shape, is folded if constant, and is shared if already computed."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from edgerun import files, markers
from edgerun.compiler import onnx_nodes, support
from edgerun.compiler.bounds import constant_bounds, propagate_bounds
from edgerun.compiler.program import QUANTISERS, Block, Op, Value
from edgerun.errors import ExportError
from edgerun.plan import STATUS_CLEAN

_LARGEST_FOLDED_BROADCAST_ELEMENTS = 1 << 16


def _key(op_type: str, inputs: Sequence[Value | None], attributes: dict[str, Any], output_count: int) -> Any:
    return op_type, tuple(inputs), repr(sorted(attributes.items())), output_count


@dataclass
class Scope:
    block: Block = field(default_factory=Block)
    statuses: list[Value] = field(default_factory=list)


class Builder:
    def __init__(self) -> None:
        self.scope = Scope()
        self.module = ""  # where the operators being emitted come from
        self.node = ""  # and which node of a file, in words
        self.failures: list[str] = []
        self.widened: dict[Value, Value] = {}  # a uint8 value -> the same numbers as float32
        self._computed: ChainMap[Any, list[Value]] = ChainMap()
        self._constants: dict[Any, Value] = {}

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        outer = self.scope, self._computed
        self.scope, self._computed = scope, self._computed.new_child()
        try:
            yield scope
        finally:
            self.scope, self._computed = outer

    def refuse(self, op_type: str, reason: str) -> ExportError:
        return support.refusal(op_type, self.module, self.node, reason)

    def made_here(self, op: Op) -> bool:
        """Whether the current block holds an operator."""
        return _key(op.type, op.inputs, op.attributes, len(op.outputs)) in self._computed.maps[0]

    def constant(self, data: Any, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(data, dtype, order="C")
        if array.dtype.kind not in "biuf":
            raise self.refuse("a constant", f"has type {array.dtype}; convert the model to float32 or float16")
        key = (array.shape, array.dtype, files.sha256(array.reshape(-1).view(np.uint8).data))
        if key not in self._constants:
            self._constants[key] = Value(array.shape, array.dtype, array, bounds=constant_bounds(array))
        return self._constants[key]

    def op(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.emit(op_type, inputs, attributes, 1)[0]

    def emit(
        self, op_type: str, inputs: Sequence[Value | None], attributes: dict[str, Any], output_count: int
    ) -> list[Value]:
        key = _key(op_type, inputs, attributes, output_count)
        if key not in self._computed:
            op = Op(op_type, list(inputs), attributes, [], self.module, node=self.node)
            try:
                outputs = self._add(op, output_count)
            except ExportError:
                raise
            except Exception as error:  # ONNX and ONNX Runtime share no base class for a malformed node
                raise self.refuse(op_type, f"is not valid at these shapes and types: {error}") from error
            # A constant is valid in every block, so it is computed once for all of them.
            self._computed.maps[0 if outputs[0].constant is None else -1][key] = outputs
        return self._computed[key]

    def _add(self, op: Op, output_count: int) -> list[Value]:
        if op.type == markers.COMPACT:
            shapes = [op.operands[0].shape, op.operands[0].shape, ()]
            outputs: list[Value] | None = [Value(shape, np.dtype("int64"), producer=op) for shape in shapes]
        else:
            constant = all(value.constant is not None for value in op.operands)
            if constant and op.type not in {"Expand", *QUANTISERS, *support.RANDOM}:
                return [self.constant(array) for array in onnx_nodes.evaluate(op, output_count)]
            support.check_operator(op)
            outputs = onnx_nodes.infer_outputs(op, output_count)
            if outputs and constant and op.type == "Expand" and outputs[0].size <= _LARGEST_FOLDED_BROADCAST_ELEMENTS:
                return [self.constant(np.broadcast_to(np.asarray(op.operands[0].constant), outputs[0].shape))]
        if outputs is None:
            raise self.refuse(op.type, support.DATA_DEPENDENT_SHAPE)
        op.outputs = outputs
        propagate_bounds(op)
        op.floating = op.type in {"Reshape", "Expand", *QUANTISERS}
        if not op.floating:
            self.scope.block.items.append(op)
        return [value if value.size else self.constant(np.empty(value.shape, value.dtype)) for value in outputs]

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if value.constant is not None:
            return self.constant(value.constant.reshape(shape))
        value = value.storage
        if value.shape == tuple(shape):
            return value
        if (broadcast := value.made_by("Expand")) and broadcast.operands[0].size == 1:
            return self.expand(self.reshape(broadcast.operands[0], ()), shape)
        return self.op("Reshape", value, self.constant(shape, "int64"))

    def expand(self, value: Value, shape: Sequence[int]) -> Value:
        full = np.broadcast_shapes(value.shape, tuple(shape))
        if np.prod(full) == value.size:
            return self.reshape(value, full)
        return self.op("Expand", value, self.constant(full, "int64"))

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        if value.dtype == dtype:
            return value
        if value.constant is None and value in self.widened:
            return self.cast(self.widened[value], dtype)
        # TensorRT converts uint8 to and from floats only.
        if value.constant is None and "uint8" in (value.dtype, dtype) and "f" not in (value.dtype.kind, dtype.kind):
            if dtype == "uint8" and value.dtype.kind != "b":
                value = self.op("Mod", value, self.constant(256, value.dtype))
            value = self.cast(value, "float32")
        return self.op("Cast", value, to=onnx_nodes.onnx_type(dtype))

    def check(self, ok: Value, message: str) -> None:
        """Fail the frame unless all of `ok` holds."""
        if ok.constant is not None and ok.constant.all():
            return
        if message not in self.failures:
            self.failures.append(message)
        self.report_unless(ok, self.failures.index(message))

    def report_unless(self, ok: Value, status: int) -> None:
        if ok.size > 1:
            ok = self.cast(self.op("ReduceMin", self.cast(ok, "int32"), keepdims=0), "bool")
        clean, failed = self.constant(STATUS_CLEAN, "int32"), self.constant(status, "int32")
        self.scope.statuses.append(self.op("Where", self.reshape(ok, ()), clean, failed))

    def status(self) -> Value:
        """The first failure in the current block."""
        statuses = list(dict.fromkeys(self.scope.statuses)) or [self.constant(STATUS_CLEAN, "int32")]
        return self.op("Min", *statuses) if len(statuses) > 1 else statuses[0]
