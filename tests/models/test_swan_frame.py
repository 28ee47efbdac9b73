"""A frame's decisions in eager PyTorch, and loading weights and settings."""

import numpy as np
import pytest
import torch
from models.swan_helpers import NARROW, run_eager

from edgerun.errors import CheckError, InputError
from edgerun.models.loading import packaged_weights, save_model
from edgerun.models.settings import read_config
from edgerun.models.swan.budgets import cap_tokens, fill_milliseconds
from edgerun.models.swan.config import CONFIGS
from edgerun.models.swan.exporting import example_frame
from edgerun.models.swan.frame import SwanFrame
from edgerun.models.swan.loading import load_swan
from edgerun.models.swan.model import Swan
from edgerun.models.swan.timing_weights import PRUNED_SHARES, calibrate_decisions


@pytest.mark.parametrize("limit", [0, 1, 37, 4999])
def test_the_token_cap_keeps_the_best(limit):
    logits = 4 * torch.randn(5000, generator=torch.Generator().manual_seed(0))
    kept = cap_tokens(logits, torch.tensor(limit))
    assert kept.sum() == limit
    assert (logits[kept] > logits[~kept].max() - 0.002).all()


@pytest.mark.parametrize("value", [0.3, 1e9])
def test_the_token_cap_breaks_ties_by_index(value):
    assert cap_tokens(torch.full((10,), value), torch.tensor(4)).tolist() == [True] * 4 + [False] * 6


def test_the_millisecond_controller_passes_over_layers_that_do_not_fit():
    scores, costs_ms = torch.tensor([1.0, 5, 4, 3, 3]), torch.tensor([0.5, 3, 3, 1.5, 1.5])
    assert fill_milliseconds(scores, costs_ms, torch.tensor(5.0)).tolist() == [True, True, False, True, False]


def test_an_untrained_model_is_calibrated_to_the_published_keep_rates():
    torch.manual_seed(0)
    model = Swan(NARROW)
    inputs = example_frame(model)
    calibrate_decisions(model, inputs)
    lidar, camera = np.split(run_eager(SwanFrame(model), inputs, 16)["kept"], [NARROW.lidar_tokens])
    assert {"lidar": 1 - lidar.mean(), "camera": 1 - camera.mean()} == pytest.approx(PRUNED_SHARES, abs=0.03)


def test_more_pillars_than_the_capacity_fail_the_frame():
    model = Swan(NARROW)
    points = np.random.default_rng(0).uniform(-18, 18, (12_000, 5)).astype(np.float32) * np.float32([1, 1, 0, 1, 0])
    with pytest.raises(CheckError, match="more than 3072 pillars"):
        run_eager(SwanFrame(model), example_frame(model) | {"points": points}, 4)


def test_the_packaged_weights_are_small_and_fully_trained():
    assert packaged_weights("swan-tiny").stat().st_size < 2_000_000
    assert len(load_swan("swan-tiny").trained_stages) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("camera = 2", "unknown field `camera`"),
        ("cameras = 0", "cameras must hold values from 1"),
        ("cameras = ", "not valid TOML"),
        ('classes = ["car", "car"]', "must not repeat"),
        ("range_high_m = [17, 16, 3]", "33 x 32 pillars"),
        ("range_high_m = [16, 16, -4]", "must be above"),
        ("camera_size = [20, 192]", "too few rows"),
        ("input_size = [30, 96]", "multiples of 16"),
        ("range_low_m = [nan, 0, 0]", "range_low_m"),
        ("pillar_buckets = [100]", "multiples of 32"),
    ],
)
def test_a_bad_setting_is_named(text, message, tmp_path):
    (tmp_path / "rig.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "rig.toml", CONFIGS["swan-tiny"])


def test_new_classes_need_fine_tuning_which_keeps_what_fits(tmp_path):
    config = tmp_path / "rig.toml"
    config.write_bytes(b'\xef\xbb\xbfclasses = ["car", "pedestrian"]\r\n')
    with pytest.raises(InputError, match=r"other settings \(classes\)"):
        load_swan("swan-tiny", config=config)
    model = load_swan("swan-tiny", "swan-tiny", config, for_training=True)
    assert torch.equal(model.swin.patches.weight, load_swan("swan-tiny").swin.patches.weight)
    save_model(model, "swan-tiny", tmp_path / "mine")
    assert load_swan("swan-tiny", tmp_path / "mine").config.classes == ("car", "pedestrian")
    with pytest.raises(InputError, match="weights of swan-tiny, not of swan"):
        load_swan("swan", tmp_path / "mine")
    with pytest.raises(InputError, match="pickle"):
        load_swan("swan", tmp_path / "epoch_16.pth")
