"""The shared trainer, losses and relaxations, and SWAN's stages on top of them."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
from models.swan_helpers import NARROW
from safetensors.torch import save_file
from torch import nn

from edgerun.errors import CheckError, InputError
from edgerun.models import training
from edgerun.models.boxes import decode_boxes, encode_boxes
from edgerun.models.detection_loss import detection_loss
from edgerun.models.relaxations import gumbel_sigmoid, soft_top_mask
from edgerun.models.swan.batches import BatchSource
from edgerun.models.swan.config import CONFIGS
from edgerun.models.swan.methods import STAGES
from edgerun.models.swan.model import Swan
from edgerun.models.swan.recipes import RECIPES
from edgerun.models.swan.sources import open_frames
from edgerun.models.swan.stages import make_stages
from edgerun.models.training import Stage, Trainer
from edgerun.models.weights import read_weights
from edgerun.nn import top_mask


def fit_line(checkpoint, *, stop_at=None, resume=False, seed=0):
    torch.manual_seed(0)
    model, calls = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.1), nn.Linear(4, 1)), []

    def losses(batch, progress):
        calls.append(progress)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return {"error": (model(batch)[:, 0] - batch.sum(1)).square().mean()}

    def draw(rng):
        return torch.tensor(rng.normal(size=(16, 2)), dtype=torch.float32)

    stages = [Stage("all", 30, 0.05, [model], draw, losses), Stage("last", 10, 0.01, [model[2]], draw, losses)]
    Trainer(model, checkpoint, {}, seed=seed).run(stages, resume=resume)
    return nn.utils.parameters_to_vector(model.parameters()).cpu(), len(calls)


@pytest.mark.parametrize("stop_at", [7, 35])
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr(training, "CHECKPOINT_PERIOD_S", 0)
    unbroken, _ = fit_line(tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        fit_line(tmp_path / "b", stop_at=stop_at)
    with pytest.raises(InputError, match="pass --resume"):
        fit_line(tmp_path / "b")
    with pytest.raises(InputError, match="different seed"):
        fit_line(tmp_path / "b", resume=True, seed=1)
    resumed, steps = fit_line(tmp_path / "b", resume=True)
    assert steps == 41 - stop_at
    assert torch.equal(resumed, unbroken)
    assert not torch.equal(fit_line(tmp_path / "c", seed=1)[0], unbroken)


def test_a_loss_that_is_not_finite_stops_before_it_reaches_the_weights(tmp_path):
    model = nn.Linear(1, 1)
    stage = Stage("bad", 3, 0.1, [model], lambda rng: 0, lambda batch, progress: {"main": model.bias.sum() / 0})
    with pytest.raises(CheckError, match="main loss"):
        Trainer(model, tmp_path / "checkpoint", {}).run([stage])
    assert model.bias.isfinite().all()


def test_a_newer_or_damaged_file_is_refused(tmp_path):
    save_file({"a": torch.ones(4)}, tmp_path / "w", {"edgerun": '{"format": 99}'})
    with pytest.raises(InputError, match="upgrade edgerun"):
        read_weights(tmp_path / "w")
    (tmp_path / "w").write_bytes((tmp_path / "w").read_bytes()[:-2])
    with pytest.raises(InputError, match="as safetensors"):
        read_weights(tmp_path / "w")


def test_the_detection_loss_vanishes_for_the_truth_in_any_order():
    boxes = torch.tensor([[[1, 2, -1, 4, 2, 1.5, 0.3, 1, 0], [-5, 0, -1, 1, 1, 2, -2, torch.nan, torch.nan]]])
    torch.testing.assert_close(decode_boxes(encode_boxes(boxes)), boxes, equal_nan=True)
    targets, labels = torch.cat([encode_boxes(boxes), torch.zeros(1, 1, 10)], 1), torch.tensor([[0, 1, -1]])
    codes, logits = targets.nan_to_num().flip(1), torch.tensor([[[-20.0, -20], [-20, 20], [20, -20]]])
    assert detection_loss(logits, codes, labels, targets) < 1e-6
    codes[0, 2, 0] += 1
    assert detection_loss(logits, codes, labels, targets) == pytest.approx(0.25 * 2 / 2)
    assert detection_loss(logits, codes, torch.full((1, 3), -1), targets) > 10


def test_relaxations_approach_their_hard_decisions():
    torch.manual_seed(0)
    scores, k = torch.stack([torch.randperm(20) / 4 for _ in range(3)]), torch.tensor([4, 8, 16])
    torch.testing.assert_close(soft_top_mask(scores, k, 0.01), top_mask(scores, k[:, None]).float())
    torch.testing.assert_close(soft_top_mask(scores, k, 2.0).sum(1), k.float())
    assert gumbel_sigmoid(torch.ones(20_000), 0.01).mean() == pytest.approx(1 / (1 + math.exp(-1)), abs=0.01)


TRAINED_PARTS = {
    "detector": {"pillars", "flatformer", "bev_neck", "swin", "camera_neck", "head"},
    "controller": {"controller"},
    "ste": {"ste_controller"},
    "skipgate": {"lidar_gate", "camera_gate"},
    "soft-pruning": {"lidar_pruner", "camera_pruner"},
    "hard-pruning": {"lidar_pruner", "camera_pruner", "head"},
}


@pytest.mark.parametrize(("name", "config"), [("swan-tiny", CONFIGS["swan-tiny"]), ("swan", NARROW)])
def test_each_stage_trains_its_own_parts_and_no_others(name, config, tmp_path):
    torch.manual_seed(0)
    model, recipe = Swan(config), RECIPES[name]
    batches = BatchSource(open_frames(config, None, count=2, seed=0, training=True), config, recipe.augmentation, 2)
    for stage in make_stages(model, recipe, batches, dict.fromkeys(STAGES, 6)):
        before = {name: tensor.clone().cpu() for name, tensor in model.state_dict().items()}
        Trainer(model, tmp_path / stage.name, {}).run([stage])
        changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor.cpu(), before[name])}
        assert {name.split(".")[0] for name in changed} == TRAINED_PARTS[stage.name]
        if stage.name in ("controller", "ste"):
            assert any(".scores." in name for name in changed)


@pytest.mark.slow
def test_two_processes_train_together(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m"]
    train = ["edgerun", "train", "swan-tiny", "--steps=3", "--batch-size=2", "--scenes=8", "--json", "-o"]
    result = subprocess.run(
        [*launch, *train, tmp_path / "w"], env=os.environ | {"ACCELERATE_USE_CPU": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["losses"].keys() == set(STAGES)
    assert [path.name for path in tmp_path.iterdir()] == ["w"]
