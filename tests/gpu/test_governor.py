import json
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict

import pytest
import torch
from helpers import assert_same, count_driver_calls, floats

import edgerun
from edgerun.devices import open_gpu
from edgerun.nn import gated
from edgerun.power import open_sensor

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("uncompiled")]
LAYERS, WIDTH = 16, 2048


def test_the_sensor_gives_real_readings(record_property):
    with closing(open_gpu()) as gpu, closing(open_sensor(gpu=gpu.uuid)) as sensor:
        sample = sensor.read()
    record_property(sensor.name, json.dumps(asdict(sample)))
    assert 1 < sample.power_w < 1500 and 0 < sample.temp_c < 110 and sample.gpu_mhz > 0


def test_the_guard_cuts_layers_inside_one_launch_while_another_stream_loads_the_gpu(export, record_property):
    layer = torch.nn.Linear(WIDTH, WIDTH)

    def model(x, on):
        h, count = x.expand(WIDTH, WIDTH).sin(), x.sum() * 0
        for index in range(LAYERS):
            h, count = gated(
                on, lambda h, count: (layer(h).tanh(), count + 1), h, count, name=f"layer{index}", optional=True
            )
        return {"mean": h.mean(), "count": count}

    inputs = {"x": floats(WIDTH), "on": True}
    bundle = export(model, inputs)
    with edgerun.load(bundle, precision="fp32") as runtime:
        whole = min((runtime.run(inputs) for _ in range(10)), key=lambda frame: frame.latency_ms)
    deadline_ms = 1.4 * whole.latency_ms
    other_stream, matrix = torch.cuda.Stream(), torch.randn(4096, 4096, device="cuda")

    def run_under_load(runtime):
        with torch.cuda.stream(other_stream):
            for _ in range(20):
                matrix @ matrix
        with count_driver_calls(calls := Counter()):
            frame = runtime.run(inputs)
        other_stream.synchronize()
        assert calls["cuGraphLaunch"] == 1
        return frame

    with edgerun.load(bundle, precision="fp32", dispatch="graph", deadline_ms=deadline_ms) as runtime:
        quiet = min((runtime.run(inputs) for _ in range(10)), key=lambda frame: len(frame.cut))
        assert quiet.cut == ()
        assert_same(quiet.outputs, whole.outputs)
        assert len(runtime.run(inputs, arrived_ns=time.monotonic_ns() - 10**9).cut) == LAYERS
        loaded = [run_under_load(runtime) for _ in range(20)]
    with edgerun.load(bundle, precision="fp32", dispatch="graph") as runtime:
        unguarded = [run_under_load(runtime) for _ in range(20)]
    record_property("deadline_ms", deadline_ms)
    for name, frames in (("guarded", loaded), ("unguarded", unguarded)):
        record_property(name, json.dumps([{"latency_ms": frame.latency_ms, "cut": len(frame.cut)} for frame in frames]))
    assert any(frame.cut for frame in loaded)
    assert all(frame.outputs["count"] == LAYERS - len(frame.cut) for frame in loaded)
