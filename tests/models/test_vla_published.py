"""The VLA at the published size, with random weights, on real video."""

import itertools

import numpy as np
import pytest
from helpers import assert_same
from models.vla_helpers import EagerRuntime

import edgerun
from edgerun.bundle import open_bundle
from edgerun.models.vla.exporting import export_vla, switches
from edgerun.models.vla.loading import load_vla

pytestmark = pytest.mark.slow
SPEED_M_S = 25.0


@pytest.fixture(scope="module")
def frames(data_dir):
    """The video has no poses, so these are of a straight road at a steady speed."""
    import av

    with av.open(data_dir / "dashcam/solidWhiteRight.mp4") as video:
        return [
            {
                "image": frame.to_ndarray(width=1024, height=512, format="rgb24"),
                "speed_m_s": np.array(SPEED_M_S, np.float32),
                "targets_m": np.array([[15, 0], [30, 0]], np.float32),
                "pose": np.array([SPEED_M_S * frame.time, 0, 0], np.float32),
                "time_ns": np.array(round(frame.time * 1e9), np.int64),
            }
            for frame in itertools.islice(video.decode(video=0), 3)
        ]


@pytest.fixture(scope="module")
def bundle(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("vla") / "vla.edgerun"
    export_vla(load_vla("vla"), path, frames[:1])
    return path


def test_the_bundle_equals_eager_pytorch_on_dashcam_frames(bundle, frames):
    # The third frame is the first to read a deviation.
    chosen = [switches(), switches(adaptive=False), switches(adaptive=False, explain=True)]
    runs = [(inputs | more, budget) for inputs, more, budget in zip(frames, chosen, (24, 24, 6), strict=True)]
    with edgerun.load(bundle, engine="onnxruntime") as runtime:
        found = [runtime.run(inputs, budget=budget) for inputs, budget in runs]
    del runtime
    eager = EagerRuntime(load_vla("vla"))
    for frame, (inputs, budget) in zip(found, runs, strict=True):
        assert_same(frame.outputs, eager.run(inputs, budget), 1e-3)
    assert found[-1].route["token"] == 100 and found[-1].outputs["selected"].sum() == 6
    assert found[1].outputs["next_route_deviation_m"].any()


def test_every_stage_builds_with_tensorrt_rtx(bundle):
    pytest.importorskip("tensorrt_rtx")
    report = edgerun.build(bundle, engine="tensorrt-rtx", precision="fp16", device="cpu")
    assert len(report.built) == sum(stage.kernel is None for stage in open_bundle(bundle).plan.stages.values())
