"""The simulated courses, users' drives and the three stages of training."""

import json

import numpy as np
import pytest
import torch
from models.vla_helpers import write_drive
from typer.testing import CliRunner

from edgerun.cli import app
from edgerun.errors import InputError
from edgerun.models import training
from edgerun.models.training_job import TrainingJob
from edgerun.models.vla import train
from edgerun.models.vla.config import CONFIGS
from edgerun.models.vla.driver import SITUATIONS, Driver
from edgerun.models.vla.grpo import policy_loss
from edgerun.models.vla.imitation import balance_loss, diversity_loss
from edgerun.models.vla.loading import load_vla
from edgerun.models.vla.recorded import read_drives
from edgerun.models.vla.trip import Trip
from edgerun.models.vla.vehicle import controls, to_ego

TINY = CONFIGS["vla-tiny"]


def ride(index, change=lambda curvature, speed_m_s: (curvature, speed_m_s)):
    trip, situations = Trip(0, index, training=False), set()
    driver = Driver(trip, TINY)
    while not trip.ended:
        advice = driver.advise()
        situations.add(advice.situation)
        trip.move(*change(*controls(advice.route_m, advice.speed_m)))
    return trip, situations


@pytest.mark.parametrize("index", range(3))
def test_only_a_driver_who_steers_and_brakes_scores(index):
    trip, situations = ride(index)
    assert trip.score == 1 and situations == set(SITUATIONS)
    assert len(ride(index, lambda curvature, _: (curvature, 7.0))[0].struck) == 2
    assert ride(index, lambda _, speed_m_s: (0.0, speed_m_s))[0].score < 0.5
    assert ride(index, lambda curvature, _: (curvature, 0.0))[0].score < 0.001


def test_training_never_sees_a_scored_course():
    lanes = [Trip(0, 0, training=training).course.lane.headings for training in (True, False, False)]
    assert (lanes[1] == lanes[2]).all() and (lanes[0] != lanes[1]).all()


def test_the_routing_losses():
    same, apart = torch.tensor([[1.0, 0], [1, 0]]), torch.eye(2)
    assert diversity_loss(same, apart) == pytest.approx(0.95**2)
    assert diversity_loss(same, same) == diversity_loss(apart, apart) == balance_loss(apart) == 0
    assert balance_loss(same) == pytest.approx(0.45**2)


def test_the_policy_moves_towards_the_better_action_of_a_group():
    logits = torch.zeros(1, 10, requires_grad=True)
    policy = logits.softmax(1)
    policy_loss(policy, policy.detach(), torch.tensor([[1, 4, 7]]), torch.tensor([[-3.0, -2.0, -1.0]])).backward()
    assert logits.grad[0, 7] < 0 < logits.grad[0, 1] and logits.grad[0, 4].abs() < 1e-6


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drives") / "monday"
    return folder, write_drive(folder, TINY, 80, origin_m=5.4e6, start_s=1.8e9, encoding="utf-8-sig")


def test_a_log_is_labelled_with_where_the_vehicle_went(log):
    folder, simulated = log
    (drive,), poses = read_drives(folder.parent, TINY), simulated.readings["pose"]
    assert 10 < len(drive) < 80 and drive.explanations == simulated.explanations[: len(drive)]
    np.testing.assert_array_equal(drive.image(3), simulated.image(3))
    np.testing.assert_allclose(drive.readings["time_ns"], simulated.readings["time_ns"][: len(drive)], atol=1e3)
    np.testing.assert_allclose(drive.speed_m[5, 3], to_ego(poses[10, :2], poses[5]), atol=1e-3)  # a second later
    np.testing.assert_allclose(np.linalg.norm(np.diff(drive.route_m, axis=1), axis=2), 2, atol=0.05)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace(",", ";"), "commas between columns"),
        (lambda text: text.replace("yaw_rad", "yaw"), "one column 'yaw_rad'"),
        (lambda text: text.replace("\n4.png", "\nlost.png"), "line 6: there is no image 'lost.png'"),
        (lambda text: text.replace("\n4.png,1", "\n4.png,"), "line 6: time_s must rise"),
        (lambda text: text.replace("\n4.png,", "\n4.png,x"), "line 6: could not convert"),
        (lambda text: text.replace("clear", "empty"), "'empty' is not in the vocabulary"),
        (lambda text: text.replace(" clear", ", clear"), "put quotes around"),
        (lambda text: text.replace("x_m,y_m", "y_m,x_m"), "do not move at speed_m_s along yaw_rad"),
        (lambda text: "\n".join(text.splitlines()[:9]), "too short"),
    ],
)
def test_a_faulty_log_is_refused_with_the_cause(log, tmp_path, spoil, message):
    for image in log[0].glob("*.png"):
        (tmp_path / image.name).symlink_to(image)
    (tmp_path / "frames.csv").write_text(spoil((log[0] / "frames.csv").read_text("utf-8-sig")))
    with pytest.raises(InputError, match=message):
        read_drives(tmp_path, TINY)


def trained(path, **options):
    train.train_vla(TrainingJob("vla-tiny", path, **{"steps": 2, "batch_size": 3, "scenes": 1, **options}))
    return load_vla("vla-tiny", path).state_dict()


@pytest.mark.parametrize(
    ("stage", "parts"),
    [
        ("routing", {"language.model.layers.0", "language.model.layers.1", "target_encoder", "deviations", "router"}),
        ("budget", {"scheduler", "deviations"}),
    ],
)
def test_a_stage_changes_only_its_own_parts(log, tmp_path, stage, parts):
    before = load_vla("vla-tiny").state_dict()
    after = trained(tmp_path / "w", weights="vla-tiny", stages=[stage], data=log[0])
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert {".".join(name.split(".")[: 4 if name.startswith("language") else 1]) for name in changed} == parts


def test_a_run_resumes_exactly_with_its_adapters_and_anchor(tmp_path, monkeypatch):
    whole, budget_losses = trained(tmp_path / "whole"), train.budget_losses

    def interrupted(*arguments):
        if arguments[-1] > 0:
            raise KeyboardInterrupt
        return budget_losses(*arguments)

    monkeypatch.setattr(training, "CHECKPOINT_PERIOD_S", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train, "budget_losses", interrupted)
        trained(tmp_path / "halves")
    torch.testing.assert_close(trained(tmp_path / "halves", resume=True), whole, atol=0, rtol=0)


def test_a_stage_needs_those_before_it(tmp_path):
    with pytest.raises(InputError, match="'budget' needs 'routing' first"):
        trained(tmp_path / "w", stages=["base", "budget"])


@pytest.mark.slow
def test_fine_tune_and_score_a_log_from_the_command_line(log, tmp_path):
    def edgerun(*arguments):
        result = CliRunner().invoke(app, [*arguments, f"--data={log[0]}", "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    tuned = str(tmp_path / "mine.safetensors")
    losses = edgerun("train", "vla-tiny", "--weights=vla-tiny", "--steps=3", "--batch-size=4", "-o", tuned)["losses"]
    assert set(losses["routing"]) == {"waypoints", "language", "diversity", "balance"}
    rows = edgerun("eval", "vla-tiny", f"--weights={tuned}", "--budgets=4")["rows"]
    assert [(row["method"], row["budget"]) for row in rows] == [("full", 12), ("random", 4), ("adaptive", 4)]
    assert all(0 <= row["score"] <= 1 and row["layers"] <= row["budget"] for row in rows)
