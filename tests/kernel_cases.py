"""Models that are served by edgerun's own kernels, at sizes that span several tiles."""

import numpy as np
from models_in_onnx import parse

_TYPES = {"float32": "float", "int32": "int32", "int64": "int64"}


def _numbers(dtype, *shape):
    # Whole numbers, so that float sums are exact in any order.
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


def _prefix_sum(dtype, shape, axis, flags):
    kind = f"{_TYPES[dtype]}{list(shape)}"
    model = parse(f"m ({kind} x) => ({kind} y) {{ y = CumSum {flags} (x, axis) }}", axis=np.array(axis))
    return model, {"x": _numbers(dtype, *shape)}


def _scatter(dtype, reduction, form):
    kind, rows = _TYPES[dtype], np.random.default_rng(1).integers(-7, 7, (40, 1))
    weights, table, first = {}, f"{kind}[7, 5] x, ", "x"
    inputs = {"x": _numbers(dtype, 7, 5), "i": rows, "u": _numbers(dtype, 40, 5)}
    body = f'y = ScatterND <reduction = "{reduction}"> (x, i, u)'
    if form == "filled":
        table, weights = "", {"x": np.full_like(inputs.pop("x"), -2)}
    elif form == "sorted":
        inputs["i"] = np.sort(rows % 3, 0)
    elif form == "broadcast":
        weights, body = (
            {"s": np.array([40, 5])},
            f'e = Expand (i, s) y = ScatterElements <reduction = "{reduction}"> ({first}, e, u)',
        )
    elif form == "elements":
        inputs |= {"i": rows.reshape(5, 8) % 5, "u": _numbers(dtype, 5, 8)}
        body = f'y = ScatterElements <axis = 1, reduction = "{reduction}"> (x, i, u)'
    signature = f"{table}int64{list(inputs['i'].shape)} i, {kind}{list(inputs['u'].shape)} u"
    return parse(f"m ({signature}) => ({kind}[7, 5] y) {{ {body} }}", **weights), inputs


KERNEL_CASES = {
    "sum one": _prefix_sum("float32", (1,), 0, ""),
    "sum tile edge": _prefix_sum("int32", (2048,), 0, "<exclusive = 1>"),
    "sum tiles": _prefix_sum("int64", (2, 4097), -1, "<reverse = 1>"),
    "sum strided": _prefix_sum("float32", (2, 2049, 3), 1, "<exclusive = 1, reverse = 1>"),
    **{
        f"scatter {reduction} {dtype} {form}": _scatter(dtype, reduction, form)
        for reduction in ("add", "max", "min", "mul")
        for dtype, form in (
            ("float32", "rows"),
            ("float32", "filled"),
            ("int64", "sorted"),
            ("int32", "broadcast"),
            ("int64", "elements"),
            ("int64", "filled"),
        )
    },
}
