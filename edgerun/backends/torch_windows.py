"""ONNX's spatial operators in PyTorch: convolution, pooling, padding and resampling."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from edgerun.backends.torch_node import Node, Operator


def pad(x: Tensor, amounts: dict[int, tuple[int, int]], value: float = 0) -> Tensor:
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
    x = pad(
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
    cropped = pad(full, {axis + 2: (-before, before - excess[axis]) for axis, (before, _) in enumerate(margins)})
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
            padded = pad(pad(data, stated, margin), overhang, beyond)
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
            return pad(x, amounts, fill[0] if isinstance(fill, list) else fill)
        return torch.where(pad(torch.ones_like(x, dtype=torch.bool), amounts), pad(x, amounts), value.reshape(()))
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


WINDOW_OPERATORS: dict[str, Operator] = {
    "AveragePool": _pool("avg"),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GridSample": _grid_sample,
    "MaxPool": _pool("max"),
    "Pad": _pad_operator,
    "Resize": _resize,
}
