"""The exported tiny SiMO against eager PyTorch, as sensors and vehicles come and go."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from models.simo_helpers import assert_same_boxes, run_eager, with_sensors

import edgerun
from edgerun.errors import CheckError, InputError
from edgerun.models.arithmetic import route_gflops
from edgerun.models.loading import packaged_weights
from edgerun.models.simo.evaluate import Tally
from edgerun.models.simo.exporting import export_simo, with_every_input
from edgerun.models.simo.model import Simo, load_simo
from edgerun.models.simo.sources import frame_inputs, open_scenes
from edgerun.plan import Run, walk
from edgerun.runtime.verify import verify


@pytest.fixture(scope="module")
def model():
    return load_simo("simo-tiny")


@pytest.fixture(scope="module")
def scenes(model):
    return list(open_scenes(model.config, None, count=12, seed=5, training=False))


@pytest.fixture(scope="module")
def whole(model, scenes):
    return frame_inputs(scenes[0], model.config)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    export_simo(model, path := tmp_path_factory.mktemp("simo") / "tiny.edgerun")
    return path


@pytest.fixture(scope="module")
def runtime(bundle):
    with edgerun.load(bundle, engine="onnxruntime") as runtime:
        yield runtime


def test_every_stage_is_accurate_in_fp16(bundle):
    with edgerun.load(bundle, engine="torch", precision="fp16", device="cpu") as half:
        assert [str(stage) for stage in verify(half).stages if not stage.passed] == []


def test_every_presence_pattern_of_three_vehicles_in_any_order(model, scenes, runtime):
    frames = [
        with_sensors(frame_inputs(scenes[index % 3], model.config), [*flags[:3], 0, 0], [*flags[3:], 0, 0])
        for index, flags in enumerate(itertools.product((0, 1), repeat=6))
    ]
    expected = [run_eager(model, inputs, 4) for inputs in frames]
    assert sum(outputs["valid"].any() for outputs in expected) > 55
    for index in np.random.default_rng(0).permutation(2 * len(frames)) % len(frames):
        frame, lidar, camera = runtime.run(frames[index]), frames[index]["has_lidar"], frames[index]["has_camera"]
        assert_same_boxes(frame.outputs, expected[index])
        ran = [frame.route[name] for name in ("lidar", "camera", "lamma_both", "lamma_one", "vehicles")]
        assert ran == [each.sum() for each in (lidar, camera, lidar & camera, lidar ^ camera, lidar | camera)]


def test_an_absent_sensors_input_changes_nothing(runtime, whole):
    left_out = with_sensors(whole, [0, 1, 0, 1, 0], [1, 0, 0, 1, 0])
    expected = runtime.run(left_out).outputs
    spoilt = {name: np.full_like(array, np.nan if array.dtype.kind == "f" else 1) for name, array in whole.items()}
    spoilt |= left_out | {"lidar2ego": np.where(expected["used"][:, None, None], whole["lidar2ego"], np.nan)}
    for inputs in (spoilt, left_out, whole | left_out):
        np.testing.assert_equal(runtime.run(inputs).outputs, expected)
    assert expected["valid"].any()


def test_no_sensor_gives_no_boxes(runtime, whole):
    assert runtime.run(whole).outputs["valid"].any()
    frame = runtime.run(with_sensors(whole, [0] * 5, [0] * 5))
    assert not any(array.any() for array in frame.outputs.values())
    assert route_gflops(runtime.workspace.plan, frame.route) == 0


def test_no_box_is_given_where_no_vehicle_looks_or_on_the_ego(runtime, whole):
    moves = whole["lidar2ego"].copy()
    moves[1] = np.eye(4)
    moves[1, 0, 3] = 30
    outputs = runtime.run(with_sensors(whole, [0, 1, 0, 0, 0], [0] * 5) | {"lidar2ego": moves}).outputs
    assert outputs["boxes"][outputs["valid"], 0].min() > 2
    outputs = runtime.run(with_sensors(whole, [0, 1, 1, 1, 1], [0] * 5)).outputs
    assert np.hypot(*outputs["boxes"][outputs["valid"], :2].T).min() >= 1.5


def test_an_empty_cloud_and_stray_points_are_ordinary(model, runtime, whole):
    strays = np.concatenate([whole["points_0"], np.array([[np.nan] * 4, [1, 1, 0, np.inf]], np.float32)])
    inputs = whole | {"points_1": whole["points_1"][:0]}
    assert_same_boxes(runtime.run(inputs | {"points_0": strays}).outputs, run_eager(model, inputs, 4))


def test_the_budget_takes_the_nearest_collaborators_that_have_a_sensor(runtime, whole):
    moves = whole["lidar2ego"].copy()
    moves[1:, :2, 3] = [(30, 0), (-5, 3), (0, 71), (-12, 0)]
    inputs = whole | {"lidar2ego": moves}

    def used(inputs, budget):
        return np.flatnonzero(runtime.run(inputs, budget=budget).outputs["used"]).tolist()

    assert [used(inputs, budget) for budget in range(5)] == [[0], [0, 2], [0, 2, 4], [0, 1, 2, 4], [0, 1, 2, 4]]
    blind = with_sensors(inputs, [0, 1, 0, 1, 1], [0] * 5)
    assert [used(blind, budget) for budget in range(3)] == [[], [4], [1, 4]]


def test_bad_frames_name_their_fault_and_leave_no_trace(runtime, whole):
    expected, moves = runtime.run(whole).outputs, whole["lidar2ego"]
    with pytest.raises(InputError, match="'points_3' was left out"):
        runtime.run({name: array for name, array in whole.items() if name != "points_3"})
    for bad in (moves.transpose(0, 2, 1), 0 * moves, moves * np.array([1, 1, 1, np.nan], np.float32)):
        with pytest.raises(CheckError, match="rigid transform"):
            runtime.run(whole | {"lidar2ego": bad})
    with pytest.raises(CheckError, match="must be the identity"):
        runtime.run(whole | {"lidar2ego": moves[::-1]})
    with pytest.raises(CheckError, match="singular"):
        runtime.run(whole | {"lidar2img_2": 0 * whole["lidar2img_2"]})
    np.testing.assert_equal(runtime.run(whole).outputs, expected)


def test_bad_examples_are_refused(model, whole):
    with pytest.raises(InputError, match=r"'points_1' is float32\[9, 5\]"):
        with_every_input(whole | {"points_1": np.zeros((9, 5), np.float32)}, model.config)
    with pytest.raises(InputError, match="ego must have both"):
        with_every_input(with_sensors(whole, [0, 1, 1, 1, 1], [1] * 5), model.config)


def test_work_follows_what_is_present_and_weights_do_not(model, scenes, runtime):
    plan = runtime.workspace.plan
    both, alone, lidar = (
        route_gflops(plan, runtime.run(frame_inputs(scenes[0], model.config, condition)).route)
        for condition in ("both", "alone", "lidar")
    )
    assert alone / both < 0.3 and lidar / both < 0.5
    stages = [
        step.stage for step in walk(plan.steps) if isinstance(step, Run) and plan.stages[step.stage].multiply_adds
    ]
    assert len(stages) == len(set(stages)) < 12
    assert not verify(runtime).problem


def test_the_packaged_weights_detect(model, scenes, runtime):
    scores = {}
    for condition in ("both", "lidar", "camera", "alone"):
        tally = Tally(model.config, "simo", condition, 4)
        for scene in scenes:
            tally.add(scene, runtime.run(frame_inputs(scene, model.config, condition)).outputs)
        scores[condition] = tally.row().score
    assert scores["both"] > max(0.7, scores["alone"])
    assert scores["lidar"] > 0.95 * scores["both"] and scores["camera"] > 0.5 * scores["both"]
    assert packaged_weights("simo-tiny").stat().st_size < 2_000_000


def test_the_frame_is_one_graph_on_a_simulated_gpu(simulated_gpu, model, bundle, whole):
    with edgerun.load(bundle, dispatch="graph", precision="fp32") as runtime:
        for flags in (([1, 0, 1, 0, 0], [1, 1, 0, 0, 0]), ([0] * 5, [0] * 5), ([0, 0, 0, 0, 1], [0] * 5)):
            inputs = with_sensors(whole, *flags)
            assert_same_boxes(runtime.run(inputs).outputs, run_eager(model, inputs, 4))


@pytest.mark.slow
def test_attention_fusion_exports(model, whole, tmp_path):
    torch.manual_seed(0)
    untrained = Simo(replace(model.config, fusion="attention", min_score=0.0, max_boxes=8)).eval()
    untrained.simo.head.layer.weight.data[::10] *= 50  # scores far enough apart that rounding keeps their order
    export_simo(untrained, tmp_path / "attention.edgerun")
    with edgerun.load(tmp_path / "attention.edgerun", engine="onnxruntime") as runtime:
        for inputs in (whole, with_sensors(whole, [0, 1, 1, 0, 0], [0, 0, 1, 1, 0])):
            expected = run_eager(untrained, inputs, 4)
            assert expected["valid"].any()
            assert_same_boxes(runtime.run(inputs).outputs, expected)
