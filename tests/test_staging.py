"""Inputs and state move in few copies, and each input still gets its own bytes and no others."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import floats
from models_in_onnx import parse

import edgerun

ROWS = 70  # of 4 bytes: the last few share 256 bytes with what follows
ECHO = f"""m (float[{ROWS}] near, int64 near_count, float[3] offset, float[5] x, float[{ROWS}] far, int64 far_count,
              int64 budget)
    => (float[{ROWS}] near_out, int64 near_count_out, float[3] offset_out, float[5] x_out, float[{ROWS}] far_out,
        int64 far_count_out, int64 budget_out) {{
    near_out = Neg (near) near_count_out = Neg (near_count) offset_out = Neg (offset) x_out = Neg (x)
    far_out = Neg (far) far_count_out = Neg (far_count) budget_out = Neg (budget)
}}"""
EXAMPLE = {"near": floats(9), "offset": floats(3), "x": floats(5), "far": floats(9)}


def on_device(array):
    return SimpleNamespace(__cuda_array_interface__={**array.__array_interface__, "version": 3}, owner=array)


@pytest.fixture
def echo(export, simulated_gpu):
    capacities = {"near": ROWS, "far": ROWS}
    return export(parse(ECHO), EXAMPLE, budgets=[1, 2], capacities=capacities, persistent=["offset", "far"])


def copies_of(simulated_gpu, work):
    simulated_gpu.calls.clear()
    work()
    return simulated_gpu.calls["cuMemcpyAsync"]


def test_neighbouring_inputs_go_in_one_copy(echo, simulated_gpu):
    whole = {**EXAMPLE, "far": floats(ROWS)}
    with edgerun.load(echo) as runtime:
        assert copies_of(simulated_gpu, lambda: runtime.run(whole)) == 2  # the other brings the outputs back


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_any_mix_of_short_kept_buffered_and_device_inputs_arrives_whole(device, echo):
    random, held = np.random.default_rng(0), {}
    with edgerun.load(echo, device=device, precision="fp32") as runtime:
        for frame in range(200):
            inputs = {}
            for name, example in EXAMPLE.items():
                if frame and name in ("offset", "far") and random.random() < 0.5:
                    if device == "cuda":
                        runtime.input_buffer(name)[:] = np.nan  # not passed, so not sent
                    continue
                rows = random.choice([0, 1, ROWS - 1, ROWS]) if name in ("near", "far") else len(example)
                held[name] = inputs[name] = random.standard_normal(rows).astype("f")
                form = random.choice(["plain", "buffer", "device"])
                if form == "buffer":
                    runtime.input_buffer(name)[:] = np.nan
                    buffer = runtime.input_buffer(name)
                    inputs[name] = buffer[random.choice([0, len(buffer) - rows]) :][:rows]
                    inputs[name][:] = held[name]
                elif form == "device" and device == "cuda":
                    inputs[name] = on_device(held[name])
            outputs = runtime.run(inputs, budget=1 + frame % 2).outputs
            assert outputs["budget_out"] == -1 - frame % 2
            for name, array in held.items():
                found = -outputs[f"{name}_out"]
                np.testing.assert_array_equal(found, np.pad(array, (0, len(found) - len(array))), name)
                assert outputs.get(f"{name}_count_out", -len(array)) == -len(array)


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "short": lambda x: x[:3],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_host_array_travels_in_pieces_while_the_rest_is_staged(layout, export, simulated_gpu, monkeypatch):
    model = parse("m (float[5, 300000] x, int64 x_count, float y) => (float[5, 300000] z) { z = Add (x, y) }")
    x = LAYOUTS[layout](floats(5, 300_000))
    with edgerun.load(export(model, {"x": floats(1, 300_000), "y": 0.0}, capacities={"x": 5})) as runtime:
        # A real copy may start at once, so each must find its bytes staged.
        monkeypatch.setattr(simulated_gpu, "submit", lambda work, *kind, **fields: work())
        assert copies_of(simulated_gpu, lambda: runtime.launch({"x": x, "y": 2.0})) > 2
        expected = np.pad(x, ((0, 5 - len(x)), (0, 0))) + np.float32(2)
        np.testing.assert_array_equal(runtime.wait().outputs["z"], expected)


def test_all_of_the_state_advances_in_one_copy(export, simulated_gpu):
    model = parse("""m (float[3] a, float x, float[99] b, float c)
        => (float next_c, float y, float[99] next_b, float[3] next_a) {
        next_a = Add (a, x) next_b = Sub (b, x) next_c = Mul (c, x) y = Neg (x)
    }""")
    example = {"a": floats(3), "x": 2.0, "b": floats(99), "c": 1.0}
    with edgerun.load(export(model, example, state={name: f"next_{name}" for name in "abc"})) as runtime:
        runtime.launch({"x": 2.0})
        assert copies_of(simulated_gpu, runtime.wait) == 1
        outputs = runtime.run({"x": 3.0}).outputs
    np.testing.assert_allclose(outputs["next_a"], example["a"] + 5, atol=1e-5)
    np.testing.assert_allclose(outputs["next_b"], example["b"] - 5, atol=1e-5)
    assert outputs["next_c"] == 6
