"""Proves the range of integer values, so that an index known to be safe needs no guard."""

import itertools
import operator

import numpy as np

from edgerun import markers
from edgerun.compiler.program import Op
from edgerun.plan import Array

Bounds = tuple[int, int]

_KEEP_FIRST_OPERAND = frozenset(
    {"Cast", "Expand", "Gather", "GatherElements", "GatherND", "Reshape", "Slice", "Split", "Tile", "Transpose"}
)
_MONOTONE = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Max": max, "Min": min}


def constant_bounds(array: Array) -> Bounds | None:
    return (int(array.min()), int(array.max())) if array.dtype.kind in "iu" and array.size else None


def propagate_bounds(op: Op) -> None:
    for position, output in enumerate(op.outputs):
        if output.dtype.kind == "i" and (bounds := _bounds(op, position)):
            limits = np.iinfo(output.dtype)
            if limits.min <= bounds[0] and bounds[1] <= limits.max:
                output.bounds = bounds


def _bounds(op: Op, position: int) -> Bounds | None:
    first = op.operands[0]
    if op.type == markers.COMPACT:
        return 0, first.size - (position < 2)
    if op.type == "TopK":
        return None  # a ranking's indices stay guarded: engines differ in what they return for NaN
    if op.type == "Cast" and first.dtype.kind == "b":
        return 0, 1
    if op.type in _KEEP_FIRST_OPERAND:
        return first.bounds
    operands = op.operands[1:] if op.type == "Where" else op.operands
    ranges = [
        value.bounds or (int(np.iinfo(value.dtype).min), int(np.iinfo(value.dtype).max))
        for value in operands
        if value.dtype.kind == "i"
    ]
    if op.type in ("Concat", "Where"):
        return min(low for low, _ in ranges), max(high for _, high in ranges)
    if len(ranges) != 2:
        return None
    if op.type in _MONOTONE:
        corners = [_MONOTONE[op.type](left, right) for left, right in itertools.product(*ranges)]  # type: ignore[operator]
        return min(corners), max(corners)
    if op.type == "Mod" and ranges[1][0] > 0 and not op.attributes.get("fmod"):
        return 0, ranges[1][1] - 1
    if op.type == "Div" and ranges[1][0] > 0 and ranges[0][0] >= 0:
        return 0, ranges[0][1] // ranges[1][0]
    return None
