"""Operators that make, retype, reshape or pad a tensor."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from edgerun.compiler import onnx_nodes, support
from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Op, Value
from edgerun.compiler.rewrites.table import Call, emit, known, rewrites, unchanged


@rewrites("Identity", "Dropout")
def _identity(build: Builder, call: Call) -> list[Any]:
    if call.optional(2) and known(build, call, 2):
        raise build.refuse(call.type, "is in training mode; export the model in evaluation mode")
    if call.output_count == 1:
        return [call.inputs[0]]
    return [call.inputs[0], build.expand(build.constant(True), call.inputs[0].shape)]


@rewrites("Constant")
def _constant(build: Builder, call: Call) -> list[Value]:
    ((name, data),) = call.attributes.items()
    dtypes = {"value_float": "float32", "value_int": "int64"}
    return [build.constant(data, dtypes.get(name.removesuffix("s")))]


@rewrites("Shape", "Size")
def _shape(build: Builder, call: Call) -> list[Value]:
    shape = call.inputs[0].shape[call.attributes.get("start") : call.attributes.get("end")]
    return [build.constant(shape if call.type == "Shape" else math.prod(shape), "int64")]


@rewrites("Cast", "CastLike")
def _cast(build: Builder, call: Call) -> list[Value]:
    like = call.optional(1)
    return [build.cast(call.inputs[0], like.dtype if like else helper.tensor_dtype_to_np_dtype(call.attributes["to"]))]


@rewrites("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(build: Builder, call: Call) -> list[Value]:
    if call.optional(1):
        known(build, call, 1)
    outputs = onnx_nodes.infer_outputs(Op(call.type, call.inputs, call.attributes, [], build.module), 1)
    if outputs is None:
        raise build.refuse(call.type, support.DATA_DEPENDENT_SHAPE)
    return [build.reshape(call.inputs[0], outputs[0].shape)]


@rewrites("Expand")
def _expand(build: Builder, call: Call) -> list[Value]:
    return [build.expand(call.inputs[0], known(build, call, 1).tolist())]


@rewrites("ConstantOfShape")
def _constant_of_shape(build: Builder, call: Call) -> list[Value]:
    fill = build.constant(np.reshape(call.attributes.get("value", np.float32(0)), ()))
    return [build.expand(fill, known(build, call, 0).tolist())]


@rewrites("Concat")
def _concat(build: Builder, call: Call) -> list[Value]:
    parts = [part for part in call.inputs if part.size] or call.inputs
    return parts if len(parts) == 1 else unchanged(build, replace(call, inputs=parts))


@rewrites("EyeLike")
def _eye(build: Builder, call: Call) -> list[Value]:
    like, onnx_type = call.inputs[0], call.attributes.get("dtype")
    dtype = helper.tensor_dtype_to_np_dtype(onnx_type) if onnx_type else like.dtype
    return [build.constant(np.eye(like.shape[0], like.shape[1], call.attributes.get("k", 0)), dtype)]


@rewrites("Pad")
def _pad(build: Builder, call: Call) -> list[Value]:
    """TensorRT's parser refuses negative amounts, so those crop first. Wrapping is a gather."""
    data, mode = call.inputs[0], call.attributes.get("mode", "constant")
    rank = len(data.shape)
    amounts = np.zeros((2, rank), np.int64)
    amounts[:, known(build, call, 3) if call.optional(3) else slice(None)] = known(build, call, 1).reshape(2, -1)
    if (amounts < 0).any():
        crops = np.minimum(amounts, 0)
        if (data.shape + crops.sum(0) < 1).any():
            raise build.refuse(call.type, "crops a whole axis; slice and pad apart")
        bounds = [build.constant(-crops[0]), build.constant(data.shape + crops[1])]
        data, amounts = emit(build, Call("Slice", [data, *bounds]))[0], amounts - crops
    if mode == "wrap":
        for axis in np.flatnonzero(amounts.any(0)).tolist():
            extent, (before, after) = data.shape[axis], amounts[:, axis]
            data = build.op("Gather", data, build.constant(np.arange(-before, extent + after) % extent), axis=axis)
    elif amounts.any():
        fill = call.optional(2)
        fills = [build.reshape(fill, ())] if fill and fill.size else []
        data = build.op(call.type, data, build.constant(amounts.reshape(-1)), *fills, **call.attributes)
    return [data]
