"""The network's parts, against the published description and against transformers."""

import math
from dataclasses import replace

import pytest
import torch
from models.vla_helpers import EagerRuntime
from transformers import InternVLModel

from edgerun.errors import InputError
from edgerun.models.vla.config import CONFIGS
from edgerun.models.vla.exporting import example_frame, switches
from edgerun.models.vla.history import Observation, Waypoints, advance, empty_history
from edgerun.models.vla.loading import load_vla
from edgerun.models.vla.model import Vla
from edgerun.models.vla.vision import Vision

TINY = CONFIGS["vla-tiny"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model():
    return load_vla("vla-tiny")


def observation(inputs):
    return Observation(*(torch.tensor(inputs[name])[None] for name in Observation._fields))


def test_the_published_configuration():
    config = CONFIGS["vla"]
    assert config.action_layers == [4, 6, 9, 11, 13, 15, 17, 19, 21, 24]
    with torch.device("meta"):
        model = Vla(config)
        tokens = model.vision(torch.zeros(1, 512, 1024, 3))
    assert tokens.shape == (1, 512, 896)
    # Qwen2-0.5B's layers and InternViT-300M
    assert sum(weight.numel() for weight in model.language.model.layers.parameters()) == 357_897_216
    assert sum(weight.numel() for weight in model.vision.tower.parameters()) == 304_012_288


def test_image_tokens_are_those_of_internvl():
    vision = Vision(replace(TINY, tiles=3, tile_size=(32, 32))).eval()
    images = torch.randint(256, (2, 64, 192, 3), dtype=torch.uint8)
    patches = vision.tower(vision._tiles(images)).last_hidden_state[:, 1:].unflatten(1, (4, 4))
    expected = vision.projector(InternVLModel.pixel_shuffle(None, patches).reshape(2, 12, -1))
    torch.testing.assert_close(vision(images), expected)


def test_text_in_training_changes_neither_waypoints_nor_routing(model):
    prompt, history = model.prompt(observation(example_frame(TINY))), empty_history(TINY, 1)
    found = []
    for text in (None, torch.tensor([[12, 13, 14]])):
        tokens, scores = model.route(model.assess(prompt, history, text)[0], torch.tensor([7]))
        found.append((scores, *model.waypoints(model.through(tokens, range(2, 12)))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_the_explanation_is_what_transformers_generates(model):
    inputs = example_frame(TINY)
    said = EagerRuntime(model).run(inputs | switches(adaptive=False, explain=True), 12)["explanation"]
    prompt = model.prompt(observation(inputs)).tokens
    expected = model.language.generate(inputs_embeds=prompt, max_new_tokens=8, do_sample=False)[0].tolist()
    assert len(expected) == 5 and said.tolist() == [*expected, -1, -1, -1]


def drive_along_a_line(times_s, nudge_m=0.0):
    """The ego weaves along a line in the world, and plans to follow it at 5 m/s. Returns each frame's history."""
    direction, histories = torch.tensor([0.6, 0.8]), [empty_history(TINY, 1)]
    for index, time_s in enumerate(times_s):
        place, yaw = 5 * time_s * direction + torch.tensor([40.0, 0.3 * index]), 0.4 + 0.5 * index
        to_ego = torch.tensor([[math.cos(yaw), -math.sin(yaw)], [math.sin(yaw), math.cos(yaw)]])
        route, speed = (
            ((5 * time_s + torch.arange(1, count + 1)[:, None]) * direction + torch.tensor([40.0, 0]) - place) @ to_ego
            for count in (6, 5)
        )
        route[:, 1] += nudge_m * (index == len(times_s) - 1)
        pose, time_ns = torch.tensor([[*place, yaw]]), torch.tensor([1_800_000_000 * 10**9 + round(time_s * 1e9)])
        seen = Observation(None, None, None, pose, time_ns)
        histories.append(advance(histories[-1], seen, torch.ones(1, 48), Waypoints(route[None], speed[None])))
    return histories[1:]


def test_a_plan_that_holds_in_the_world_has_no_deviation_however_the_ego_moves():
    histories = drive_along_a_line([0.0, 0.05, 0.25, 0.6])
    for history in histories:
        assert history.route_deviation_m.abs().max() < 1e-4 and history.speed_deviation_m_s.abs().max() < 1e-3
    assert [history.scene[0, 0].item() for history in histories[:2]] == pytest.approx([0.6, 0.84])


@pytest.mark.parametrize(("period_s", "valid"), [(0.0, 5), (0.05, 5), (0.2, 4), (0.5, 3), (9.0, 0), (-0.05, 0)])
def test_a_changed_plan_deviates_where_the_last_one_reaches(period_s, valid):
    deviation_m = drive_along_a_line([1.0, 1.0 + period_s], nudge_m=0.5)[-1].route_deviation_m[0]
    expected = torch.tensor([[0.0, 0.5]] * valid + [[0.0, 0.0]] * (6 - valid))
    torch.testing.assert_close(deviation_m, expected, atol=1e-4, rtol=0)


def test_settings_that_change_what_the_weights_mean_are_refused(tmp_path):
    (rig := tmp_path / "rig.toml").write_text("camera_size = [128, 384]\nkept_rows = 128")
    assert load_vla("vla-tiny", config=rig).config.kept_rows == 128
    rig.write_text('words = ["halt"]')
    with pytest.raises(InputError, match=r"other settings \(words\)"):
        load_vla("vla-tiny", config=rig)
    rig.write_text("prefix_layers = 3")
    with pytest.raises(InputError, match="must be even"):
        load_vla("vla-tiny", config=rig)
