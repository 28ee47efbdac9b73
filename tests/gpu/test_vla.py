"""The VLA as one CUDA graph, with its history and its sentence. Needs no download and no data."""

import json
import statistics
from functools import partial

import numpy as np
import pytest
from helpers import relative_error
from models.vla_helpers import EagerRuntime

import edgerun
from edgerun.models.vla.drives import simulated_drive
from edgerun.models.vla.evaluate import drive_course, score_methods
from edgerun.models.vla.exporting import example_frame, export_vla, switches
from edgerun.models.vla.loading import load_vla
from edgerun.progress import silently
from edgerun.runtime.verify import verify

pytestmark = pytest.mark.gpu


def test_the_tiny_model_drives_on_the_gpu(tmp_path, uncompiled, record_property):
    model = load_vla("vla-tiny")
    config, drive = model.config, simulated_drive(model.config, 0, 0, training=False)
    export_vla(model, tmp_path / "tiny.edgerun")
    frames = [drive.inputs(index) | switches(adaptive=False, explain=True) for index in range(100)]
    eager = EagerRuntime(model)
    expected = [eager.run(inputs, 12) for inputs in frames]
    with edgerun.load(tmp_path / "tiny.edgerun", device="cuda", dispatch="graph") as runtime:
        for _ in range(2):
            runtime.reset()
            same_sentences = 0
            for inputs, outputs in zip(frames, expected, strict=True):
                found = runtime.run(inputs, budget=12).outputs
                for name in ("route_m", "speed_m", "next_scene", "next_route_deviation_m"):
                    np.testing.assert_allclose(found[name], outputs[name], atol=0.1, rtol=0, err_msg=name)
                same_sentences += (found["explanation"] == outputs["explanation"]).all()
            assert same_sentences >= 95
        routes = [partial(drive_course, config, 0, index) for index in range(10)]
        (adaptive,) = score_methods(runtime, config, routes, ["adaptive"], [12], 0, silently)
    record_property("score", adaptive.score)
    assert adaptive.score >= 0.8 and adaptive.layers < 7


def test_the_published_size_runs_as_one_graph(tmp_path, uncompiled, record_property):
    model = load_vla("vla")
    inputs = example_frame(model.config)
    export_vla(model, tmp_path / "vla.edgerun", [inputs])
    expected = EagerRuntime(model).run(inputs | switches(adaptive=False), 24)
    with edgerun.load(tmp_path / "vla.edgerun", device="cuda", dispatch="graph") as runtime:
        assert not verify(runtime).problem
        runtime.reset()
        frame = runtime.run(inputs | switches(adaptive=False, explain=True), budget=24)
        assert relative_error(frame.outputs["route_m"], expected["route_m"]) < 0.05
        assert frame.route["token"] == (frame.outputs["explanation"] >= 0).sum()
        medians_ms = {
            f"{budget} layers{', explained' * explain}": statistics.median(
                runtime.run(inputs | switches(adaptive=False, explain=explain), budget=budget).latency_ms
                for _ in range(10)
            )
            for budget in (4, 11, 24)
            for explain in (False, True)
        }
        record_property("engine", runtime.engine)
    record_property("median_ms", json.dumps(medians_ms))
