"""ONNX operators in PyTorch, in the forms that export leaves: static shapes, and indices already in range."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from edgerun.backends.torch_node import Node, Operator
from edgerun.backends.torch_windows import WINDOW_OPERATORS, pad

_DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
}


def _plain(function: Callable[..., Tensor]) -> Operator:
    return lambda node, *inputs: function(*inputs)


def _widened(x: Tensor) -> Tensor:
    """Sums of FP16 values are made in FP32."""
    return x.float() if x.dtype == torch.float16 else x


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda node, *inputs: reduce(function, inputs)


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Operator:
    def apply(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
        chosen = node.setting(1) or ([] if node.get("noop_with_empty_axes") else range(x.dim()))
        # A leading axis of one keeps the list from being empty, which torch reads as all axes.
        return (
            function(_widened(x)[None], [0, *(axis % x.dim() + 1 for axis in chosen)]).to(x.dtype).reshape(node.shape)
        )

    return apply


def _product(x: Tensor, axes: list[int]) -> Tensor:
    return reduce(lambda partial, axis: partial.prod(axis, keepdim=True), axes, x)


def _arg_extreme(function: Callable[..., Tensor]) -> Operator:
    return lambda node, x: function(x, node.get("axis", 0)).reshape(node.shape)


def _top_k(node: Node, x: Tensor, k: Tensor) -> Sequence[Tensor]:
    # A stable sort, since ONNX gives a tie to the lower index and torch.topk does not.
    axis = node.get("axis", -1)
    ranked = torch.sort(x, dim=axis, descending=bool(node.get("largest", 1)), stable=True)
    return [part.narrow(axis, 0, node.shape[axis]) for part in ranked]


def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b, alpha = a.T if node.get("transA") else a, b.T if node.get("transB") else b, node.get("alpha", 1)
    return a @ b * alpha if c is None else torch.addmm(c, a, b, beta=node.get("beta", 1), alpha=alpha)


def _layer_norm(node: Node, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
    shape, epsilon = x.shape[node.get("axis", -1) :], node.get("epsilon", 1e-5)
    if gain.shape == shape and (bias is None or bias.shape == shape):
        return functional.layer_norm(x, shape, gain, bias, epsilon)
    return functional.layer_norm(x, shape, eps=epsilon) * gain + (0 if bias is None else bias)


def _lp_normalise(node: Node, x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, node.get("p", 2), node.get("axis", -1), keepdim=True)
    return torch.where(norm == 0, 0, x / norm)


def _local_response_norm(node: Node, x: Tensor) -> Tensor:
    size = node.get("size")
    squares = pad(_widened(x).square(), {1: ((size - 1) // 2, size // 2)}).unfold(1, size, 1).sum(-1)
    scaled: Tensor = x / (node.get("bias", 1.0) + node.get("alpha", 1e-4) / size * squares) ** node.get("beta", 0.75)
    return scaled.to(x.dtype)


def _quantisation_scale(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    return (
        scale.reshape(-1, *[1] * (x.dim() - 1 - node.get("axis", 1) % x.dim()))
        if scale.numel() > 1
        else scale.reshape(())
    )


# Moving data


def _slice(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    starts = node.setting(1)
    for start, axis, step in zip(
        starts, node.setting(3, range(len(starts))), node.setting(4, [1] * len(starts)), strict=True
    ):
        extent, count = x.shape[axis], node.shape[axis]
        first = min(max(start + extent if start < 0 else start, 0), extent - 1)
        if step < 0:
            x, first, step = x.flip(axis), extent - 1 - first, -step
        x = x[(slice(None),) * (axis % x.dim()) + (slice(first, first + (count - 1) * step + 1, step),)]
    return x


def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(node.get("axis", 0), indices.reshape(-1)).reshape(node.shape)


def _gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    batch_axes = node.get("batch_dims", 0)
    batches = [
        torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (indices.dim() - 2 - axis))
        for axis in range(batch_axes)
    ]
    return x[(*batches, *indices.unbind(-1))]


def _scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    reduction = node.get("reduction", "none")
    if reduction == "none":
        return x.index_put(indices.unbind(-1), updates)
    name = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction]
    return x.scatter_reduce(0, indices.expand_as(updates), updates, name)


def _prefix_sum(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    along = node.setting(1)
    sums = (x.flip(along) if node.get("reverse") else x).cumsum(along, dtype=x.dtype)
    if node.get("exclusive"):
        sums = pad(sums, {along: (1, -1)})
    return sums.flip(along) if node.get("reverse") else sums


def _depth_to_space(node: Node, x: Tensor) -> Tensor:
    size = node.get("blocksize")
    if node.get("mode", "DCR") == "DCR":
        x = x.unflatten(1, (size * size, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, size)


def _space_to_depth(node: Node, x: Tensor) -> Tensor:
    size = node.get("blocksize")
    blocks: Tensor = functional.pixel_unshuffle(x, size).unflatten(1, (-1, size * size))
    return blocks.transpose(1, 2).flatten(1, 2)


def _trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    offset = node.setting(1, 0)
    return (torch.triu if node.get("upper", 1) else torch.tril)(x, offset[0] if isinstance(offset, list) else offset)


def _is_infinite(node: Node, x: Tensor) -> Tensor:
    return (x.isposinf() & bool(node.get("detect_positive", 1))) | (x.isneginf() & bool(node.get("detect_negative", 1)))


def _clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else x.clamp(low, high)


_SAME_NAME = "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Greater IsNaN Less Log MatMul Mul"
_SAME_NAME += " Neg Pow Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"

OPERATORS: dict[str, Operator] = {
    **WINDOW_OPERATORS,
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **{name: _plain(getattr(torch, f"logical_{name.lower()}")) for name in ("And", "Not", "Or", "Xor")},
    **{name: _plain(getattr(functional, name.lower())) for name in ("HardSwish", "Softplus", "Softsign")},
    "ArgMax": _arg_extreme(torch.argmax),
    "ArgMin": _arg_extreme(torch.argmin),
    "Cast": lambda node, x: x.to(_DTYPES[node.get("to")]),
    "Celu": lambda node, x: functional.celu(x, node.get("alpha", 1.0)),
    "Clip": _clip,
    "Concat": lambda node, *parts: torch.cat(parts, node.get("axis")),
    "CumSum": _prefix_sum,
    "DepthToSpace": _depth_to_space,
    "DequantizeLinear": lambda node, x, scale, zero=None: x.to(scale.dtype) * _quantisation_scale(node, x, scale),
    "Div": lambda node, a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Einsum": lambda node, *operands: torch.einsum(node.get("equation"), *operands),
    "Elu": lambda node, x: functional.elu(x, node.get("alpha", 1.0)),
    "Equal": _plain(torch.eq),
    "Expand": lambda node, x, shape: x.expand(node.shape),
    "Gather": _gather,
    "GatherElements": lambda node, x, indices: x.gather(node.get("axis", 0), indices.long()),
    "GatherND": _gather_nd,
    "Gelu": lambda node, x: functional.gelu(x, approximate=node.get("approximate", "none")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda node, x: x.flatten(2).mean(2).reshape(node.shape),
    "GlobalMaxPool": lambda node, x: x.flatten(2).amax(2).reshape(node.shape),
    "GreaterOrEqual": _plain(torch.ge),
    "HardSigmoid": lambda node, x: (node.get("alpha", 0.2) * x + node.get("beta", 0.5)).clamp(0, 1),
    "Identity": lambda node, x: x,
    "InstanceNormalization": lambda node, x, gain, bias: functional.group_norm(
        x, x.shape[1], gain, bias, node.get("epsilon", 1e-5)
    ),
    "IsInf": _is_infinite,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda node, x: functional.leaky_relu(x, node.get("alpha", 0.01)),
    "LessOrEqual": _plain(torch.le),
    "LogSoftmax": lambda node, x: _widened(x).log_softmax(node.get("axis", -1)).to(x.dtype),
    "LpNormalization": _lp_normalise,
    "Max": _variadic(torch.maximum),
    "Mean": lambda node, *inputs: reduce(torch.add, inputs) / len(inputs),
    "Min": _variadic(torch.minimum),
    "Mod": lambda node, a, b: torch.fmod(a, b) if node.get("fmod") else torch.remainder(a, b),
    "PRelu": lambda node, x, slope: torch.where(x < 0, x * slope, x),
    "QuantizeLinear": lambda node, x, scale, zero=None: (
        (x / _quantisation_scale(node, x, scale)).round().clamp(-128, 127).to(torch.int8)
    ),
    "ReduceL1": _reduction(lambda x, axes: x.abs().sum(axes)),
    "ReduceL2": _reduction(lambda x, axes: x.square().sum(axes).sqrt()),
    "ReduceLogSum": _reduction(lambda x, axes: x.sum(axes).log()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, axes: x.square().sum(axes)),
    "Reshape": lambda node, x, shape: x.reshape(node.shape),
    "ScatterElements": lambda node, x, indices, updates: x.scatter(node.get("axis", 0), indices.long(), updates),
    "ScatterND": _scatter_nd,
    "Selu": lambda node, x: (
        node.get("gamma", 1.05070102214813) * functional.elu(x, node.get("alpha", 1.67326319217681))
    ),
    "Slice": _slice,
    "Softmax": lambda node, x: x.softmax(node.get("axis", -1)),
    "SpaceToDepth": _space_to_depth,
    "Split": lambda node, x, sizes=None: x.split(
        [shape[node.get("axis", 0)] for shape in node.shapes], node.get("axis", 0)
    ),
    "Sum": _variadic(torch.add),
    "ThresholdedRelu": lambda node, x: torch.where(x > node.get("alpha", 1.0), x, 0),
    "Tile": lambda node, x, repeats: x.repeat(node.setting(1)),
    "TopK": _top_k,
    "Transpose": lambda node, x: x.permute(list(node.get("perm", reversed(range(x.dim()))))),
    "Trilu": _trilu,
}
