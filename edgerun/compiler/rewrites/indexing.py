"""Slices, gathers and scatters, with every index in range."""

import math

import numpy as np

from edgerun.compiler import guards, support
from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.rewrites.table import Call, emit, known, rewrites, unchanged


def _entries(build: Builder, vector: Value) -> list[Value]:
    """A vector's entries as scalars, traced back through the Concat that joined them."""
    if vector.size == 1:
        return [build.reshape(vector, ())]
    if joined := vector.storage.made_by("Concat"):
        return [entry for part in joined.operands for entry in _entries(build, build.reshape(part, (part.size,)))]
    return [build.op("Gather", vector, build.constant(position, "int64")) for position in range(vector.size)]


def _base_and_offset(number: Value) -> tuple[Value | None, int]:
    """An integer as a computed value plus a constant."""
    if number.constant is not None:
        return None, number.constant.item()
    op = number.storage.producer
    if op and op.type == "Cast" and op.operands[0].dtype.kind == "i":
        return _base_and_offset(op.operands[0])
    if op and op.type in ("Add", "Sub"):
        (left, left_offset), (right, right_offset) = map(_base_and_offset, op.operands)
        if right is None:
            return left, left_offset + (right_offset if op.type == "Add" else -right_offset)
        if left is None and op.type == "Add":
            return right, left_offset + right_offset
    return number.storage, 0


def _window(build: Builder, op_type: str, start: Value, end: Value, step: int) -> Value:
    """The integers from `start` to `end`, where the data may move both ends but not change their distance."""
    (base, first), (end_base, last) = _base_and_offset(start), _base_and_offset(end)
    if base is not end_base or start.dtype.kind != "i":
        raise build.refuse(op_type, support.DATA_DEPENDENT_SHAPE)
    return build.op("Add", start, build.constant(np.arange(0, last - first, step), start.dtype))


@rewrites("Range")
def _range(build: Builder, call: Call) -> list[Value]:
    step, (start, end) = known(build, call, 2).item(), call.inputs[:2]
    if start.constant is not None and end.constant is not None:
        return unchanged(build, call)
    return [_window(build, call.type, build.reshape(start, ()), end, step)]


@rewrites("Slice")
def _slice(build: Builder, call: Call) -> list[Value]:
    """A window that moves with the data is a gather. TensorRT's parser wants the axes whenever there are steps."""
    data, starts, ends = call.inputs[:3]
    axes = known(build, call, 3) if call.optional(3) else np.arange(starts.size)
    steps = known(build, call, 4) if call.optional(4) else np.ones(starts.size)
    if starts.constant is not None and ends.constant is not None:
        settings = [build.constant(setting, "int64") for setting in (starts.constant, ends.constant, axes, steps)]
        return [build.op(call.type, data, *settings)]
    for start, end, axis, step in zip(_entries(build, starts), _entries(build, ends), axes, steps, strict=True):
        if start.constant is not None and end.constant is not None:
            settings = [build.constant([setting], "int64") for setting in (start.constant, end.constant, axis, step)]
            data = build.op(call.type, data, *settings)
            continue
        indices, zero = _window(build, call.type, start, end, int(step)), build.constant(0, start.dtype)
        # Ends of two signs would give another shape.
        same_side = build.op("Not", build.op("Xor", build.op("Less", start, zero), build.op("Less", end, zero)))
        build.check(same_side, f"an index of Slice in {support.describe_module(build.module)} is out of range")
        indices = guards.safe_indices(build, call.type, indices, [data.shape[axis]])
        data = build.op("Gather", data, indices, axis=int(axis))
    return [data]


@rewrites("OneHot")
def _one_hot(build: Builder, call: Call) -> list[Value]:
    indices, depth = build.cast(call.inputs[0], "int64"), int(known(build, call, 1).item())
    axis = call.attributes.get("axis", -1) % (len(indices.shape) + 1)
    indices = build.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = np.arange(depth).reshape(-1, *[1] * (len(indices.shape) - 1 - axis))
    hot = build.op("Or", *(build.op("Equal", indices, build.constant(ids)) for ids in (classes, classes - depth)))
    return emit(build, Call("Where", [hot, *reversed(_entries(build, call.inputs[2]))]))


@rewrites("Gather", "GatherElements")
def _gather(build: Builder, call: Call) -> list[Value]:
    data, indices = call.inputs
    indices = guards.safe_indices(build, call.type, indices, [data.shape[call.attributes.get("axis", 0)]])
    return [build.op(call.type, data, indices, **call.attributes)]


@rewrites("GatherND")
def _gather_nd(build: Builder, call: Call) -> list[Value]:
    data, indices = call.inputs[0], build.cast(call.inputs[1], "int64")
    extents = data.shape[call.attributes.get("batch_dims", 0) :][: indices.shape[-1]]
    return [build.op(call.type, data, guards.safe_indices(build, call.type, indices, extents), **call.attributes)]


@rewrites("ScatterND")
def _scatter_nd(build: Builder, call: Call) -> list[Value]:
    data, indices, updates = call.inputs
    extents = data.shape[: indices.shape[-1]]
    indices = guards.safe_indices(build, call.type, build.cast(indices, "int64"), extents)
    reduction = call.attributes.get("reduction", "none")
    if reduction == "none":
        return [build.op(call.type, data, indices, updates)]
    if len(extents) > 1:
        strides = build.constant([math.prod(extents[axis + 1 :]) for axis in range(len(extents))], "int64")
        indices = build.op("ReduceSum", build.op("Mul", indices, strides), build.constant([-1], "int64"))
    return [_reduce_into_rows(build, data, indices, updates, reduction)]


@rewrites("ScatterElements")
def _scatter_elements(build: Builder, call: Call) -> list[Value]:
    data, indices, updates = call.inputs
    axis, reduction = call.attributes.get("axis", 0) % len(data.shape), call.attributes.get("reduction", "none")
    indices = guards.safe_indices(build, call.type, indices, [data.shape[axis]])
    # TensorRT refuses more updates along the axis than the data has places.
    if reduction == "none" and indices.shape[axis] <= data.shape[axis]:
        return [build.op(call.type, data, indices, updates, axis=axis)]
    # An index broadcast over the trailing axes moves whole rows, and is never expanded.
    row_axes = len(data.shape)
    if broadcast := indices.made_by("Expand"):
        source = broadcast.operands[0]
        source_shape = (1,) * (len(data.shape) - len(source.shape)) + source.shape
        while (
            row_axes > axis + 1
            and source_shape[row_axes - 1] == 1
            and updates.shape[row_axes - 1] == data.shape[row_axes - 1]
        ):
            row_axes -= 1
        indices = build.expand(build.reshape(source, source_shape[:row_axes]), updates.shape[:row_axes])
    rows = build.cast(indices, "int64")
    if row_axes > 1:
        strides = [math.prod(data.shape[position + 1 : row_axes]) for position in range(row_axes)]
        rows = build.op("Mul", rows, build.constant(strides[axis], "int64"))
        for position, grid in enumerate(np.indices(indices.shape, sparse=True)):
            if position != axis:
                rows = build.op("Add", rows, build.constant(grid * strides[position], "int64"))
    return [_reduce_into_rows(build, data, rows, updates, reduction)]


@rewrites("TensorScatter")
def _write_cache(build: Builder, call: Call) -> list[Value]:
    cache, update, starts = call.inputs[0], call.inputs[1], call.optional(2)
    axis = call.attributes.get("axis", -2) % len(cache.shape)
    places = build.constant(np.arange(update.shape[axis]).reshape(-1, *[1] * (len(cache.shape) - 1 - axis)))
    if starts:
        places = build.op("Add", places, build.reshape(starts, (starts.size, *[1] * (len(cache.shape) - 1))))
    if call.attributes.get("mode") == "circular":
        places = build.op("Mod", places, build.constant(cache.shape[axis], "int64"))
    places = guards.safe_indices(build, call.type, places, [cache.shape[axis]])
    return emit(build, Call("ScatterElements", [cache, build.expand(places, update.shape), update], {"axis": axis}))


def _reduce_into_rows(build: Builder, data: Value, rows: Value, updates: Value, reduction: str) -> Value:
    """The scatter kernel's form: `data[rows[i]] = reduction(data[rows[i]], updates[i])` on matrices."""
    if reduction not in ("none", "add", "max", "min", "mul"):
        raise build.refuse("Scatter", f"has the reduction '{reduction}'; write it with add, max, min or mul")
    if updates.size == 0:
        return data
    width = updates.size // rows.size
    dtype = "float32" if data.dtype == "float16" else data.dtype
    table = build.op(
        "ScatterND",
        build.reshape(build.cast(data, dtype), (data.size // width, width)),
        build.reshape(rows, (rows.size, 1)),
        build.reshape(build.cast(updates, dtype), (rows.size, width)),
        **({} if reduction == "none" else {"reduction": reduction}),
    )
    return build.cast(build.reshape(table, data.shape), data.dtype)
