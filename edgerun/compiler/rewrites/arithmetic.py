"""Arithmetic in the forms that TensorRT 10.3's parser reads rightly."""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from edgerun.compiler import guards, onnx_nodes
from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Op, Value
from edgerun.compiler.rewrites.table import Call, known, rewrites, unchanged


@rewrites("Clip", "Relu")
def _clip(build: Builder, call: Call) -> list[Value]:
    data = call.inputs[0]
    if data.dtype.kind == "f":
        return unchanged(build, call)
    low = build.constant(0, data.dtype) if call.type == "Relu" else call.optional(1)
    for op_type, limit in (("Max", low), ("Min", call.optional(2))):
        data = build.op(op_type, data, limit) if limit else data
    return [data]


@rewrites("Where")
def _where(build: Builder, call: Call) -> list[Value]:
    condition = call.inputs[0].constant
    if condition is None or condition.any() != condition.all():
        return unchanged(build, call)
    shape = np.broadcast_shapes(*(value.shape for value in call.inputs))
    return [build.expand(call.inputs[1 if condition.all() else 2], shape)]


@rewrites("Pow")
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


@rewrites("ArgMax", "ArgMin", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax", "TopK")
def _along_an_axis(build: Builder, call: Call) -> list[Value]:
    """TensorRT wants two axes or more for these."""
    data, *rest = call.inputs
    if len(data.shape) != 1:
        return unchanged(build, call)
    row = replace(call, inputs=[build.reshape(data, (1, data.size)), *rest], attributes={**call.attributes, "axis": 1})
    return [build.reshape(output, output.shape[1:]) for output in unchanged(build, row)]


@rewrites("MatMul")
def _matrix_product(build: Builder, call: Call) -> list[Value]:
    """A vector goes in as a matrix, since TensorRT's parser mishandles one beside a batch."""
    left, right = call.inputs
    is_row, is_column = len(left.shape) == 1, len(right.shape) == 1
    left = build.reshape(left, (1, left.size)) if is_row else left
    product = build.op("MatMul", left, build.reshape(right, (right.size, 1)) if is_column else right)
    *batch, rows, columns = product.shape
    return [build.reshape(product, [*batch, *[rows] * (not is_row), *[columns] * (not is_column)])]


@rewrites("Mish")
def _mish(build: Builder, call: Call) -> list[Value]:
    return [build.op("Mul", call.inputs[0], build.op("Tanh", build.op("Softplus", call.inputs[0])))]


@rewrites("Div", "Mod")
def _divide(build: Builder, call: Call) -> list[Value]:
    divisor = guards.safe_divisor(build, call.type, call.inputs[1])
    return [build.op(call.type, call.inputs[0], divisor, **call.attributes)]


@rewrites("DequantizeLinear")
def _dequantise(build: Builder, call: Call) -> list[Value]:
    # TensorRT takes a bias as floats and quantises it itself.
    if call.inputs[0].dtype == "int32" and all(value is None or value.constant is not None for value in call.inputs):
        return [build.constant(onnx_nodes.evaluate(Op(call.type, call.inputs, call.attributes, [], ""), 1)[0])]
    return unchanged(build, call)


@rewrites("CumSum")
def _prefix_sum(build: Builder, call: Call) -> list[Value]:
    """Always along the middle of three axes, which is the kernel's form."""
    data = call.inputs[0]
    axis = known(build, call, 1).item() % len(data.shape)
    shape = (math.prod(data.shape[:axis]), data.shape[axis], math.prod(data.shape[axis + 1 :]))
    lines = build.reshape(build.cast(data, "float32") if data.dtype == "float16" else data, shape)
    sums = build.op("CumSum", lines, build.constant(1, "int64"), **call.attributes)
    return [build.cast(build.reshape(sums, data.shape), data.dtype)]


@rewrites("Conv")
def _convolution(build: Builder, call: Call) -> list[Value]:
    """Beside constant weights, the parser wants a constant bias."""
    bias = call.optional(2)
    if bias is None or bias.constant is not None or call.inputs[1].constant is None:
        return unchanged(build, call)
    product = build.op(call.type, *call.inputs[:2], **call.attributes)
    return [build.op("Add", product, build.reshape(bias, (bias.size, *[1] * (len(product.shape) - 2))))]


@rewrites("ReduceLogSumExp")
def _log_sum_exp(build: Builder, call: Call) -> list[Value]:
    """The parser ignores its axes, and lets the exponentials overflow."""
    original, *axes = call.inputs
    data = build.cast(original, "float32") if original.dtype == "float16" else original
    peak = build.op("ReduceMax", data, *axes, **{**call.attributes, "keepdims": 1})
    peak = build.op("Where", build.op("IsInf", peak), build.constant(0, data.dtype), peak)
    total = build.op("ReduceSum", build.op("Exp", build.op("Sub", data, peak)), *axes, **call.attributes)
    return [build.cast(build.op("Add", build.op("Log", total), build.reshape(peak, total.shape)), original.dtype)]


# The parser gives these four FP32 constants, or their bits, even where the operands are FP16.


@rewrites("Gemm")
def _gemm(build: Builder, call: Call) -> list[Value]:
    left, right, bias = call.inputs[0], call.inputs[1], call.optional(2)
    attributes = dict(call.attributes)
    alpha, beta = attributes.pop("alpha", 1), attributes.pop("beta", 1)
    if alpha != 1:
        right = build.op("Mul", right, build.constant(alpha, right.dtype))
    if bias and beta != 1:
        bias = build.op("Mul", bias, build.constant(beta, bias.dtype)) if beta else None
    return [build.op(call.type, left, right, *[bias] if bias else [], **attributes)]


@rewrites("Celu")
def _celu(build: Builder, call: Call) -> list[Value]:
    data = call.inputs[0]
    zero, one, alpha = (build.constant(number, data.dtype) for number in (0, 1, call.attributes.get("alpha", 1)))
    decay = build.op("Exp", build.op("Div", build.op("Min", data, zero), alpha))
    return [build.op("Add", build.op("Relu", data), build.op("Mul", alpha, build.op("Sub", decay, one)))]


@rewrites("Mean")
def _mean(build: Builder, call: Call) -> list[Value]:
    return [build.op("Div", build.op("Sum", *call.inputs), build.constant(len(call.inputs), call.inputs[0].dtype))]


@rewrites("IsInf")
def _is_infinite(build: Builder, call: Call) -> list[Value]:
    data = call.inputs[0]
    ends = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if call.attributes.get(name, 1)]
    if len(ends) == 1:
        return [build.op("Equal", data, build.constant(ends[0] * math.inf, data.dtype))]
    return [build.op(call.type, data) if ends else build.expand(build.constant(False), data.shape)]
