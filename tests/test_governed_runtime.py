"""The governor and the guard inside a runtime. Time is a fake clock that stages advance, so nothing here is timed."""

import json
import shutil
import time

import numpy as np
import pytest
import torch
from helpers import as_module

import edgerun
from edgerun.backends.onnx_runtime import OnnxRuntimeEngine
from edgerun.bundle import open_bundle
from edgerun.nn import gated, pruned, repeat, switch
from edgerun.plan import Run, walk
from edgerun.power import Sample
from edgerun.power.costs import CostModel
from edgerun.route import RouteTable

STAGE_MS = 10
INPUTS = {"x": np.zeros(2, "f")}


class Clock:
    def __init__(self):
        self.now_ns, self.slowdown = 10**12, 1

    def pass_ms(self, duration_ms):
        self.now_ns += int(duration_ms * 1e6)

    def stage(self, *ignored):
        self.pass_ms(STAGE_MS * self.slowdown)


class FakeSensor:
    name = "fake"

    def __init__(self, **readings):
        self.sample = Sample(**readings)

    def read(self):
        return self.sample

    def close(self):
        pass


@pytest.fixture
def clock(monkeypatch):
    clock, bind = Clock(), OnnxRuntimeEngine._bind
    monkeypatch.setattr(time, "monotonic_ns", lambda: clock.now_ns)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now_ns / 1e9)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now_ns / 1e9)
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.pass_ms(1000 * seconds))
    monkeypatch.setattr(OnnxRuntimeEngine, "_bind", lambda *given: lambda call=bind(*given): clock.stage(call()))  # noqa: B008
    return clock


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A stem, six optional layers that each add one, and a head: 20 ms and 10 ms a layer."""

    def model(x, budget):
        on, x = torch.arange(6) < budget, x + 0.5
        for index in range(6):
            x = gated(on[index], lambda h: h + 1, x, name=f"layer{index}", optional=True)
        return x - 0.5

    return edgerun.export(as_module(model), tmp_path_factory.mktemp("governed") / "m", INPUTS, budgets=[1, 2, 4, 6])


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "m.edgerun")


@pytest.fixture(params=["cpu", "graph", "host"])
def target(request, clock):
    if request.param == "cpu":
        return {"device": "cpu"}
    request.getfixturevalue("simulated_gpu").tensorrt.on_run = clock.stage
    return {"dispatch": request.param}


def test_the_guard_trades_layers_for_the_deadline(bundle, target, clock):
    with edgerun.load(bundle, deadline_ms=90, **target) as runtime:
        assert runtime.run(INPUTS).cut == ()
        late = runtime.run(INPUTS, budget=6, arrived_ns=clock.now_ns - 35 * 10**6)
        assert late.cut == ("layer3", "layer4", "layer5") and late.latency_ms == pytest.approx(85)
        assert late.outputs["output"][0] == sum(late.route.values()) == 3
        assert runtime.run(INPUTS).reason == "cut"
        # A gate that the model closed by itself is no cut.
        assert runtime.run(INPUTS, budget=1, arrived_ns=clock.now_ns - 10**9).cut == ("layer0",)
    with edgerun.load(bundle, **target) as runtime:
        assert runtime.run(INPUTS, arrived_ns=clock.now_ns - 10**9).outputs["output"][0] == 6


def test_the_budget_follows_a_slowdown_and_comes_back(bundle, target, clock, tmp_path):
    with edgerun.load(bundle, deadline_ms=90, record=tmp_path / "frames.jsonl", **target) as runtime:
        frames = []
        for clock.slowdown in [1] * 5 + [2] * 30 + [5] * 5 + [1] * 70:
            frames.append(runtime.run(INPUTS))
    assert [(frames[at].budget, frames[at].reason) for at in (4, 34, 39, -1)] == [
        (6, "largest"),
        (2, "deadline"),
        (1, "deadline unmet"),
        (6, "largest"),
    ]
    assert sum(frame.latency_ms > 90 for frame in frames[:35]) == 1
    lines = [json.loads(line) for line in (tmp_path / "frames.jsonl").read_text().splitlines()]
    assert [(line["budget"], line["route"], tuple(line["cut"])) for line in lines] == [
        (f.budget, f.route, f.cut) for f in frames
    ]


def test_the_guard_follows_a_gpu_clock_that_drifts(bundle, clock, simulated_gpu):
    simulated_gpu.tensorrt.on_run = clock.stage
    with edgerun.load(bundle, deadline_ms=90) as runtime:
        for step_ms in [2] * 20 + [-2] * 40:
            simulated_gpu.clock_offset_ns += step_ms * 10**6
            assert len(runtime.run(INPUTS, budget=6, arrived_ns=clock.now_ns - 35 * 10**6).cut) == 3


def test_a_cut_gate_gives_its_stand_in(export, request):
    def model(x, on):
        return gated(
            on, lambda h: h.sum().expand(300, 300) + 1, x, name="g", otherwise=torch.zeros(300, 300), optional=True
        )

    bundle, clock = export(model, INPUTS | {"on": True}), request.getfixturevalue("clock")
    request.getfixturevalue("simulated_gpu").tensorrt.on_run = clock.stage
    for choice in ({"device": "cpu"}, {"dispatch": "graph"}):
        with edgerun.load(bundle, deadline_ms=50, **choice) as runtime:
            for waited_ms, expected in ((0, 1), (60, 0), (0, 1)):
                frame = runtime.run(INPUTS | {"on": True}, arrived_ns=clock.now_ns - waited_ms * 10**6)
                assert (frame.outputs["output"] == expected).all() and frame.route == {"g": expected}


def test_calibrations_are_kept_for_each_mode(bundle, clock):
    with pytest.raises(edgerun.EngineError, match="strict loading never calibrates"):
        edgerun.load(bundle, deadline_ms=90, strict=True, device="cpu")
    for mode, clock.slowdown in (("MAXN", 1), ("MODE_30W", 2)):
        sensor = FakeSensor(mode=mode, power_w=20.0)
        measured = edgerun.calibrate(bundle, [INPUTS], rate_hz=5, seconds_per_budget=0.2, sensor=sensor, device="cpu")
        assert [row.latency_ms / clock.slowdown for row in measured.budgets] == [30, 40, 60, 80]
        assert measured.budgets[0].power_w == 20
    for mode, expected in (("MAXN", (6, "largest")), ("MODE_30W", (2, "deadline")), ("MODE_15W", (1, "learning"))):
        with edgerun.load(bundle, deadline_ms=90, strict=True, sensor=FakeSensor(mode=mode), device="cpu") as runtime:
            frame = runtime.run(INPUTS)
        assert (frame.budget, frame.reason) == expected
    next(bundle.glob("calibrations/*")).write_text("{")
    with pytest.raises(edgerun.BundleError, match="damaged"):
        edgerun.load(bundle, deadline_ms=90, device="cpu")


def test_profiles_and_limits_that_need_a_sensor(bundle, clock, caplog):
    with pytest.raises(edgerun.EngineError, match="needs a sensor"):
        edgerun.load(bundle, power_cap_w=30, device="cpu")
    hot = FakeSensor(mode="MAXN", power_w=10.0, temp_c=95.0)
    with edgerun.load(bundle, profile="orin-30w", min_budget=2, sensor=hot, device="cpu") as runtime:
        frame = runtime.run(INPUTS)
        with pytest.raises(edgerun.InputError, match="monotonic"):
            runtime.run(INPUTS, arrived_ns=time.time_ns())
    assert (runtime.precision, frame.budget, frame.reason) == ("fp16", 2, "temperature unmet")
    assert "expects the power mode MODE_30W, but it is MAXN" in caplog.text


def test_calibrating_in_memory_leaves_no_state_behind(export):
    example = {"x": np.float32(1), "total": np.float32(0), "gain": np.float32(1)}
    bundle = export(lambda x, total, gain: total + x * gain, example, state={"total": "output"}, persistent=["gain"])
    with edgerun.load(bundle, deadline_ms=1000) as runtime:
        with pytest.raises(edgerun.InputError, match="'gain' is missing"):
            runtime.run({"x": 1})
        assert runtime.run({"x": 2, "gain": 3}).outputs["output"] == 6


def test_the_worst_route_assumes_the_worst_of_what_the_budget_does_not_limit(export):
    def model(x, on, keep, arm):
        for index in range(3):
            x = gated(on[index], torch.sin, x, name=f"layer{index}", optional=True)
        x = pruned(lambda kept, valid: kept + 1, x, keep, buckets=[1], name="tokens", scatter=True)
        x = switch(arm, [torch.neg, torch.cos], x, name="head")
        return repeat(lambda h: (h + 1, h[0] < 0), x, max_steps=5, name="loop")

    bundle = export(model, INPUTS | {"on": np.ones(3, bool), "keep": np.ones(2, bool), "arm": 0})
    plan, routes = open_bundle(bundle).plan, []
    with edgerun.load(bundle, device="cpu") as runtime:
        for on, arm in (([1, 0, 0], 0), ([1, 1, 0], 1)):
            runtime.frames.launch({"x": [0, 0], "on": on, "keep": [0, 0], "arm": arm}, None)
            routes.append([list(runtime.frames.wait().words)])
    priced = {
        "layer0": 1,
        "layer1": 2,
        "layer2": 4,
        "tokens[1]": 10,
        "tokens[2]": 20,
        "head[0]": 100,
        "head[1]": 200,
        "loop": 1000,
    }
    stage_ms = {run.name: priced.get(run.name, 0) for run in walk(plan.steps) if isinstance(run, Run)}
    costs = CostModel(plan, RouteTable(plan), stage_ms)
    assert costs.route_ms(routes[0][0]) % 1000 == 111
    small, large = costs.budget_costs(routes)
    assert (small.mandatory_ms % 1000, small.worst_ms % 1000, large.worst_ms % 1000) == (120, 124, 226)
    assert [need - large.mandatory_ms for need in large.needs_ms] == [1, 2, 4]
