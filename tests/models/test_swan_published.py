"""SWAN at the published size, on real sensor data. Its weights are random apart from Swin-T's."""

import numpy as np
import pytest
from models.swan_helpers import assert_same_detections, run_eager

import edgerun
from benchmarks.swan_arithmetic import worst_gflops
from edgerun.bundle import open_bundle
from edgerun.models.data.frame_list import FrameList
from edgerun.models.data.point_files import read_points
from edgerun.models.swan.budgets import LEVELS
from edgerun.models.swan.exporting import export_swan
from edgerun.models.swan.frame import SwanFrame
from edgerun.models.swan.layer_names import LAYER_NAMES
from edgerun.models.swan.loading import load_swan
from edgerun.models.swan.sources import frame_inputs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return load_swan("swan")


@pytest.fixture(scope="module")
def frames(model, data_dir):
    frame = frame_inputs(FrameList(data_dir / "nuscenes_sample", model.config.classes)[0])
    cloud = read_points(next((data_dir / "nuscenes_multisweep").glob("*.bin")), 5, "float16")
    return {"one sweep": frame, "ten sweeps": {**frame, "points": cloud}}


@pytest.fixture(scope="module")
def bundle(model, frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("swan") / "swan.edgerun"
    export_swan(model, path, [frames["ten sweeps"]])
    return path


def test_the_bundle_equals_eager_pytorch_on_real_frames(model, bundle, frames):
    found = {}
    with edgerun.load(bundle, engine="onnxruntime") as runtime:
        for name, inputs in frames.items():
            for budget in (4, 16):
                found[name, budget] = runtime.run(inputs, budget=budget)
    for (name, budget), frame in found.items():
        assert_same_detections(frame.outputs, run_eager(SwanFrame(model), frames[name], budget), flipped_tokens=4)
        assert frame.route["pillars"] == {"one sweep": 12_288, "ten sweeps": 45_056}[name]
        assert frame.outputs["selected"].sum() == budget

    calibrated = found["ten sweeps", 16]
    lidar, camera = np.split(calibrated.outputs["kept"], [32_400])
    assert (1 - lidar.mean(), 1 - camera.mean(), len(camera)) == pytest.approx((0.5116, 0.7446, 6000), abs=0.02)
    assert 6 <= sum(calibrated.route[name] for name in LAYER_NAMES) <= 15


def test_the_cheapest_level_costs_about_a_third_of_budget_16(bundle):
    plan = open_bundle(bundle).plan
    assert worst_gflops(plan, LEVELS[1]) / worst_gflops(plan, LEVELS[16]) < 0.37


def test_every_stage_builds_with_tensorrt_rtx(bundle):
    pytest.importorskip("tensorrt_rtx")
    report = edgerun.build(bundle, engine="tensorrt-rtx")
    stages = open_bundle(bundle).plan.stages.values()
    assert len(report.built) == sum(stage.kernel is None for stage in stages)
    assert {stage.kernel.name for stage in stages if stage.kernel} == {"compact", "prefix_sum", "scatter"}
