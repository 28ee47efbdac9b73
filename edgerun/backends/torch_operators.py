"""ONNX operators in PyTorch, in the forms that export leaves: static shapes, and indices already in range."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Operator = Callable[..., Tensor | Sequence[Tensor]]

_DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
}


@dataclass(frozen=True)
class Node:
    attributes: dict[str, Any]
    settings: list[Any]  # for each input, its value if it is a small constant
    shapes: list[tuple[int, ...]]  # of the outputs

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def setting(self, position: int, default: Any = None) -> Any:
        value = self.settings[position] if position < len(self.settings) else None
        return default if value is None else value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]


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


def _layer_norm(node: Node, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Sequence[Tensor]:
    shape, epsilon = x.shape[node.get("axis", -1) :], node.get("epsilon", 1e-5)
    if gain.shape == shape and (bias is None or bias.shape == shape):
        return torch.native_layer_norm(x, shape, gain, bias, epsilon)
    normal, mean, inverse_deviation = torch.native_layer_norm(x, shape, None, None, epsilon)
    return normal * gain + (0 if bias is None else bias), mean, inverse_deviation


def _lp_normalise(node: Node, x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, node.get("p", 2), node.get("axis", -1), keepdim=True)
    return torch.where(norm == 0, 0, x / norm)


def _local_response_norm(node: Node, x: Tensor) -> Tensor:
    size = node.get("size")
    squares = _pad(_widened(x).square(), {1: ((size - 1) // 2, size // 2)}).unfold(1, size, 1).sum(-1)
    scaled: Tensor = x / (node.get("bias", 1.0) + node.get("alpha", 1e-4) / size * squares) ** node.get("beta", 0.75)
    return scaled.to(x.dtype)


def _quantisation_scale(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    return (
        scale.reshape(-1, *[1] * (x.dim() - 1 - node.get("axis", 1) % x.dim()))
        if scale.numel() > 1
        else scale.reshape(())
    )


# Windows


def _pad(x: Tensor, amounts: dict[int, tuple[int, int]], value: float = 0) -> Tensor:
    flat = [amount for axis in reversed(range(x.dim())) for amount in amounts.get(axis, (0, 0))]
    # Growing first, since a negative amount may cut into what the other side adds.
    for part in ([max(amount, 0) for amount in flat], [min(amount, 0) for amount in flat]):
        x = functional.pad(x, part, value=value) if any(part) else x
    return x


def _window(node: Node, rank: int) -> tuple[list[int], list[int]]:
    return list(node.get("strides", [1] * rank)), list(node.get("dilations", [1] * rank))


def _margins(node: Node, totals: Sequence[int], automatic: bool) -> list[tuple[int, int]]:
    """Padding before and after each spatial axis: `totals` split by `auto_pad`, or else `pads`."""
    rank = len(totals)
    if automatic:
        upper = node.get("auto_pad") == "SAME_UPPER"
        return [(total // 2, total - total // 2)[:: 1 if upper else -1] for total in totals]  # type: ignore[misc]
    pads = node.get("pads", [0] * 2 * rank)
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _sliding_margins(node: Node, x: Tensor, kernel: Sequence[int]) -> tuple[list[tuple[int, int]], list[int]]:
    """The stated padding, and the total that the output's size needs, which is more under ceil_mode."""
    spans = zip(node.shape[2:], *_window(node, len(kernel)), kernel, x.shape[2:], strict=True)
    totals = [
        max((out - 1) * stride + dilation * (size - 1) + 1 - extent, 0) for out, stride, dilation, size, extent in spans
    ]
    return _margins(node, totals, node.get("auto_pad", "").startswith("SAME")), totals


def _conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    margins, _ = _sliding_margins(node, x, weight.shape[2:])
    shared = [min(pair) for pair in margins]
    x = _pad(
        x,
        {
            axis + 2: (before - both, after - both)
            for axis, ((before, after), both) in enumerate(zip(margins, shared, strict=True))
        },
    )
    strides, dilations = _window(node, len(shared))
    return torch.convolution(
        x, weight, bias, strides, shared, dilations, False, [0] * len(shared), node.get("group", 1)
    )


def _conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank = x.dim() - 2
    strides, dilations = _window(node, rank)
    full = torch.convolution(x, weight, None, strides, [0] * rank, dilations, True, [0] * rank, node.get("group", 1))
    excess = [extent - wanted for extent, wanted in zip(full.shape[2:], node.shape[2:], strict=True)]
    totals = [max(over + extra, 0) for over, extra in zip(excess, node.get("output_padding", [0] * rank), strict=True)]
    margins = _margins(node, totals, "output_shape" in node.attributes or node.get("auto_pad", "").startswith("SAME"))
    cropped = _pad(full, {axis + 2: (-before, before - excess[axis]) for axis, (before, _) in enumerate(margins)})
    return cropped if bias is None else cropped + bias.reshape(-1, *[1] * rank)


def _pool(kind: str) -> Operator:
    def apply(node: Node, x: Tensor) -> Tensor:
        kernel = list(node.get("kernel_shape"))
        margins, totals = _sliding_margins(node, x, kernel)
        stated = {axis + 2: pair for axis, pair in enumerate(margins)}
        overhang = {
            axis + 2: (0, max(total - sum(pair), 0))
            for axis, (pair, total) in enumerate(zip(margins, totals, strict=True))
        }

        def pooled(data: Tensor, margin: float, beyond: float) -> Tensor:
            padded = _pad(_pad(data, stated, margin), overhang, beyond)
            result: Tensor = getattr(functional, f"{kind}_pool{len(kernel)}d")(
                padded, kernel, _window(node, len(kernel))[0]
            )
            return result

        if kind == "max":
            return pooled(x, -math.inf, -math.inf)
        if not any(totals) and not any(map(any, margins)):
            return pooled(x, 0, 0)
        return pooled(x, 0, 0) / pooled(torch.ones_like(x[:1, :1]), node.get("count_include_pad", 0), 0)

    return apply


def _pad_operator(
    node: Node, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    chosen, flat = [axis % x.dim() for axis in node.setting(3, range(x.dim()))], node.setting(1)
    amounts = {axis: (flat[position], flat[position + len(chosen)]) for position, axis in enumerate(chosen)}
    if node.get("mode", "constant") == "constant":
        if value is None or node.setting(2) is not None:
            fill = node.setting(2, 0)
            return _pad(x, amounts, fill[0] if isinstance(fill, list) else fill)
        return torch.where(_pad(torch.ones_like(x, dtype=torch.bool), amounts), _pad(x, amounts), value.reshape(()))
    for axis, (before, after) in amounts.items():
        last, source = x.shape[axis] - 1, torch.arange(-before, x.shape[axis] + after, device=x.device)
        if node.get("mode") == "reflect" and last:
            source = last - (source % (2 * last) - last).abs()
        x = x.index_select(axis, source.clamp(0, last)) if before or after else x
    return x


def _resize(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    scales = dict(
        zip([axis % x.dim() for axis in node.get("axes", range(x.dim()))], node.setting(2) or [], strict=False)
    )
    for axis, (old, new) in enumerate(zip(x.shape, node.shape, strict=True)):
        scale = scales.get(axis, new / old)
        if scale == 1:
            continue
        target, transform = (
            torch.arange(new, device=x.device, dtype=torch.float32),
            node.get("coordinate_transformation_mode"),
        )
        if transform == "align_corners":
            source = target * (old - 1) / max(new - 1, 1)
        elif transform == "asymmetric" or (transform == "pytorch_half_pixel" and new == 1):
            source = target / scale
        else:
            source = (target + 0.5) / scale - 0.5
        taps = _resize_taps(node, source)
        rows = [x.index_select(axis, position.long().clamp(0, old - 1)) for position, _ in taps]
        weights = [weight.to(x.dtype).reshape(-1, *[1] * (x.dim() - 1 - axis)) for _, weight in taps]
        x = rows[0] if len(taps) == 1 else reduce(torch.add, map(torch.mul, rows, weights))
    return x


def _resize_taps(node: Node, source: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The positions that each output reads along one axis, and their weights."""
    mode, below = node.get("mode", "nearest"), source.floor()
    if mode == "nearest":
        rules = {"floor": below, "ceil": source.ceil(), "round_prefer_ceil": (source + 0.5).floor()}
        return [(rules.get(node.get("nearest_mode"), (source - 0.5).ceil()), torch.ones_like(source))]
    if mode == "linear":
        return [(below, 1 - (source - below)), (below + 1, source - below)]
    a, taps = node.get("cubic_coeff_a", -0.75), []
    for offset in (-1, 0, 1, 2):
        d = (source - below - offset).abs()
        taps.append(
            (below + offset, ((a + 2) * d - a - 3) * d * d + 1 if offset in (0, 1) else a * (((d - 5) * d + 8) * d - 4))
        )
    return taps


def _grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}[node.get("mode", "linear")]
    return functional.grid_sample(
        x, grid.to(x.dtype), mode, node.get("padding_mode", "zeros"), bool(node.get("align_corners"))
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
        sums = _pad(sums, {along: (1, -1)})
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
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **{name: _plain(getattr(torch, f"logical_{name.lower()}")) for name in ("And", "Not", "Or", "Xor")},
    **{name: _plain(getattr(functional, name.lower())) for name in ("HardSwish", "Softplus", "Softsign")},
    "ArgMax": _arg_extreme(torch.argmax),
    "ArgMin": _arg_extreme(torch.argmin),
    "AveragePool": _pool("avg"),
    "Cast": lambda node, x: x.to(_DTYPES[node.get("to")]),
    "Celu": lambda node, x: functional.celu(x, node.get("alpha", 1.0)),
    "Clip": _clip,
    "Concat": lambda node, *parts: torch.cat(parts, node.get("axis")),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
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
    "GridSample": _grid_sample,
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
    "MaxPool": _pool("max"),
    "Mean": lambda node, *inputs: reduce(torch.add, inputs) / len(inputs),
    "Min": _variadic(torch.minimum),
    "Mod": lambda node, a, b: torch.fmod(a, b) if node.get("fmod") else torch.remainder(a, b),
    "PRelu": lambda node, x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad_operator,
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
    "Resize": _resize,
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
