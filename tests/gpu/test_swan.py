"""SWAN as one CUDA graph, against eager PyTorch on the CPU. Needs no download and no data."""

import json
import statistics

import numpy as np
import pytest
from models.swan_helpers import run_eager

import edgerun
from edgerun.models.swan.evaluate import Tally
from edgerun.models.swan.exporting import example_frame, export_swan
from edgerun.models.swan.frame import SwanFrame
from edgerun.models.swan.loading import load_swan
from edgerun.models.swan.sources import frame_inputs, open_frames
from edgerun.runtime.verify import verify

pytestmark = pytest.mark.gpu


def test_the_tiny_model_is_as_accurate_on_the_gpu(tmp_path):
    model = load_swan("swan-tiny")
    export_swan(model, tmp_path / "tiny.edgerun")
    samples = list(open_frames(model.config, None, count=50, seed=0, training=False))
    with edgerun.load(tmp_path / "tiny.edgerun", device="cuda", dispatch="graph") as runtime:
        for budget in (1, 4, 16):
            on_gpu, on_cpu = (Tally(model.config, "swan", "clean", budget) for _ in range(2))
            for sample in samples:
                on_gpu.add(sample, runtime.run(frame_inputs(sample), budget=budget).outputs)
                on_cpu.add(sample, run_eager(SwanFrame(model), frame_inputs(sample), budget))
            assert on_gpu.row().score == pytest.approx(on_cpu.row().score, abs=0.02)


def test_the_published_size_runs_as_one_graph(tmp_path, record_property):
    model = load_swan("swan", "random")
    inputs = example_frame(model)
    export_swan(model, tmp_path / "swan.edgerun", [inputs])
    with edgerun.load(tmp_path / "swan.edgerun", device="cuda", dispatch="graph") as runtime:
        assert not verify(runtime).problem
        for budget in (4, 16):
            outputs, expected = runtime.run(inputs, budget=budget).outputs, run_eager(SwanFrame(model), inputs, budget)
            assert outputs["selected"].sum() == budget
            assert np.isfinite(outputs["boxes"]).all()
            # Random weights leave many decisions near their thresholds, where FP16 may flip them.
            assert outputs["kept"].mean() == pytest.approx(expected["kept"].mean(), abs=0.1)
        medians_ms = {
            budget: statistics.median(runtime.run(inputs, budget=budget).latency_ms for _ in range(30))
            for budget in (1, 4, 8, 16)
        }
        record_property("engine", runtime.engine)
    record_property("median_ms", json.dumps(medians_ms))
