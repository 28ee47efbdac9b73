"""SiMO at the published size, on a real cloud. Its weights are random."""

import numpy as np
import pytest
from models.simo_helpers import run_eager, with_sensors

import edgerun
from benchmarks.race.simo_workload import timing_model
from edgerun.bundle import open_bundle
from edgerun.models.data.point_files import read_points
from edgerun.models.simo.exporting import example_frame, export_simo

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return timing_model("simo")


@pytest.fixture(scope="module")
def frame(model, data_dir):
    """KITTI's cloud on two vehicles, of which the ego also has simulated cameras."""
    cloud = read_points(data_dir / "kitti/000008.bin", 4)
    whole = example_frame(model.config) | {"points_0": cloud, "points_1": cloud}
    return with_sensors(whole, [1, 1, 0, 0, 0], [1, 0, 0, 0, 0])


@pytest.fixture(scope="module")
def bundle(model, frame, tmp_path_factory):
    export_simo(model, path := tmp_path_factory.mktemp("simo") / "simo.edgerun", [frame])
    return path


def test_the_bundle_equals_eager_pytorch_on_a_real_cloud(model, bundle, frame):
    with edgerun.load(bundle, engine="onnxruntime") as runtime:
        found = runtime.run(frame)
    expected = run_eager(model, frame, 4)
    assert [found.route[name] for name in ("lidar", "camera", "lamma_both", "lamma_one")] == [2, 1, 1, 1]
    # Random weights give nearly equal scores, so rounding changes a few of the boxes that stay.
    rows = [
        np.column_stack([each["boxes"][:, :6], each["scores"]])[each["valid"]] for each in (found.outputs, expected)
    ]
    assert len(rows[0]) > 50
    assert (np.abs(rows[0][:, None] - rows[1]).max(2).min(1) < 1e-3).mean() > 0.9


def test_every_stage_builds_with_tensorrt_rtx(bundle):
    pytest.importorskip("tensorrt_rtx")
    report = edgerun.build(bundle, engine="tensorrt-rtx")
    stages = open_bundle(bundle).plan.stages.values()
    assert len(report.built) == sum(stage.kernel is None for stage in stages)
    assert {stage.kernel.name for stage in stages if stage.kernel} == {"scatter"}
