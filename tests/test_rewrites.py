"""Operators that export writes in other forms, against ONNX Runtime or NumPy on the original."""

import numpy as np
import onnx
import pytest
from helpers import assert_same, floats, steps_of, stock_onnx_runtime
from models_in_onnx import parse

import edgerun
from edgerun.bundle import open_bundle
from edgerun.plan import While


def check(export, model, *frames, expected=None):
    expected, bundle = expected or stock_onnx_runtime(model.SerializeToString()), export(model, frames[0])
    for engine in ("onnxruntime", "torch"):
        with edgerun.load(bundle, engine=engine, device="cpu", precision="fp32") as runtime:
            for frame in frames:
                assert_same(runtime.run(frame).outputs, expected(frame))
    return bundle


def nodes_of(bundle):
    files = [bundle / stage.files["fp32"] for stage in open_bundle(bundle).plan.stages.values()]
    return [node for file in files for node in onnx.load(file).graph.node]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("bHi, bHj", [(2, 3, 4), (2, 3, 5)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("iji,jk,kl,->l", [(2, 3, 2), (3, 4), (4, 5), ()]),
        ("ij,ij->j", [(3, 1), (3, 4)]),
        ("a...b,b", [(2, 3, 4), (4,)]),
    ],
)
def test_einsum_reaches_tensorrt_in_its_plain_form(equation, shapes, export):
    inputs = {f"x{position}": floats(*shape, seed=position) for position, shape in enumerate(shapes)}
    declared = ", ".join(f"float[] {name}" for name in inputs)
    model = parse(f'm ({declared}) => (float[] y) {{ y = Einsum <equation = "{equation}"> ({", ".join(inputs)}) }}')
    bundle = check(export, model, inputs, expected=lambda frame: {"y": np.einsum(equation, *frame.values())})
    assert all(node.attribute[0].s.islower() for node in nodes_of(bundle) if node.op_type == "Einsum")
    edgerun.build(bundle, engine="tensorrt-rtx", device="cpu")


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_bitwise_operators_are_exact_over_the_whole_range(dtype, export):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    a, b = (
        np.concatenate(
            [random.permutation([limits.min, limits.max, -1, 0]), random.integers(limits.min, limits.max, 60)]
        )
        for _ in range(2)
    )
    model = parse(
        f"""m ({dtype}[64] a, {dtype}[64] b) => ({", ".join(f"{dtype}[64] {name}" for name in "pqrst")}) {{
            p = BitwiseAnd (a, b) q = BitwiseOr (a, b) r = BitwiseXor (a, b) s = BitwiseNot (a) t = BitwiseAnd (a, mask)
        }}""",
        mask=np.array(0x105, dtype),
    )
    check(export, model, {"a": a.astype(dtype), "b": b.astype(dtype)})


def test_a_window_may_move_with_the_data_but_not_change_its_size(export):
    text = """m (float[3, 8] x, int64[1] at) => (float[] y, int64[] places) {
        end = %s (at, three)
        starts = Concat <axis = 0> (one, at)
        ends = Concat <axis = 0> (three, end)
        y = Slice (x, starts, ends)
        first = Squeeze (at)
        last = Squeeze (end)
        places = Range (first, last, step)
    }"""
    constants = {"one": np.array([1]), "three": np.array([3]), "step": np.array(2)}
    frames = [{"x": floats(3, 8), "at": np.array([at])} for at in (2, 0, 5, -4)]
    with edgerun.load(check(export, parse(text % "Add", **constants), *frames)) as runtime:
        for at in (6, -3, -9):
            with pytest.raises(edgerun.CheckError, match="index of Slice"):
                runtime.run(frames[0] | {"at": np.array([at])})
    with pytest.raises(edgerun.ExportError, match=r"Slice .* depends on the data.*Slice node that makes 'y'"):
        export(parse(text % "Mul", **constants), frames[0])


def test_a_loop_whose_shapes_follow_its_trips_is_written_out(export):
    model = parse(
        """m (float[2] x) => (float[] grown, float[] joined) {
            none = SequenceEmpty ()
            grown, parts = Loop (three, "", x, none) <body = b (int64 i, bool go, float[] h, seq(float) s)
                => (bool on, float[] n, seq(float) t) {
                on = Identity (go)
                wave = Sin (h)
                n = Concat <axis = 0> (h, wave)
                t = SequenceInsert (s, wave)
            }>
            joined = ConcatFromSequence <axis = 0> (parts)
        }""",
        three=np.array(3),
    )
    assert not steps_of(check(export, model, {"x": floats(2)}, {"x": floats(2, seed=1)}), While)


def test_a_scan_along_any_axis_and_in_either_direction(export):
    model = parse(
        """m (float[2, 4] h, float[2, 4, 3] x) => (float[] last, float[] all) {
            last, all = Scan (h, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                scan_output_axes = [1], scan_output_directions = [1],
                body = b (float[2, 4] c, float[2, 4] r) => (float[2, 4] n, float[2, 4] o)
                { o = Sin (c) n = Add (o, r) }>
        }"""
    )
    assert steps_of(check(export, model, {"h": floats(2, 4), "x": floats(2, 4, 3)}), While)


def test_a_models_own_functions_take_their_attributes(export):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18, "mine": 1]>
        m (float[4] x) => (float[4] y) { h = mine.Twice <slope = 0.5> (x) y = mine.Twice <slope = -2.0> (h) }
        <domain: "mine", opset_import: ["": 18]>
        Twice <slope> (a) => (c) { b = LeakyRelu <alpha: float = @slope> (a) c = Add (b, b) }"""
    )
    check(export, model, {"x": floats(4)})


def test_forms_that_the_parser_of_tensorrt_10_3_misreads_do_not_reach_a_stage(export):
    model = parse(
        """m (float[4, 4] x, float[1, 4, 5] image, float[4] bias) => (float[] a, float[] b, float[] c, float[] d,
            bool[] e, float[] f, float[] g, float[] h) {
            large = Mul (x, hundred)
            a = ReduceLogSumExp (large, one)
            b = Gemm <alpha = 0.5, beta = 2.0> (x, x, bias)
            c = Celu <alpha = 2.0> (x)
            d = Mean (x, b, c)
            endless = Exp (large)
            e = IsInf <detect_negative = 0> (endless)
            f = Pad (x, amounts)
            g = Conv (image, kernel, bias)
            h = Slice (x, one, amounts_end, "", one)
        }""",
        hundred=np.array(100, "f"),
        one=np.array([1]),
        amounts_end=np.array([3]),
        amounts=np.array([1, -1, -2, 2]),
        kernel=floats(4, 4, 3),
    )
    bundle = check(export, model, {"x": floats(4, 4), "image": floats(1, 4, 5), "bias": floats(4)})
    nodes = nodes_of(bundle)
    assert not {node.op_type for node in nodes} & {"ReduceLogSumExp", "Celu", "Mean"}
    assert not any(node.attribute for node in nodes if node.op_type in ("Gemm", "IsInf"))
    assert all("" not in node.input for node in nodes)
    assert [len(node.input) for node in nodes if node.op_type == "Conv"] == [2]
    edgerun.build(bundle, engine="tensorrt-rtx", device="cpu")  # its parser, too, refuses negative padding


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (7, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]> (x)'),
        (9, "y = Pad <pads = [0, 0, 1, 1, 0, 0, 1, 2], value = 2.0> (x)"),
        (10, 'y = Resize <mode = "linear"> (x, scales)'),
        (11, "y = Softmax (x)"),
        (13, "y = ReduceMean <axes = [1, 2], keepdims = 0> (x)"),
        (16, 'y = GridSample <mode = "bicubic"> (x, grid)'),
        (18, "y = GroupNormalization <num_groups = 2> (x, pair, pair)"),
    ],
)
def test_operators_whose_meaning_changed_keep_their_old_one(opset, text, export):
    constants = {"scales": np.array([1, 1, 1.7, 2.5], "f"), "grid": floats(2, 3, 3, 2), "pair": floats(2)}
    check(
        export,
        parse(f"m (float[N, 4, 4, 5] x) => (float[] y) {{ {text} }}", opset, **constants),
        {"x": floats(2, 4, 4, 5)},
    )


@pytest.mark.parametrize(
    ("opset", "text", "message"),
    [
        (20, '["/net/head/Det_3"] y = Det (x)', "module 'net.head'.*simpler operators.*Det node '/net/head/Det_3'"),
        (20, "wide = Cast <to = 11> (x) y = Cast <to = 1> (wide)", "float64.*use.*Cast node that makes 'wide'"),
        (20, 'y = Resize <mode = "cubic"> (x, "", scales)', "before the last 2 axes.*transpose"),
        (
            11,
            'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, scales, scales)',
            "tf_half_pixel",
        ),
    ],
)
def test_a_refusal_names_the_node(opset, text, message, export):
    model = parse(f"m (float[2, 2, 2] x) => (float[] y) {{ {text} }}", opset, scales=np.array([2, 1, 1], "f"))
    with pytest.raises(edgerun.ExportError, match=message):
        export(model, {"x": floats(2, 2, 2)})


@pytest.mark.parametrize(
    "layer", ["MatMul (x, w)", "Gemm <transB = 1, alpha = 2.0> (x, w, shift)", "Gemm (x, w, shift)"]
)
def test_batch_normalisation_folds_into_a_linear_layer(layer, export):
    text = f"m (float[3, 4] x) => (float[] y) {{ h = {layer} y = BatchNormalization (h, gain, shift, gain, spread) }}"
    model = parse(text, w=floats(4, 4), gain=floats(4, seed=1), shift=floats(4, seed=2), spread=floats(4) ** 2)
    assert [node.op_type for node in nodes_of(check(export, model, {"x": floats(3, 4)}))] == ["Gemm"]
