"""The packaged vla-tiny as a bundle."""

import io
from functools import partial

import numpy as np
import pytest
from models.vla_helpers import EagerRuntime
from PIL import Image

import edgerun
from edgerun.bundle import open_bundle
from edgerun.models.loading import packaged_weights
from edgerun.models.vla.demo import demo_drive
from edgerun.models.vla.drives import simulated_drive
from edgerun.models.vla.evaluate import METHODS, drive_course, layers_run, replay_drive, score_methods
from edgerun.models.vla.exporting import export_vla, switches
from edgerun.models.vla.loading import load_vla
from edgerun.models.vla.picture import draw_animation, draw_picture
from edgerun.progress import silently


@pytest.fixture(scope="module")
def model():
    return load_vla("vla-tiny")


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("vla") / "tiny.edgerun"
    export_vla(model, path)
    return path


@pytest.fixture(scope="module")
def shared_runtime(bundle):
    with edgerun.load(bundle, engine="onnxruntime") as runtime:
        yield runtime


@pytest.fixture
def runtime(shared_runtime):
    shared_runtime.reset()
    return shared_runtime


@pytest.fixture(scope="module")
def drive(model):
    drives = (simulated_drive(model.config, 0, index, training=False) for index in range(20))
    return next(drive for drive in drives if len(drive) >= 200)


def assert_same_frame(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(found[name], array, atol=5e-4, rtol=0, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], array, name)


def test_200_frames_equal_eager_pytorch_also_after_reset_and_beside_another_runtime(model, bundle, runtime, drive):
    frames = [drive.inputs(n) | switches(adaptive=n % 7 > 0, explain=n % 5 == 0) for n in range(200)]
    budgets = [12 if n % 3 else model.config.budgets[n % 10] for n in range(200)]
    eager, later_eager, expected = EagerRuntime(model), EagerRuntime(model), []
    with edgerun.load(bundle, engine="onnxruntime") as other:
        for n, (inputs, budget) in enumerate(zip(frames, budgets, strict=True)):
            expected.append(eager.run(inputs, budget))
            frame = runtime.run(inputs, budget=budget)
            assert_same_frame(frame.outputs, expected[-1])
            np.testing.assert_array_equal(layers_run(frame, model.config), expected[-1]["selected"])
            if n < 30:
                assert_same_frame(other.run(frames[n + 99], budget=12).outputs, later_eager.run(frames[n + 99], 12))
    assert max(np.abs(outputs["next_speed_deviation_m_s"]).max() for outputs in expected) > 0.5
    runtime.reset()
    for inputs, budget, outputs in zip(frames, budgets, expected, strict=True):
        assert_same_frame(runtime.run(inputs, budget=budget).outputs, outputs)


def test_the_budget_is_a_ceiling_on_the_models_own_choice(runtime, drive):
    wanted = set()
    for n in range(0, 200, 5):
        for budget in (2, 4, 12):
            outputs = runtime.run(drive.inputs(n) | switches(), budget=budget).outputs
            assert outputs["selected"].sum() == min(outputs["wanted_layers"], budget) and outputs["selected"][:2].all()
            wanted.add(int(outputs["wanted_layers"]))
    assert min(wanted) < 4 < max(wanted)
    assert runtime.run(drive.inputs(0) | switches(adaptive=False), budget=9).outputs["selected"].sum() == 9


def test_the_explanation_runs_only_when_asked_and_only_the_chosen_layers(runtime, drive):
    spoken = runtime.run(drive.inputs(0) | switches(adaptive=False, explain=True), budget=7)
    runtime.reset()
    silent = runtime.run(drive.inputs(0) | switches(adaptive=False), budget=7)
    assert [spoken.route[f"token.{n}"] for n in range(12)] == (4 * spoken.outputs["selected"]).tolist()
    assert (silent.outputs["explanation"] == -1).all() and not silent.route.get("token")
    np.testing.assert_array_equal(silent.outputs["route_m"], spoken.outputs["route_m"])


@pytest.mark.parametrize(
    ("name", "value"), [("pose", [5e5, 5e6, 0]), ("targets_m", [[np.nan, 0], [9, 0]]), ("speed_m_s", np.inf)]
)
def test_a_bad_reading_fails_the_frame_and_keeps_the_history(model, runtime, drive, name, value):
    eager, frames = EagerRuntime(model), [drive.inputs(n) | switches() for n in range(2)]
    runtime.run(frames[0])
    with pytest.raises(edgerun.EdgerunError, match=name):
        runtime.run(frames[1] | {name: np.array(value, np.float32)})
    assert_same_frame(runtime.run(frames[1]).outputs, [eager.run(inputs, 12) for inputs in frames][1])


def test_the_packaged_weights_drive(model, runtime):
    assert packaged_weights("vla-tiny").stat().st_size < 2e6
    routes = [partial(drive_course, model.config, 0, 0)]
    full, random, adaptive = score_methods(runtime, model.config, routes, METHODS, [12], 0, silently)
    assert full.layers == 12 and min(full.score, adaptive.score) >= 0.7 and full.explained > 0.6
    assert adaptive.straight_layers < adaptive.obstacle_layers and adaptive.layers < 7
    assert random.layers == pytest.approx(adaptive.layers, abs=0.8)


def test_a_recorded_drive_is_scored_open_loop(model, runtime, drive):
    (row,) = score_methods(
        runtime, model.config, [partial(replay_drive, model.config, drive)], ["full"], [], 0, silently
    )
    assert 0.5 < row.score < 1 and row.collisions is None


def test_the_demo_draws_its_drive(model, runtime):
    moments, trip = demo_drive(runtime, model.config, 0)
    assert trip.completion == 1
    assert Image.open(io.BytesIO(draw_picture(moments))).size == (1520, 580)
    assert Image.open(io.BytesIO(draw_animation(moments[:3]))).n_frames == 3


@pytest.mark.slow
def test_every_stage_builds_with_tensorrt_rtx(bundle):
    pytest.importorskip("tensorrt_rtx")
    report = edgerun.build(bundle, engine="tensorrt-rtx", precision="fp16", device="cpu")
    assert len(report.built) == sum(stage.kernel is None for stage in open_bundle(bundle).plan.stages.values())
