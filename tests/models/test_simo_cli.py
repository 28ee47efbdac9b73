"""SiMO's verbs, as a user runs them."""

import json

import pytest
import torch
from models.simo_helpers import write_opv2v
from PIL import Image
from typer.testing import CliRunner

from edgerun.cli import app
from edgerun.errors import InputError
from edgerun.models.settings import read_config
from edgerun.models.simo.config import CONFIGS
from edgerun.models.simo.model import load_simo
from edgerun.models.simo.names import CONDITIONS, STAGES
from edgerun.models.simo.sources import open_scenes

RIG = """
vehicles = 2
camera_size = [32, 64]
input_size = [24, 64]
range_low_m = [-12.8, -6.4, -3]
range_high_m = [12.8, 6.4, 1.5]
max_points = 2048
"""


def edgerun(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def on_rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rig.toml").write_text(RIG)
    config = read_config(tmp_path / "rig.toml", CONFIGS["simo-tiny"])
    for split in ("train", "test"):
        write_opv2v(tmp_path / "data" / split, open_scenes(config, None, count=2, seed=0, training=split == "train"))
    return ["simo-tiny", "--data=data", "--config=rig.toml"]


def test_each_stage_changes_its_own_modules(on_rig):
    def changed(before, after):
        pairs = zip(before.state_dict().items(), after.state_dict().values(), strict=True)
        return {".".join(name.split(".")[:2]) for (name, old), new in pairs if not torch.equal(old.half(), new.half())}

    shared = {"simo.vehicle_fusion", "simo.head"}
    joint = {
        f"joint.{name}" for name in ("lidar", "camera", "camera_aligner", "sensor_fusion", "vehicle_fusion", "head")
    }
    expected = [
        {"simo.lidar", *shared},
        {"simo.camera"},
        {"simo.camera_aligner"},
        {"simo.sensor_fusion"},
        {"simo.sensor_fusion", "simo.camera_aligner", *shared},
        joint,
        {name.replace("joint", "joint_drop") for name in joint},
    ]
    weights = "random"
    for stage, modules in zip(STAGES, expected, strict=True):
        options = f"--weights={weights}", f"--stages={stage}", "--steps=4", "--batch-size=2"
        edgerun("train", *on_rig, *options, "-o", stage)
        assert changed(load_simo("simo-tiny", weights, "rig.toml"), load_simo("simo-tiny", stage)) == modules
        weights = stage


@pytest.mark.slow
def test_attention_fusion_trains_and_is_scored_on_opv2v_folders(on_rig, tmp_path):
    (tmp_path / "rig.toml").write_text(f'{RIG}fusion = "attention"')
    stages = ",".join(STAGES[:5])
    assert len(edgerun("train", *on_rig, f"--stages={stages}", "--steps=2", "-o", "mine")["losses"]) == 5
    report = edgerun("eval", "simo-tiny", "--data=data", "--weights=mine", "--budgets=0,1")
    rows = {(row["method"], row["condition"], row["budget"]): row for row in report["rows"]}
    assert list(rows) == [("simo", condition, budget) for condition in CONDITIONS for budget in (0, 1)]
    assert [rows["simo", condition, 1]["layers"] for condition in CONDITIONS] == [4, 2, 2, 2, 2, 2]
    assert rows["simo", "both", 0]["gflops"] == rows["simo", "alone", 1]["gflops"] < rows["simo", "both", 1]["gflops"]
    assert all(0 < value < 1 for pairs in report["procrustes"]["simo"].values() for value in pairs.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train simo-tiny --stages=fuse", "comes after 'align'"),
        ("eval simo-tiny --conditions=fog", "no condition 'fog'"),
        ("eval simo-tiny --budgets=5", "no budget '5'"),
        ("eval simo-tiny --data=data", "set them in a --config file"),
        ("eval simo-tiny --config=rig.toml", "fine-tune it first"),
    ],
)
def test_mistakes_are_named(on_rig, arguments, message):
    with pytest.raises(InputError, match=message):
        edgerun(*arguments.split())


@pytest.mark.slow
def test_the_demo_draws_its_drive(tmp_path):
    legs = edgerun("demo", "simo", "-o", tmp_path / "drive.png")["legs"]
    assert [leg["layers"] for leg in legs] == [10, 5, 5, 4, 2]
    assert Image.open(tmp_path / "drive.png").size == (1550, 840)
