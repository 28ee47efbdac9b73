"""Makes indices and divisors safe. A device assert would kill the CUDA context; a check fails one frame."""

from collections.abc import Sequence

from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.support import describe_module


def safe_indices(build: Builder, op_type: str, indices: Value, extents: Sequence[int]) -> Value:
    """`indices` within [0, extent), with one extent for all or one for each entry of their last axis."""
    if indices.size == 0 or (indices.bounds and indices.bounds[0] >= 0 and indices.bounds[1] < min(extents)):
        return indices
    if len(extents) == 1 and (broadcast := indices.made_by("Expand")):
        return build.expand(safe_indices(build, op_type, broadcast.operands[0], extents), indices.shape)

    def constant(values: Sequence[int]) -> Value:
        return build.constant(values if len(values) > 1 else values[0], indices.dtype)

    zero, wanted = constant([0]), indices
    if not indices.bounds or indices.bounds[0] < 0:
        from_the_end = build.op("Add", indices, constant(extents))
        wanted = build.op("Where", build.op("Less", indices, zero), from_the_end, indices)
    safe = build.op("Min", build.op("Max", wanted, zero), constant([extent - 1 for extent in extents]))
    build.check(
        build.op("Equal", safe, wanted), f"an index of {op_type} in {describe_module(build.module)} is out of range"
    )
    return safe


def safe_divisor(build: Builder, op_type: str, divisor: Value) -> Value:
    if divisor.dtype.kind == "f" or (divisor.bounds and divisor.bounds[0] > 0):
        return divisor
    is_zero = build.op("Equal", divisor, build.constant(0, divisor.dtype))
    build.check(build.op("Not", is_zero), f"{op_type} in {describe_module(build.module)} divides an integer by zero")
    return build.op("Where", is_zero, build.constant(1, divisor.dtype), divisor)
