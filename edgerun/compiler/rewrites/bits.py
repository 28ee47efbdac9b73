"""Bitwise operators on integers, as arithmetic: TensorRT has none."""

from collections.abc import Iterator

import numpy as np

from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.rewrites.table import Call, rewrites


@rewrites("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
def _bitwise(build: Builder, call: Call) -> list[Value]:
    first, dtype = call.inputs[0], call.inputs[0].dtype
    if all(value.constant is not None for value in call.inputs):
        return [build.op(call.type, *call.inputs)]
    if dtype.name not in ("int32", "int64"):
        raise build.refuse(call.type, f"works on {dtype}, which TensorRT 10.3 lacks for it; use int32 or int64")
    if call.type == "BitwiseNot":
        return [build.op("Sub", build.constant(-1, dtype), first)]
    second = call.inputs[1]
    both = _and(build, first, second)
    if call.type == "BitwiseAnd":
        return [both]
    # In this order nothing overflows.
    either = build.op("Add", first, build.op("Sub", second, both))
    return [either if call.type == "BitwiseOr" else build.op("Sub", either, both)]


def _and(build: Builder, first: Value, second: Value) -> Value:
    dtype, limits = first.dtype, np.iinfo(first.dtype)
    possible = _possible_bits(first) & _possible_bits(second)
    positions = [position for position in range(limits.bits) if possible >> position & 1]
    zero = build.constant(0, dtype)
    result = build.expand(zero, np.broadcast_shapes(first.shape, second.shape))
    for position, *bits in zip(positions, *(_bits(build, value, positions) for value in (first, second)), strict=True):
        weight = build.constant(limits.min if position == limits.bits - 1 else 1 << position, dtype)
        result = build.op("Add", result, build.op("Mul", build.op("Mul", *bits), weight))
    return result


def _possible_bits(value: Value) -> int:
    """A mask of the bits that may be set. Most masks are constant, and leave few."""
    if value.constant is not None:
        return int(np.bitwise_or.reduce(value.constant, axis=None))
    return (1 << value.bounds[1].bit_length()) - 1 if value.bounds and value.bounds[0] >= 0 else -1


def _bits(build: Builder, value: Value, positions: list[int]) -> Iterator[Value]:
    dtype, limits = value.dtype, np.iinfo(value.dtype)
    sign = build.cast(build.op("Less", value, build.constant(0, dtype)), dtype)
    rest = build.op("Sub", value, build.op("Mul", sign, build.constant(limits.min, dtype)))
    for position in positions:
        if position == limits.bits - 1:
            yield sign
        else:
            yield build.op("Mod", build.op("Div", rest, build.constant(1 << position, dtype)), build.constant(2, dtype))
