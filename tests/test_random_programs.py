import random

import pytest
from helpers import assert_same, eager, poison_temporaries, steps_of, stock_onnx_runtime
from programs import RandomModule, random_frames, random_onnx_model

import edgerun
from edgerun.compiler import copy_back, to_onnx
from edgerun.plan import Copy, Run, walk


def check_every_executor(bundle, oracle, frames, gpu):
    """The CPU, the torch engine, and the simulated GPU under both dispatches, each in its own order of frames."""
    expected, routes = [oracle(frame) for frame in frames], {}
    choices = [{"device": "cpu"}, {"device": "cpu", "engine": "torch"}, {"dispatch": "host"}, {"dispatch": "graph"}]
    for seed, choice in enumerate(choices):
        with edgerun.load(bundle, precision="fp32", **choice) as runtime:
            gpu.calls.clear()
            for position in random.Random(seed).sample(range(len(frames)), len(frames)):
                poison_temporaries(runtime)
                frame = runtime.run(frames[position])
                assert_same(frame.outputs, expected[position])
                assert routes.setdefault(position, frame.route) == frame.route
            if choice == {"dispatch": "graph"}:
                assert gpu.calls["cuGraphLaunch"] == len(frames)
                assert not {"cuMemAlloc", "cuMemHostAlloc", "cuStreamSynchronize"} & gpu.calls.keys()
                assert runtime.workspace.plan.setup_steps or not gpu.calls["cuLaunchKernel"]
                return runtime.workspace


@pytest.mark.parametrize("seed", range(6))
def test_modules_equal_eager_and_stock_onnx_runtime(seed, export, tmp_path, simulated_gpu):
    model, frames = RandomModule(seed), list(random_frames(seed, 24))
    to_onnx(model, tmp_path / "stock.onnx", frames[0])
    stock = stock_onnx_runtime(tmp_path / "stock.onnx")
    for frame in frames:
        assert_same(stock(frame), eager(model, frame))
    # Every other one goes by way of the file, as another tool's model would.
    bundle = (
        edgerun.export(tmp_path / "stock.onnx", tmp_path / "m", frames[1]) if seed % 2 else export(model, frames[1])
    )
    check_every_executor(bundle, stock, frames, simulated_gpu)


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 400))])
def test_onnx_models_equal_stock_onnx_runtime(seed, export, simulated_gpu):
    model, frames = random_onnx_model(seed), list(random_frames(seed, 16))
    oracle = stock_onnx_runtime(model.SerializeToString())
    persistent = random.Random(seed).sample(sorted(frames[0]), seed % 4)
    space = check_every_executor(export(model, frames[seed % 3], persistent=persistent), oracle, frames, simulated_gpu)

    assert all(offset % 256 == 0 for offset in space.arena.offsets.values())
    for run in walk(space.plan.steps):
        for written in run.outputs if isinstance(run, Run) else ():
            for other in {*run.inputs, *run.outputs} - {written}:
                first, second = sorted([written, other], key=space.address)
                assert space.address(first) + space.size_bytes(first) <= space.address(second)
            assert written not in run.inputs
    # Work that the schedule leaves unordered stays so in the graph. Copies and set-up steps may have left it.
    before, work = [], set()
    for position, (step, waits_for) in enumerate(zip(space.plan.steps, space.schedule.waits_for, strict=True)):
        before.append(set(waits_for).union(*(before[earlier] for earlier in waits_for)))
        if position >= space.plan.setup_step_count and not isinstance(step, Copy):
            assert work <= before[-1] or len(simulated_gpu.orders) > 1
            work.add(position)


@pytest.mark.parametrize("seed", [56, 75])  # few programs have a stage that can be split
def test_split_stages_equal_stock_onnx_runtime(seed, export, simulated_gpu, monkeypatch):
    monkeypatch.setattr(copy_back, "SMALLEST_SPARED_BYTES", 0)
    model, frames = random_onnx_model(seed), list(random_frames(seed, 16))
    bundle = export(model, frames[0])
    assert any(".tail" in run.name for run in steps_of(bundle, Run))
    check_every_executor(bundle, stock_onnx_runtime(model.SerializeToString()), frames, simulated_gpu)
