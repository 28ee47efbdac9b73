from collections import Counter

import numpy as np
import pytest
import torch
from helpers import assert_same, count_driver_calls, eager, floats, stock_onnx_runtime
from kernel_cases import KERNEL_CASES
from models_in_onnx import GATED_INPUTS, gated_model
from programs import RandomModule, random_frames, random_onnx_model

import edgerun
from edgerun.nn import pruned, switch
from edgerun.runtime.verify import verify

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("uncompiled")]


@pytest.mark.parametrize(
    ("kind", "seed"), [*(("onnx", seed) for seed in range(20)), *(("module", seed) for seed in range(4))]
)
def test_random_programs_are_one_launch_and_equal_the_host_executor(kind, seed, export):
    frames = list(random_frames(seed, 24))
    model = RandomModule(seed) if kind == "module" else random_onnx_model(seed)
    oracle = (lambda frame: eager(model, frame)) if kind == "module" else stock_onnx_runtime(model.SerializeToString())
    bundle = export(model, frames[0])
    with (
        edgerun.load(bundle, dispatch="graph", precision="fp32") as graph,
        edgerun.load(bundle, dispatch="host", precision="fp32") as host,
    ):
        for inputs in frames:
            with count_driver_calls(calls := Counter()):
                frame = graph.run(inputs)
            assert calls["cuGraphLaunch"] == 1 and not calls.keys() & {
                "cuLaunchKernel",
                "cuMemAlloc",
                "cuStreamSynchronize",
            }
            by_host = host.run(inputs)
            assert frame.route == by_host.route
            assert_same(frame.outputs, by_host.outputs, 1e-6)
            assert_same(frame.outputs, oracle(inputs))


@pytest.mark.parametrize("case", KERNEL_CASES)
def test_kernels(case, export):
    model, inputs = KERNEL_CASES[case]
    with edgerun.load(export(model, inputs), dispatch="graph") as runtime:
        assert_same(runtime.run(inputs).outputs, stock_onnx_runtime(model.SerializeToString())(inputs), 0)


def test_compaction_and_a_bad_index(export):
    def model(x, keep, arm, row):
        kept = pruned(lambda rows, valid: rows, x, keep, buckets=[], name="p")
        return switch(arm, [torch.neg, torch.abs], kept, name="s") + x[row]

    x = floats(600_000)
    good = {"x": x, "keep": x > 0, "arm": 1, "row": [3]}
    with edgerun.load(export(model, good), dispatch="graph") as runtime:
        for bad in ({"arm": 2}, {"row": [2**40]}):
            with pytest.raises(edgerun.CheckError):
                runtime.run(good | bad)
        for threshold in (-9, 0, 3, 9):
            inputs = good | {"keep": x > threshold}
            assert_same(runtime.run(inputs).outputs, eager(model, inputs), 0)


def test_fp16_by_default_with_device_arrays_and_the_callers_stream(export):
    expected = stock_onnx_runtime(gated_model().SerializeToString())(GATED_INPUTS)["y"]
    with edgerun.load(export(gated_model(), GATED_INPUTS)) as runtime, torch.cuda.stream(stream := torch.cuda.Stream()):
        assert (runtime.precision, runtime.dispatch) == ("fp16", "graph") and verify(runtime).problem is None
        x, y = torch.zeros(300, 300, device="cuda"), torch.zeros(300, 300, device="cuda")
        source = torch.tensor(GATED_INPUTS["x"], device="cuda")
        torch.cuda._sleep(100_000_000)  # the input is written late, so a missing wait would show
        x.copy_(source)
        runtime.launch({"x": x, "on": True}, out={"y": y}, stream=stream)
        doubled = y * 2
        runtime.wait(timeout_s=30)
        assert_same({"y": doubled.cpu().numpy()}, {"y": expected * np.float32(2)}, 1e-2)


def test_uploads_beside_running_frames_and_work_on_a_persistent_input(export):
    def model(x, lens):
        return x * lens.exp()

    frames = [{"x": floats(2048, 2048, seed=seed), "lens": floats(2048, seed=seed // 3)} for seed in range(8)]
    with edgerun.load(export(model, frames[0], persistent=["lens"])) as runtime:
        sent = runtime.upload(frames[0])
        for frame, following in zip(frames, [*frames[1:], {}], strict=True):
            runtime.launch(sent)
            sent = runtime.upload(following)
            assert_same(runtime.wait(timeout_s=30).outputs, eager(model, frame))
