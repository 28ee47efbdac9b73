import numpy as np
import onnx
import pytest
from helpers import assert_same, floats, steps_of, stock_onnx_runtime
from models_in_onnx import GATED_INPUTS, gated_model, parse

import edgerun
from edgerun.plan import If


def check_against_stock(export, model, *frames):
    stock, bundle = stock_onnx_runtime(model.SerializeToString()), export(model, frames[0])
    with edgerun.load(bundle, precision="fp32") as runtime:
        for frame in frames:
            assert_same(runtime.run(frame).outputs, stock(frame))
    return bundle


def test_external_weights_are_copied_into_the_bundle(tmp_path):
    expected = stock_onnx_runtime(gated_model().SerializeToString())(GATED_INPUTS)
    onnx.save(gated_model(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    edgerun.export(tmp_path / "m.onnx", tmp_path / "m.edgerun", GATED_INPUTS)
    (tmp_path / "m.data").unlink()
    with edgerun.load(tmp_path / "m.edgerun", precision="fp32") as runtime:
        assert_same(runtime.run(GATED_INPUTS).outputs, expected)
    with pytest.raises(edgerun.InputError, match=r"m\.data"):
        edgerun.export(tmp_path / "m.onnx", tmp_path / "other.edgerun", GATED_INPUTS)


@pytest.mark.parametrize("opset", [11, 13, 18, 22])
def test_symbolic_shapes_are_pinned_and_a_decision_on_shapes_disappears(opset, export):
    model = parse(
        """m (float[N, 4] x) => (float[N, 4] y) {
            rows = Size (x)
            many = Greater (rows, eight)
            y = If (many) <
                then_branch = a () => (t) { t = Softmax <axis = 1> (x) },
                else_branch = b () => (e) { e = Neg (x) }>
        }""",
        opset,
        eight=np.array(8),
    )
    assert not steps_of(check_against_stock(export, model, {"x": floats(3, 4)}), If)


def test_a_loop_stacks_its_outputs_over_a_fixed_number_of_trips(export):
    model = parse(
        """m (float[2] x) => (float[2] y, float[3, 2] all) {
            y, all = Loop (three, "", x) <body = b (int64 i, bool go, float[2] h) => (bool on, float[2] n, float[2] s) {
                on = Identity (go)
                f = Cast <to = 1> (i)
                n = Add (h, f)
                s = Neg (n)
            }>
        }""",
        three=np.array(3),
    )
    check_against_stock(export, model, {"x": floats(2)}, {"x": floats(2, seed=1)})


def test_a_loop_without_a_bound_fails_its_frame_at_the_limit(export, monkeypatch):
    monkeypatch.setattr("edgerun.compiler.rewrites.loops.MAX_LOOP_TRIPS", 50)
    model = parse(
        """m (float x) => (float y) {
            y = Loop ("", yes, x) <body = b (int64 i, bool go, float h) => (bool on, float n) {
                n = Sub (h, one)
                on = Greater (n, one)
            }>
        }""",
        yes=np.array(True),
        one=np.array(1, "f"),
    )
    with edgerun.load(export(model, {"x": 3.0})) as runtime:
        assert runtime.run({"x": 51.0}).outputs["y"] == 1
        with pytest.raises(edgerun.CheckError, match="limit of 50 trips"):
            runtime.run({"x": 52.0})


def test_outputs_may_be_inputs_constants_or_each_other(export):
    model = parse(
        "m (float[2] x, float unused) => (float[2] a, float[2] b, float[2] c, float[2] d) "
        "{ a = Identity (x) b = Identity (w) c = Neg (x) d = Identity (c) }",
        w=floats(2),
    )
    check_against_stock(export, model, {"x": floats(2, seed=1), "unused": np.array(0, "f")})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (b"PK\x03\x04 a checkpoint", "not valid ONNX"),
        (gated_model().SerializeToString()[:999], "not valid ONNX"),
    ],
    ids=["empty", "other", "truncated"],
)
def test_a_file_that_is_not_onnx(content, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(edgerun.InputError, match=message):
        edgerun.export(tmp_path / "m.onnx", tmp_path / "m.edgerun", GATED_INPUTS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": floats(1)}, "inputs are x, on"),
        ({"x": floats(3, 300)}, r"\[300,300\].*\[3, 300\]"),
        ({"on": 1}, "bool.*int64"),
    ],
)
def test_an_example_must_fit_the_file(change, message, export):
    with pytest.raises(edgerun.InputError, match=message):
        export(gated_model(), GATED_INPUTS | change)


def test_nearest_resizing_at_opset_10_may_only_enlarge(export):
    def resizing(scale):
        text = 'm (float[1, 1, 5, 5] x) => (float[1, 1, ?, ?] y) { ["resize"] y = Resize (x, scales) }'
        return parse(text, opset=10, scales=np.float32([1, 1, scale, scale]))

    inputs = {"x": floats(1, 1, 5, 5)}
    with edgerun.load(export(resizing(1.6), inputs), device="cpu") as runtime:
        assert_same(runtime.run(inputs).outputs, stock_onnx_runtime(resizing(1.6).SerializeToString())(inputs), 0)
    with pytest.raises(edgerun.ExportError, match=r"'resize'.*opset 11"):
        export(resizing(0.6), inputs)
