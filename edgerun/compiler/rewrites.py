"""Brings each ONNX operator into the form that every engine runs. Most pass through unchanged."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import helper

from edgerun import markers
from edgerun.compiler import guards, onnx_nodes, support
from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Op, Value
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
    attributes: dict[str, Any]
    output_count: int
    first_input_has_other_readers: bool = True

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None


Rewrite = Callable[[Builder, Call], list[Any]]
_REWRITES: dict[str, Rewrite] = {}


def emit(build: Builder, call: Call) -> list[Any]:
    data = call.optional(1 if call.type == "Where" else 0)
    if isinstance(data, Value) and (carrier := _carrier_type(call.type, data)):
        return _emit_in_type(build, call, data.dtype, carrier)
    return _REWRITES.get(call.type, _unchanged)(build, call)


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


def _rewrites(*op_types: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        _REWRITES.update(dict.fromkeys(op_types, rewrite))
        return rewrite

    return register


def _unchanged(build: Builder, call: Call) -> list[Value]:
    if any(isinstance(value, list) for value in call.inputs):
        raise build.refuse(call.type, "works on a sequence; use tensors of a fixed shape")
    return build.emit(call.type, call.inputs, call.attributes, call.output_count)


def _known(build: Builder, call: Call, position: int) -> Array:
    value: Value = call.inputs[position]
    if value.constant is None:
        raise build.refuse(call.type, support.DATA_DEPENDENT_SHAPE)
    return value.constant


# Shapes and types


@_rewrites("Identity", "Dropout")
def _identity(build: Builder, call: Call) -> list[Any]:
    if call.optional(2) and _known(build, call, 2):
        raise build.refuse(call.type, "is in training mode; export the model in evaluation mode")
    if call.output_count == 1:
        return [call.inputs[0]]
    return [call.inputs[0], build.expand(build.constant(True), call.inputs[0].shape)]


@_rewrites("Constant")
def _constant(build: Builder, call: Call) -> list[Value]:
    ((name, data),) = call.attributes.items()
    dtypes = {"value_float": "float32", "value_int": "int64"}
    return [build.constant(data, dtypes.get(name.removesuffix("s")))]


@_rewrites("Shape", "Size")
def _shape(build: Builder, call: Call) -> list[Value]:
    shape = call.inputs[0].shape[call.attributes.get("start") : call.attributes.get("end")]
    return [build.constant(shape if call.type == "Shape" else math.prod(shape), "int64")]


@_rewrites("Cast", "CastLike")
def _cast(build: Builder, call: Call) -> list[Value]:
    like = call.optional(1)
    return [build.cast(call.inputs[0], like.dtype if like else helper.tensor_dtype_to_np_dtype(call.attributes["to"]))]


@_rewrites("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(build: Builder, call: Call) -> list[Value]:
    if call.optional(1):
        _known(build, call, 1)
    outputs = onnx_nodes.infer_outputs(Op(call.type, call.inputs, call.attributes, [], build.module), 1)
    if outputs is None:
        raise build.refuse(call.type, support.DATA_DEPENDENT_SHAPE)
    return [build.reshape(call.inputs[0], outputs[0].shape)]


@_rewrites("Expand")
def _expand(build: Builder, call: Call) -> list[Value]:
    return [build.expand(call.inputs[0], _known(build, call, 1).tolist())]


@_rewrites("ConstantOfShape")
def _constant_of_shape(build: Builder, call: Call) -> list[Value]:
    fill = build.constant(np.reshape(call.attributes.get("value", np.float32(0)), ()))
    return [build.expand(fill, _known(build, call, 0).tolist())]


@_rewrites("Concat")
def _concat(build: Builder, call: Call) -> list[Value]:
    parts = [part for part in call.inputs if part.size] or call.inputs
    return parts if len(parts) == 1 else _unchanged(build, replace(call, inputs=parts))


# Sequences of a fixed length, which the PyTorch exporter makes for split and chunk


@_rewrites("SplitToSequence")
def _split_to_sequence(build: Builder, call: Call) -> list[list[Value]]:
    data, axis = call.inputs[0], call.attributes.get("axis", 0)
    sizes = _known(build, call, 1) if call.optional(1) else np.array(1)
    if sizes.ndim == 0:
        sizes = np.diff([*range(0, data.shape[axis], int(sizes)), data.shape[axis]])
    parts = emit(build, Call("Split", [data, build.constant(sizes, "int64")], {"axis": axis}, len(sizes)))
    if not call.optional(1) and not call.attributes.get("keepdims", 1):
        parts = [build.reshape(part, np.delete(part.shape, axis).tolist()) for part in parts]
    return [parts]


@_rewrites("SequenceAt")
def _sequence_at(build: Builder, call: Call) -> list[Value]:
    return [call.inputs[0][_known(build, call, 1).item()]]


# Arithmetic


@_rewrites("BatchNormalization")
def _batch_normalization(build: Builder, call: Call) -> list[Value]:
    """Folded to a scale and a shift, since a variance often does not fit FP16; into a convolution where possible."""
    if call.attributes.get("training_mode"):
        raise build.refuse(call.type, "is in training mode; export the model in evaluation mode")
    data, gain, bias, mean, variance = (build.cast(value, call.inputs[0].dtype) for value in call.inputs)
    epsilon = build.constant(call.attributes.get("epsilon", 1e-5), data.dtype)
    scale = build.op("Div", gain, build.op("Sqrt", build.op("Add", variance, epsilon)))
    shift = build.op("Sub", bias, build.op("Mul", mean, scale))

    def along_channels(value: Value, trailing_axes: int) -> Value:
        return build.reshape(value, (value.size, *[1] * trailing_axes))

    conv = data.made_by("Conv")
    if conv and conv in build.scope.block.items and not call.first_input_has_other_readers:
        source, weight, *conv_bias = conv.operands
        if all(value.constant is not None for value in (weight, shift, *conv_bias)):
            weight = build.op("Mul", weight, along_channels(scale, len(weight.shape) - 1))
            if conv_bias:
                shift = build.op("Add", build.op("Mul", conv_bias[0], scale), shift)
            return [build.op("Conv", source, weight, shift, **conv.attributes)]
    trailing_axes = len(data.shape) - 2
    scaled = build.op("Mul", data, along_channels(scale, trailing_axes))
    return [build.op("Add", scaled, along_channels(shift, trailing_axes))]


@_rewrites("Clip", "Relu")
def _clip(build: Builder, call: Call) -> list[Value]:
    data = call.inputs[0]
    if data.dtype.kind == "f":
        return _unchanged(build, call)
    low = build.constant(0, data.dtype) if call.type == "Relu" else call.optional(1)
    for op_type, limit in (("Max", low), ("Min", call.optional(2))):
        data = build.op(op_type, data, limit) if limit else data
    return [data]


@_rewrites("Where")
def _where(build: Builder, call: Call) -> list[Value]:
    condition = call.inputs[0].constant
    if condition is None or condition.any() != condition.all():
        return _unchanged(build, call)
    shape = np.broadcast_shapes(*(value.shape for value in call.inputs))
    return [build.expand(call.inputs[1 if condition.all() else 2], shape)]


@_rewrites("Pow")
def _power(build: Builder, call: Call) -> list[Value]:
    base, exponent = call.inputs
    if (
        base.dtype.kind == "i"
        and exponent.constant is not None
        and exponent.shape == ()
        and exponent.constant in (2, 3, 4)
    ):
        return [reduce(partial(build.op, "Mul"), [base] * int(exponent.constant))]
    return [build.op("Pow", base, build.cast(exponent, base.dtype) if base.dtype.kind == "f" else exponent)]


@_rewrites("ArgMax", "ArgMin", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax", "TopK")
def _along_an_axis(build: Builder, call: Call) -> list[Value]:
    """TensorRT wants two axes or more for these."""
    data, *rest = call.inputs
    if len(data.shape) != 1:
        return _unchanged(build, call)
    row = replace(call, inputs=[build.reshape(data, (1, data.size)), *rest], attributes={**call.attributes, "axis": 1})
    return [build.reshape(output, output.shape[1:]) for output in _unchanged(build, row)]


@_rewrites("MatMul")
def _matrix_product(build: Builder, call: Call) -> list[Value]:
    """A vector goes in as a matrix, since TensorRT's parser mishandles one beside a batch."""
    left, right = call.inputs
    is_row, is_column = len(left.shape) == 1, len(right.shape) == 1
    left = build.reshape(left, (1, left.size)) if is_row else left
    product = build.op("MatMul", left, build.reshape(right, (right.size, 1)) if is_column else right)
    *batch, rows, columns = product.shape
    return [build.reshape(product, [*batch, *[rows] * (not is_row), *[columns] * (not is_column)])]


@_rewrites("Mish")
def _mish(build: Builder, call: Call) -> list[Value]:
    return [build.op("Mul", call.inputs[0], build.op("Tanh", build.op("Softplus", call.inputs[0])))]


@_rewrites("Div", "Mod")
def _divide(build: Builder, call: Call) -> list[Value]:
    divisor = guards.safe_divisor(build, call.type, call.inputs[1])
    return [build.op(call.type, call.inputs[0], divisor, **call.attributes)]


@_rewrites("DequantizeLinear")
def _dequantise(build: Builder, call: Call) -> list[Value]:
    # TensorRT takes a bias as floats and quantises it itself.
    if call.inputs[0].dtype == "int32" and all(value is None or value.constant is not None for value in call.inputs):
        return [build.constant(onnx_nodes.evaluate(Op(call.type, call.inputs, call.attributes, [], ""), 1)[0])]
    return _unchanged(build, call)


@_rewrites("CumSum")
def _prefix_sum(build: Builder, call: Call) -> list[Value]:
    """Always along the middle of three axes, which is the kernel's form."""
    data = call.inputs[0]
    axis = _known(build, call, 1).item() % len(data.shape)
    shape = (math.prod(data.shape[:axis]), data.shape[axis], math.prod(data.shape[axis + 1 :]))
    lines = build.reshape(build.cast(data, "float32") if data.dtype == "float16" else data, shape)
    sums = build.op("CumSum", lines, build.constant(1, "int64"), **call.attributes)
    return [build.cast(build.reshape(sums, data.shape), data.dtype)]


# Indexing


@_rewrites("Gather", "GatherElements")
def _gather(build: Builder, call: Call) -> list[Value]:
    data, indices = call.inputs
    indices = guards.safe_indices(build, call.type, indices, [data.shape[call.attributes.get("axis", 0)]])
    return [build.op(call.type, data, indices, **call.attributes)]


@_rewrites("GatherND")
def _gather_nd(build: Builder, call: Call) -> list[Value]:
    data, indices = call.inputs
    extents = data.shape[call.attributes.get("batch_dims", 0) :][: indices.shape[-1]]
    return [build.op(call.type, data, guards.safe_indices(build, call.type, indices, extents), **call.attributes)]


@_rewrites("ScatterND")
def _scatter_nd(build: Builder, call: Call) -> list[Value]:
    data, indices, updates = call.inputs
    extents = data.shape[: indices.shape[-1]]
    indices = guards.safe_indices(build, call.type, indices, extents)
    reduction = call.attributes.get("reduction", "none")
    if reduction == "none":
        return [build.op(call.type, data, indices, updates)]
    if len(extents) > 1:
        strides = build.constant([math.prod(extents[axis + 1 :]) for axis in range(len(extents))], "int64")
        indices = build.op("ReduceSum", build.op("Mul", indices, strides), build.constant([-1], "int64"))
    return [_reduce_into_rows(build, data, indices, updates, reduction)]


@_rewrites("ScatterElements")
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


# Markers. Their first output is a token that nothing reads.


@_rewrites(markers.CHECK)
def _check(build: Builder, call: Call) -> list[Value]:
    build.check(call.inputs[0], call.attributes["message"])
    return [build.constant(True)]


@_rewrites(markers.COMPACT)
def _compact(build: Builder, call: Call) -> list[Value]:
    return [build.constant(True), *build.emit(call.type, call.inputs, {}, 3)]
