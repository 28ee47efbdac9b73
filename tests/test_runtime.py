import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import floats
from models_in_onnx import GATED_INPUTS, gated_model, parse

import edgerun
from edgerun.runtime.verify import verify


@pytest.fixture
def runtime(export):
    model = parse("m (float[2, 3] x, int64 budget) => (float[2, 3] y) { b = Cast <to = 1> (budget) y = Mul (x, b) }")
    with edgerun.load(export(model, {"x": floats(2, 3)}, budgets=[1, 2, 4])) as loaded:
        yield loaded


X = floats(2, 3)


@pytest.mark.parametrize(
    "x",
    [
        X,
        np.asfortranarray(X),
        X.astype(">f4"),
        np.repeat(X, 2, 1)[:, ::2],
        torch.tensor(X, requires_grad=True),
        X.tolist(),
    ],
)
def test_any_layout_of_an_input_gives_the_same_result(runtime, x):
    np.testing.assert_array_equal(runtime.run({"x": x}).outputs["y"], 4 * X)


@pytest.mark.parametrize(
    ("inputs", "budget", "message"),
    [
        ({}, None, r"'x' is missing; the model takes x float32\[2, 3\]"),
        ({"x": X, "z": X}, None, "no input 'z'"),
        ({"x": X[:1]}, None, r"shape \[2, 3\], but has \[1, 3\]"),
        ({"x": X.astype(np.int32)}, None, "must be float32, but is int32"),
        ({"x": X.astype(np.float64)}, None, "must be float32, but is float64"),
        ({"x": [[1e300] * 3] * 2}, None, "must be float32"),
        ({"x": "text"}, None, "must be float32"),
        ({"x": X, "budget": 2}, None, "keyword `budget`"),
        ({"x": X}, 3, "budget 3 is not offered; choose 1, 2, 4"),
        (X, None, "must map names"),
    ],
)
def test_bad_input_is_refused_and_the_runtime_goes_on(runtime, inputs, budget, message):
    with pytest.raises(edgerun.InputError, match=message):
        runtime.run(inputs, budget=budget)
    np.testing.assert_array_equal(runtime.run({"x": X}, budget=2).outputs["y"], 2 * X)


def test_outputs_are_the_callers_unless_zero_copy_is_asked_for(runtime):
    runtime.input_buffer("x")[...] = X
    kept = runtime.run({"x": runtime.input_buffer("x")}, budget=1).outputs["y"]
    view = runtime.run({"x": X}, budget=2, copy=False).outputs["y"]
    runtime.run({"x": X}, budget=4)
    runtime.close()
    np.testing.assert_array_equal(kept, X)
    np.testing.assert_array_equal(view, 4 * X)


def test_launch_and_wait_take_turns(runtime):
    with pytest.raises(edgerun.InputError, match="no frame is running"):
        runtime.wait()
    runtime.launch({"x": X})
    with pytest.raises(edgerun.InputError, match="already running"):
        runtime.launch({"x": X})
    assert runtime.wait().budget == 4
    runtime.close()
    with pytest.raises(edgerun.InputError, match="closed"):
        runtime.run({"x": X})


def test_threads_get_their_own_results(runtime):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda number: runtime.run({"x": X + number}).outputs["y"], range(200)))
    np.testing.assert_array_equal(results, [4 * (X + number) for number in range(200)])


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"engine": "tvm"}, "no engine 'tvm'"),
        ({"engine": "tensorrt", "device": "cpu"}, "tensorrt cannot run"),
        ({"engine": "tensorrt-rtx", "device": "cpu"}, "tensorrt-rtx cannot run"),
        ({"dispatch": "graph", "device": "cpu"}, "needs a GPU"),
        ({"dispatch": "fast"}, "no dispatch"),
        ({"precision": "int8"}, "Q/DQ"),
        ({"device": "cuda:99"}, "cannot run on a GPU"),
    ],
)
def test_a_choice_by_name_never_falls_back(runtime, choice, message):
    with pytest.raises(edgerun.EdgerunError, match=message):
        edgerun.load(runtime.workspace.engine.bundle.path, **choice)


def test_scratch_is_kept_between_frames_and_given_back_on_closing(export):
    def model(x):
        return (x[:, None] * x).sin().sum(0)

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    inputs, scratch_bytes = {"x": floats(6000)}, 4 * 6000**2
    with edgerun.load(export(model, inputs), device="cpu") as runtime:
        runtime.run(inputs)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        runtime.run(inputs)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 50
        open_bytes = resident_bytes()
    assert open_bytes - resident_bytes() > scratch_bytes


@pytest.mark.parametrize(("huge_bytes", "warmed"), [(1 << 26, 2), (0, 1)])
def test_the_cpu_warms_only_the_examples_route_of_a_huge_model(huge_bytes, warmed, export, monkeypatch):
    bundle, ran = export(gated_model(), {**GATED_INPUTS, "on": np.array(False)}), []
    monkeypatch.setattr("edgerun.plan._HUGE_BYTES", huge_bytes)
    with monkeypatch.context() as patch:
        patch.setattr("onnxruntime.InferenceSession.run_with_iobinding", lambda session, _: ran.append(session))
        edgerun.load(bundle, device="cpu").close()
    assert len(ran) == warmed
    with edgerun.load(bundle, device="cpu") as runtime:
        assert verify(runtime).problem is None
