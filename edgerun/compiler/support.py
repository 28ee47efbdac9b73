"""What a stage may hold: the operators and types that TensorRT 10.3 builds and captures.

An Orin has no other engine to fall back on, so export refuses the rest.
"""

import numpy as np

from edgerun.compiler.program import Op
from edgerun.errors import ExportError

MAX_TOP_K = 3840
MAX_RANK = 8

_FLOATS = frozenset({"float32", "float16"})
_NUMBERS = _FLOATS | {"int32", "int64"}
_ANY = _NUMBERS | {"bool"}

_GROUPS = {
    _FLOATS: """Acos Acosh Asin Asinh Atan Atanh AveragePool Ceil Celu Clip Conv ConvTranspose Cos Cosh Einsum Elu Erf
        Exp Floor Gelu Gemm GlobalAveragePool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization
        IsInf IsNaN LRN LayerNormalization LeakyRelu Log LogSoftmax LpNormalization MatMul MaxPool Mean PRelu Pow
        Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSumSquare Relu Resize Round Selu
        Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh ThresholdedRelu""",
    _NUMBERS: """Abs Add ArgMax ArgMin CumSum DepthToSpace Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min
        Mod Mul Neg Pad ReduceMax ReduceMin ReduceProd ReduceSum ScatterElements ScatterND Sign SpaceToDepth Sub Sum
        TopK Where""",
    _ANY: "Concat Expand Gather GatherElements GatherND Identity Reshape Slice Split Tile Transpose Trilu",
    _ANY | {"uint8"}: "Cast",
    frozenset({"bool"}): "And Not Or Xor",
    _FLOATS | {"int8"}: "QuantizeLinear DequantizeLinear",
}
OPERATOR_TYPES = {name: types for types, names in _GROUPS.items() for name in names.split()}

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
DATA_DEPENDENT_SHAPE = (
    "has a shape that depends on the data; keep shapes fixed with a mask and `where`, or use edgerun.nn.pruned"
)
_REMEDIES = {
    **dict.fromkeys(["Compress", "NonZero", "Unique"], DATA_DEPENDENT_SHAPE),
    **dict.fromkeys(RANDOM, "draws random numbers; pass the noise in as an input"),
    **dict.fromkeys(
        ["ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"],
        "is a form of quantisation that TensorRT lacks; export the float model, or quantise it to symmetric Q/DQ pairs",
    ),
    "BitShift": "is not in TensorRT; multiply or divide by a power of two",
    "NonMaxSuppression": "has a shape that depends on the data; return the top k boxes and a mask",
}
# Operands that must be known at export, beyond those that decide a shape.
_CONSTANT_OPERANDS = {
    "InstanceNormalization": (1, 2),
    "Trilu": (1,),
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (1, 2),
}
_RESIZED_AXES = {"linear": 3, "cubic": 2}
_ATTRIBUTE_VALUES: dict[str, dict[str, tuple[object, ...]]] = {
    "ArgMax": {"select_last_index": (0,)},
    "ArgMin": {"select_last_index": (0,)},
    "AveragePool": {"dilations": ([1], [1, 1], [1, 1, 1])},
    "MaxPool": {"dilations": ([1], [1, 1], [1, 1, 1])},
    "Resize": {
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
        "exclude_outside": (0,),
    },
}


def refusal(op_type: str, module: str, node: str, reason: str) -> ExportError:
    return ExportError(f"{op_type} in {describe_module(module)} {reason}" + (f" (at {node})" if node else ""))


def describe_module(module: str) -> str:
    return f"module '{module}'" if module else "the top-level module"


def data_type(op: Op) -> np.dtype[np.generic]:
    """The type that an operator computes in."""
    return op.operands[1 if op.type == "Where" else 0].dtype


def is_listed(op_type: str) -> bool:
    """Whether it runs as it is, or has a refusal of its own."""
    return op_type in OPERATOR_TYPES or op_type in _REMEDIES


def check_operator(op: Op) -> None:
    if op.type not in OPERATOR_TYPES:
        remedy = "is not among the operators that edgerun runs on TensorRT 10.3; write it with simpler operators"
        raise refusal(op.type, op.module, op.node, _REMEDIES.get(op.type, remedy))


def check_for_tensorrt(op: Op, ports: set[object]) -> None:
    """Check an operator of a finished stage, whose inputs and outputs are `ports`."""
    if reason := _unsupported_type(op, ports) or _unsupported_form(op):
        raise refusal(op.type, op.module, op.node, reason)


def _unsupported_type(op: Op, ports: set[object]) -> str | None:
    allowed = OPERATOR_TYPES[op.type]
    if "int8" in allowed:
        zero_point = op.inputs[2].constant if len(op.inputs) > 2 and op.inputs[2] else 0
        if {op.operands[0].dtype.name, op.outputs[0].dtype.name} - allowed or np.any(np.asarray(zero_point)):
            return "is not symmetric INT8, which TensorRT needs; quantise to int8 with zero points of 0"
        return None
    for dtype in [data_type(op), *([op.outputs[0].dtype] if op.type == "Cast" else [])]:
        if dtype.name not in allowed:
            return f"works on {dtype}, which TensorRT 10.3 lacks for it; use {' or '.join(sorted(allowed & _ANY))}"
    if any(value.dtype == "uint8" and value not in ports for value in [*op.operands, *op.outputs]):
        return "makes a uint8 value inside the model, and TensorRT has uint8 only at inputs and outputs; use int32"
    return None


def _unsupported_form(op: Op) -> str | None:
    for position in _CONSTANT_OPERANDS.get(op.type, ()):
        if position < len(op.inputs) and (value := op.inputs[position]) and value.constant is None:
            return f"needs a constant as operand {position}"
    for name, values in _ATTRIBUTE_VALUES.get(op.type, {}).items():
        if op.attributes.get(name, values[0]) not in values:
            return f"has {name}={op.attributes[name]}, which edgerun does not run on TensorRT; use {values[0]}"
    if any(len(value.shape) > MAX_RANK for value in [*op.operands, *op.outputs]):
        return f"has more than {MAX_RANK} axes, TensorRT's limit; merge some with a reshape"
    if op.type == "TopK" and (k := op.outputs[0].shape[op.attributes.get("axis", -1)]) > MAX_TOP_K:
        return f"ranks {k} entries, over TensorRT's limit of {MAX_TOP_K}; use a threshold and edgerun.nn.pruned"
    if op.type == "MaxPool" and len(op.outputs) > 1:
        return "returns indices, which TensorRT 10.3 lacks; compare the input with the pooled values"
    if op.type == "LayerNormalization" and len(op.outputs) > 1:
        return "returns its mean and deviation, which TensorRT lacks; compute them with ReduceMean"
    if op.type == "GridSample" and len(op.operands[0].shape) != 4:
        return "samples a volume, and TensorRT 10.3 samples images only; fold the depth into the batch"
    if op.type == "Resize" and (free := _RESIZED_AXES.get(op.attributes.get("mode", "nearest"))):
        before, after = op.operands[0].shape, op.outputs[0].shape
        if before[:-free] != after[:-free]:
            return f"interpolates before the last {free} axes, which TensorRT lacks; transpose those axes to the end"
    return None
