"""SWAN through export and the runtime."""

import numpy as np
import pytest
from models.swan_helpers import NARROW, assert_same_detections, run_eager

import edgerun
from edgerun.errors import CheckError, InputError
from edgerun.models.data.corruptions import CONDITIONS
from edgerun.models.swan.budgets import LEVELS
from edgerun.models.swan.drive import GOVERNED_FRAMES, LEGS, drive
from edgerun.models.swan.evaluate import Tally
from edgerun.models.swan.exporting import example_frame, export_swan
from edgerun.models.swan.frame import SwanFrame
from edgerun.models.swan.layer_costs import measure_layer_costs
from edgerun.models.swan.layer_names import LAYER_NAMES
from edgerun.models.swan.loading import load_swan
from edgerun.models.swan.model import Swan
from edgerun.models.swan.picture import draw_animation, draw_picture
from edgerun.models.swan.sources import frame_inputs, open_frames
from edgerun.plan import If, walk
from edgerun.runtime.verify import verify


@pytest.fixture(scope="module")
def model():
    return load_swan("swan-tiny")


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("swan") / "tiny.edgerun"
    export_swan(model, path)
    return path


@pytest.fixture(scope="module")
def runtime(bundle):
    with edgerun.load(bundle, engine="onnxruntime") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def samples(model):
    return list(open_frames(model.config, None, count=40, seed=7, training=False))


@pytest.fixture
def inputs(samples):
    return frame_inputs(samples[0])


def layers_run(frame):
    return [name for name in LAYER_NAMES if frame.route.get(name)]


@pytest.mark.parametrize("budget", LEVELS)
def test_the_bundle_equals_eager_pytorch_and_keeps_its_level(model, runtime, samples, budget):
    level, config = LEVELS[budget], model.config
    for sample, corrupt in zip(samples, CONDITIONS.values(), strict=False):
        inputs = frame_inputs(corrupt(sample, np.random.default_rng(0)))
        frame = runtime.run(inputs, budget=budget)
        assert_same_detections(frame.outputs, run_eager(SwanFrame(model), inputs, budget))
        assert len(layers_run(frame)) <= frame.outputs["selected"].sum() <= level.layers
        assert frame.outputs["kept"].sum() <= (config.lidar_tokens + config.camera_tokens) * level.token_eighths / 8
        assert frame.route["lidar"] + frame.route["camera"] == level.sensors


def test_the_layers_and_nothing_else_are_optional(runtime):
    optional = {step.name for step in walk(runtime.workspace.plan.steps) if isinstance(step, If) and step.optional}
    assert optional == set(LAYER_NAMES)


def test_fp16_passes_verify_and_scores_as_fp32_does(model, bundle, runtime, samples):
    tallies = [Tally(model.config, "swan", "clean", 16) for _ in range(2)]
    with edgerun.load(bundle, engine="torch", precision="fp16", device="cpu") as half:
        assert verify(half).problem is None
        for sample in samples[:12]:
            for tally, each in zip(tallies, (runtime, half), strict=True):
                tally.add(sample, each.run(frame_inputs(sample)).outputs)
    assert tallies[1].row().score == pytest.approx(tallies[0].row().score, abs=0.02)


def test_it_finds_objects_in_unseen_scenes(model, runtime, samples):
    tally = Tally(model.config, "swan", "clean", 16)
    for sample in samples:
        tally.add(sample, runtime.run(frame_inputs(sample), budget=16).outputs)
    assert tally.row().score > 0.6


def test_lidar_layers_run_at_the_smallest_bucket(runtime, inputs):
    cells = np.stack(np.meshgrid(np.arange(-15.5, 16), np.arange(-15.5, 16), -1, 10, 0), -1).reshape(-1, 5)
    for count, bucket in [(256, 256), (257, 576), (1024, 1024)]:
        assert runtime.run(inputs | {"points": cells[:count].astype(np.float32)}, budget=16).route["pillars"] == bucket


@pytest.mark.parametrize(
    "change",
    [
        lambda inputs: {"points": inputs["points"][:0]},
        lambda inputs: {"points": inputs["points"][:5]},
        lambda inputs: {"points": inputs["points"] * np.nan},
        lambda inputs: {"images": 0 * inputs["images"]},
    ],
    ids=["no points", "less than a group", "only NaN points", "black cameras"],
)
def test_odd_frames_have_defined_outputs(model, runtime, inputs, change):
    inputs |= change(inputs)
    outputs = runtime.run(inputs, budget=16).outputs
    assert all(np.isfinite(value).all() for value in outputs.values())
    assert_same_detections(outputs, run_eager(SwanFrame(model), inputs, 16))


def test_a_raw_sweep_with_rings_gives_the_same_boxes(runtime, inputs, samples):
    raw = np.column_stack([inputs["points"][:, :4], samples[0].rings])
    assert_same_detections(
        runtime.run(inputs | {"points": raw}, budget=8).outputs, runtime.run(inputs, budget=8).outputs
    )


def test_half_precision_bytes_read_as_single_fail_the_frame(runtime, inputs):
    misread = inputs["points"][:4000].astype(np.float16).ravel().view(np.float32).reshape(-1, 5)
    with pytest.raises(CheckError, match="5 columns of float32"):
        runtime.run(inputs | {"points": misread}, budget=8)


def test_points_that_are_not_finite_are_left_out(runtime, inputs):
    bad = np.repeat(inputs["points"][:1], 10, 0)
    bad[np.arange(10), np.arange(10) % 5] = np.repeat([np.nan, np.inf], 5)
    spoiled = runtime.run(inputs | {"points": np.vstack([bad, inputs["points"]])}, budget=8)
    assert_same_detections(spoiled.outputs, runtime.run(inputs, budget=8).outputs)


@pytest.mark.parametrize(("sensor", "data", "other"), [("lidar", "points", "camera"), ("camera", "images", "lidar")])
def test_an_absent_sensor_is_not_read_and_its_budget_goes_to_the_other(runtime, inputs, samples, sensor, data, other):
    inputs[f"has_{sensor}"] = np.array(False)
    given = runtime.run(inputs | {data: getattr(samples[1], data)}, budget=4)
    del inputs[data]
    left_out = runtime.run(inputs, budget=4)
    np.testing.assert_array_equal(left_out.outputs["boxes"], given.outputs["boxes"])
    assert [name.split("_")[0] for name in np.array(LAYER_NAMES)[left_out.outputs["selected"]]] == [other] * 4
    assert runtime.run(inputs, budget=1).route[other]


def test_no_kept_token_gives_no_boxes(runtime, inputs):
    outputs = runtime.run(inputs | {"has_lidar": np.array(False), "has_camera": np.array(False)}, budget=16).outputs
    assert not outputs["kept"].any()
    assert not outputs["valid"].any()
    assert np.isfinite(outputs["boxes"]).all()


def test_bad_frames_fail_and_leave_the_runtime_usable(runtime, inputs):
    before = runtime.run(inputs, budget=4).outputs
    with pytest.raises(InputError, match="8192"):
        runtime.run(inputs | {"points": np.zeros((8193, 5), np.float32)}, budget=4)
    with pytest.raises(CheckError, match="lidar2img"):
        runtime.run(inputs | {"lidar2img": 0 * inputs["lidar2img"]}, budget=4)
    np.testing.assert_array_equal(runtime.run(inputs, budget=4).outputs["boxes"], before["boxes"])


def test_the_drive_is_drawn(model, bundle):
    moments, governed = drive(bundle, model.config, 0, "onnxruntime")
    assert len(governed.frames) == GOVERNED_FRAMES and all(frame.reason != "manual" for frame in governed.frames)
    assert {moment.leg for moment in moments} == set(LEGS)
    assert moments[-1].gflops < 0.6 * moments[0].gflops
    assert draw_picture(moments, model.config, governed).startswith(b"\x89PNG")
    assert draw_animation(moments[:2], model.config).startswith(b"GIF89a")


@pytest.mark.slow
def test_budgets_in_milliseconds_with_measured_costs(tmp_path):
    model = Swan(NARROW)
    inputs = example_frame(model)
    export_swan(model, tmp_path / "ms.edgerun", budgets_ms=[1, 3, 1000])
    with edgerun.load(tmp_path / "ms.edgerun", engine="onnxruntime") as runtime:
        costs_ms = measure_layer_costs(runtime, inputs, repeats=7)
        assert np.median(costs_ms) > 0.05
        for budget_ms in (1.0, 3.0, 1000.0):
            selected = runtime.run(inputs | {"layer_costs_ms": costs_ms}, budget=budget_ms).outputs["selected"]
            left_ms = budget_ms - costs_ms[selected].sum()
            assert 0 <= left_ms < costs_ms[~selected].min(initial=np.inf)
        crowded = np.random.default_rng(0).uniform(-18, 18, (12_000, 5)) * [1, 1, 0, 1, 0]
        with pytest.raises(CheckError, match="more than 3072 pillars"):
            runtime.run(inputs | {"points": crowded.astype(np.float32)}, budget=1.0)
