"""A training run's checkpoint outlasts faults and releases."""

import gc
import shutil

import pytest
import torch
from disk_faults import after_each_kill, leftovers, with_each_full_disk
from helpers import ROOT
from safetensors.torch import save_file
from torch import nn

from edgerun.errors import CheckError, InputError
from edgerun.models import training
from edgerun.models.training import Stage, Trainer
from edgerun.models.weights import read_weights

# Written by `fit(path, stop_after=3)`. Never regenerate it.
STORED = ROOT / "tests/stored/checkpoint_format_1.safetensors"


@pytest.fixture(autouse=True)
def checkpoint_at_every_step(monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_PERIOD_S", 0)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # each stage ends with one, which would be most of the time


def fit(checkpoint, *, stop_after=None, spoil=False):
    """Resumes if it can. It draws no random number, so that its result is the same under any torch or NumPy."""
    model, steps = nn.Linear(2, 1), []
    nn.utils.vector_to_parameters(torch.tensor([0.5, -0.5, 0.25]), model.parameters())

    def losses(batch, progress):
        if len(steps) == stop_after:
            raise KeyboardInterrupt
        steps.append(progress)
        error = (model(batch * (1 + progress)) - 1).square().mean()
        # A loss that is finite, with a gradient that is not.
        return {"error": error + (model.bias * 0).sqrt().sum() if spoil and len(steps) == 2 else error}

    stages = [
        Stage(name, count, 0.1, [model], lambda rng: torch.eye(2), losses) for name, count in (("a", 2), ("b", 3))
    ]
    Trainer(model, checkpoint, {"model": "line"}).run(stages, resume=checkpoint.exists())
    return nn.utils.parameters_to_vector(model.parameters()).tolist(), len(steps)


def test_a_format_1_checkpoint_resumes_with_its_optimizer(tmp_path):
    resumed, steps = fit(shutil.copy(STORED, tmp_path / "stored"))
    assert steps == 2 and resumed == pytest.approx(fit(tmp_path / "unbroken")[0], abs=1e-5)


@pytest.mark.parametrize(
    ("record", "message"),
    [('{"format": 2}', "format 2.*upgrade"), ('{"format": "2.0"}', "upgrade"), ("{", "cannot read"), ("7", "cannot")],
)
def test_a_newer_or_damaged_checkpoint_is_refused_and_kept(record, message, tmp_path):
    save_file(read_weights(STORED)[0], tmp_path / "c", {"edgerun": record})
    before = (tmp_path / "c").read_bytes()
    with pytest.raises(InputError, match=message):
        fit(tmp_path / "c")
    assert (tmp_path / "c").read_bytes() == before


def test_a_run_killed_at_any_point_resumes_to_the_same_weights(tmp_path):
    (folder := tmp_path / "run").mkdir()
    unbroken, steps_left = fit(tmp_path / "unbroken")[0], []
    for state in after_each_kill(lambda: fit(folder / "c"), folder, tmp_path / "store"):
        resumed, steps = fit(state / "c")
        assert resumed == unbroken and not leftovers(state)
        steps_left.append(steps)
    assert steps_left == sorted(steps_left, reverse=True) and set(steps_left) == set(range(6))


def test_a_run_that_fills_the_disk_at_any_point_resumes_to_the_same_weights(tmp_path):
    unbroken, steps_left = fit(tmp_path / "unbroken")[0], set()
    for error in with_each_full_disk(lambda: fit(tmp_path / "c")):
        assert "No space left" in str(error) and not leftovers(tmp_path)
        resumed, steps = fit(tmp_path / "c")
        assert resumed == unbroken
        steps_left.add(steps)
        (tmp_path / "c").unlink()
    assert steps_left == set(range(6))


def test_weights_that_a_gradient_spoiled_do_not_replace_the_checkpoint(tmp_path):
    with pytest.raises(CheckError, match="not finite"):
        fit(tmp_path / "c", spoil=True)
    assert fit(tmp_path / "c") == (fit(tmp_path / "unbroken")[0], 4)
