"""Sequences whose length is known at export. Each is a plain list of values, and none reaches a stage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.rewrites.table import Call, emit, known, rewrites


def stack(build: Builder, parts: Sequence[Value], axis: int = 0) -> Value:
    axis %= len(parts[0].shape) + 1
    rows = [build.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    stacked: Value = emit(build, Call("Concat", rows, {"axis": axis}))[0]
    return stacked


@rewrites("SplitToSequence")
def _split_to_sequence(build: Builder, call: Call) -> list[list[Value]]:
    data, axis = call.inputs[0], call.attributes.get("axis", 0)
    sizes = known(build, call, 1) if call.optional(1) else np.array(1)
    if sizes.ndim == 0:
        sizes = np.diff([*range(0, data.shape[axis], int(sizes)), data.shape[axis]])
    parts = emit(build, Call("Split", [data, build.constant(sizes, "int64")], {"axis": axis}, len(sizes)))
    if not call.optional(1) and not call.attributes.get("keepdims", 1):
        parts = [build.reshape(part, np.delete(part.shape, axis).tolist()) for part in parts]
    return [parts]


@rewrites("SequenceConstruct", "SequenceEmpty")
def _construct(build: Builder, call: Call) -> list[list[Value]]:
    return [list(call.inputs)]


@rewrites("SequenceLength")
def _length(build: Builder, call: Call) -> list[Value]:
    return [build.constant(len(call.inputs[0]), "int64")]


@rewrites("SequenceAt")
def _at(build: Builder, call: Call) -> list[Any]:
    parts, position = call.inputs
    if position.constant is None and len({part.tensor for part in parts}) == 1:
        return emit(build, Call("Gather", [stack(build, parts), build.reshape(position, ())]))
    return [parts[known(build, call, 1).item()]]


@rewrites("SequenceInsert")
def _insert(build: Builder, call: Call) -> list[list[Value]]:
    parts = list(call.inputs[0])
    parts.insert(known(build, call, 2).item() if call.optional(2) else len(parts), call.inputs[1])
    return [parts]


@rewrites("SequenceErase")
def _erase(build: Builder, call: Call) -> list[list[Value]]:
    parts = list(call.inputs[0])
    del parts[known(build, call, 1).item() if call.optional(1) else -1]
    return [parts]


@rewrites("ConcatFromSequence")
def _join(build: Builder, call: Call) -> list[Any]:
    parts, axis = call.inputs[0], call.attributes["axis"]
    if call.attributes.get("new_axis"):
        return [stack(build, parts, axis)]
    return emit(build, Call("Concat", parts, {"axis": axis}))


@rewrites("Optional", "OptionalGetElement", "OptionalHasElement")
def _optional(build: Builder, call: Call) -> list[Value]:
    raise build.refuse(call.type, "works on a value that may be absent; use a tensor of a fixed shape and a flag")
