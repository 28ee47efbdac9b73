"""The table of rewrites, and how a node reaches its own."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgerun.compiler import support
from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.plan import Array

_MOVEMENTS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
)
_COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


@dataclass(frozen=True)
class Call:
    """One node of the source model, with its inputs already emitted. A sequence is a list of values."""

    type: str
    inputs: list[Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    output_count: int = 1
    first_input_has_other_readers: bool = True

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None


Rewrite = Callable[[Builder, Call], list[Any]]
_REWRITES: dict[str, Rewrite] = {}


def emit(build: Builder, call: Call) -> list[Any]:
    data = call.optional(1 if call.type == "Where" else 0)
    if isinstance(data, Value) and (carrier := _carrier_type(call.type, data)):
        return _emit_in_type(build, call, data.dtype, carrier)
    return _REWRITES.get(call.type, unchanged)(build, call)


def has_rewrite(op_type: str) -> bool:
    return op_type in _REWRITES


def _carrier_type(op_type: str, data: Value) -> str | None:
    """A type that holds the data exactly, where TensorRT lacks the operator for the data's own."""
    if data.dtype == "uint8" and op_type in _MOVEMENTS | _COMPARISONS:
        return "float32"
    types = support.OPERATOR_TYPES.get(op_type, frozenset())
    return "int32" if data.dtype == "bool" and "int32" in types and "bool" not in types else None


def _emit_in_type(build: Builder, call: Call, original: np.dtype[Any], carrier: str) -> list[Value]:
    inputs = [
        build.cast(value, carrier)
        if value and value.dtype == original and (call.type, position) != ("Where", 0)
        else value
        for position, value in enumerate(call.inputs)
    ]
    outputs = []
    for wide in emit(build, replace(call, inputs=inputs)):
        outputs.append(build.cast(wide, original) if wide.dtype == carrier else wide)
        if outputs[-1].dtype == "uint8":
            build.widened[outputs[-1]] = wide
    return outputs


def rewrites(*op_types: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        _REWRITES.update(dict.fromkeys(op_types, rewrite))
        return rewrite

    return register


def unchanged(build: Builder, call: Call) -> list[Value]:
    if any(isinstance(value, list) for value in call.inputs):
        raise build.refuse(call.type, "works on a sequence; use tensors of a fixed shape")
    return build.emit(call.type, call.inputs, call.attributes, call.output_count)


def known(build: Builder, call: Call, position: int) -> Array:
    value: Value = call.inputs[position]
    if value.constant is None:
        raise build.refuse(call.type, support.DATA_DEPENDENT_SHAPE)
    return value.constant
