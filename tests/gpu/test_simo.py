"""SiMO as one CUDA graph, against eager PyTorch on the CPU. Needs no download and no data."""

import json

import numpy as np
import pytest
from models.simo_helpers import run_eager, with_sensors

import edgerun
from benchmarks.race.simo_workload import timing_model
from benchmarks.simo_presence import time_cases
from edgerun.models.simo.evaluate import Tally
from edgerun.models.simo.exporting import example_frame, export_simo
from edgerun.models.simo.sources import frame_inputs, open_scenes
from edgerun.runtime.verify import verify

pytestmark = pytest.mark.gpu


def test_the_tiny_model_is_as_accurate_on_the_gpu(tmp_path, record_property):
    model = timing_model("simo-tiny")
    export_simo(model, tmp_path / "tiny.edgerun")
    scenes = list(open_scenes(model.config, None, count=20, seed=0, training=False))
    with edgerun.load(tmp_path / "tiny.edgerun", device="cuda", dispatch="graph") as runtime:
        for condition in ("both", "camera", "lidar-ego", "alone"):
            on_gpu, on_cpu = (Tally(model.config, "simo", condition, 4) for _ in range(2))
            for scene in scenes:
                inputs = frame_inputs(scene, model.config, condition)
                frame = runtime.run(inputs)
                assert frame.route["lidar"] == inputs["has_lidar"].sum()
                on_gpu.add(scene, frame.outputs)
                on_cpu.add(scene, run_eager(model, inputs, 4))
            assert on_gpu.row().score == pytest.approx(on_cpu.row().score, abs=0.02)
        assert not runtime.run(with_sensors(inputs, [0] * 5, [0] * 5)).outputs["valid"].any()
        record_property("presence", json.dumps(time_cases(runtime, "simo-tiny", seconds=1)))


def test_the_published_size_runs_as_one_graph(tmp_path, record_property):
    model = timing_model("simo")
    inputs = with_sensors(example_frame(model.config), [1, 1, 0, 0, 0], [1, 0, 0, 0, 0])
    export_simo(model, tmp_path / "simo.edgerun", [inputs])
    with edgerun.load(tmp_path / "simo.edgerun", device="cuda", dispatch="graph") as runtime:
        # Random weights give nearly equal scores, so FP16 reorders the boxes. The stages must still agree.
        assert all(stage.passed for stage in verify(runtime).stages)
        outputs, expected = runtime.run(inputs).outputs, run_eager(model, inputs, 4)
        assert np.isfinite(outputs["boxes"]).all()
        assert outputs["scores"].max() == pytest.approx(expected["scores"].max(), rel=0.05)
        record_property("engine", runtime.engine)
        record_property("presence", json.dumps(time_cases(runtime, "simo", seconds=3)))
