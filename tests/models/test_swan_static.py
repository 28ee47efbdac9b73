"""The static model equals a plain dynamic one, whose weights reach it through the published-layout converter."""

import numpy as np
import pytest
import torch
from models.dynamic_swan import DynamicSwan
from models.swan_helpers import NARROW, assert_same_detections, run_eager
from safetensors.torch import save_file

from edgerun.errors import InputError
from edgerun.models.data.frame_list import FrameList
from edgerun.models.data.point_files import read_points
from edgerun.models.settings import changed_config
from edgerun.models.swan.config import CONFIGS
from edgerun.models.swan.convert import from_published
from edgerun.models.swan.exporting import example_frame
from edgerun.models.swan.frame import SwanFrame
from edgerun.models.swan.loading import IMAGENET_SWIN, load_swan
from edgerun.models.swan.model import Swan
from edgerun.models.swan.sources import frame_inputs
from edgerun.models.weights import load_strictly


def dynamic_model(config, seed):
    torch.manual_seed(seed)
    model = DynamicSwan(config)
    for pruner in (model.lidar_pruner, model.img_pruner):
        pruner[3].bias.fill_(-1.75)
    for gate in (model.early_exit_lidar, model.early_exit_camera):
        gate.output_head[2].bias.fill_(5.0 if seed % 3 == 0 else 0.0)  # some models run every chosen layer
    return model


def run_dynamic(model, inputs, budget):
    outputs = model(*(torch.tensor(inputs[name]) for name in ("images", "lidar2img", "points")), budget)
    return {name: value.numpy() for name, value in outputs.items()}


def test_static_form_equals_the_dynamic_one():
    inputs, ran, skipped = example_frame(Swan(NARROW)), set(), 0
    for seed, (budget, point_step) in enumerate([(16, 1), (16, 30), (4, 1), (16, 3), (10, 1)] * 3):
        dynamic, static = dynamic_model(NARROW, seed), Swan(NARROW)
        load_strictly(static, from_published(dynamic.state_dict(), NARROW), "the dynamic model")
        thinned = {**inputs, "points": inputs["points"][::point_step]}
        expected = run_dynamic(dynamic, thinned, budget)
        assert_same_detections(run_eager(SwanFrame(static), thinned, budget), expected)
        assert 0.05 < expected["kept"].mean() < 0.95
        ran, skipped = ran | set(dynamic.ran), skipped + budget - len(dynamic.ran)
    assert len(ran) == 20
    assert skipped > 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("img_neck.fpn_convs.0.conv.bias"), "1 missing .camera_neck.output.bias"),
        (lambda state: state.update({"img_neck.extra": torch.ones(1)}), "1 unexpected .img_neck.extra"),
        (
            lambda state: state.update({"img_pruner.0.bias": torch.ones(3)}),
            r"camera_pruner.0.bias is \[3\], not \[16\]",
        ),
        (lambda state: state["img_pruner.0.bias"].fill_(torch.nan), "1 not finite"),
    ],
)
def test_the_converter_is_strict(change, message):
    state = dynamic_model(NARROW, 0).state_dict()
    change(state)
    with pytest.raises(InputError, match=message):
        load_strictly(Swan(NARROW), from_published(state, NARROW), "a checkpoint")


@pytest.mark.slow
def test_published_size_equals_the_dynamic_one_on_real_data(data_dir, tmp_path):
    config = CONFIGS["swan"]
    dynamic = dynamic_model(config, 0)
    save_file(dynamic.state_dict(), tmp_path / "published.safetensors")
    static = SwanFrame(load_swan("swan", tmp_path / "published.safetensors"))
    frame = frame_inputs(FrameList(data_dir / "nuscenes_sample", config.classes)[0])
    cloud = read_points(next((data_dir / "nuscenes_multisweep").glob("*.bin")), 5, "float16")
    for inputs, budget in [(frame, 4), ({**frame, "points": cloud}, 16)]:
        expected = run_dynamic(dynamic, inputs, budget)
        assert_same_detections(run_eager(static, inputs, budget), expected, flipped_tokens=4)
        assert dynamic.ran


@pytest.mark.slow
def test_swin_equals_transformers_with_imagenet_weights():
    from transformers import SwinModel

    swin = load_swan("swan").swin
    swin.config = changed_config(swin.config, {"cameras": 1}, "the test")
    image = torch.randn(1, 3, 320, 800, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = SwinModel.from_pretrained(IMAGENET_SWIN)(image.flip(1)).last_hidden_state
        _, coarse = swin(image, lambda slot, summarise: True)
    np.testing.assert_allclose(coarse.flatten(2).mT, expected, atol=2e-3)
