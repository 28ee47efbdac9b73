"""The verbs, as a user runs them."""

import json

import numpy as np
import pytest
from helpers import command
from models.swan_helpers import write_frame_list
from PIL import Image
from typer.testing import CliRunner

from edgerun.cli import app
from edgerun.errors import InputError
from edgerun.models.settings import read_config
from edgerun.models.swan.config import CONFIGS
from edgerun.models.swan.methods import METHODS
from edgerun.models.swan.sources import open_frames

RIG = """
classes = ["pedestrian", "car"]
cameras = 2
camera_size = [60, 128]
input_size = [16, 64]
range_low_m = [-4, -10, -3]
range_high_m = [20, 10, 3]
pillar_buckets = [480]
"""


def edgerun(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_train_export_run_and_score_on_another_rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rig.toml").write_text(RIG)
    (tmp_path / "data").mkdir()
    config = read_config(tmp_path / "rig.toml", CONFIGS["swan-tiny"])
    write_frame_list(tmp_path / "data", open_frames(config, None, count=4, seed=0, training=True), config.classes)
    on_rig = ["swan-tiny", "--weights=mine.safetensors", "--data=data"]

    tuning = ["train", "swan-tiny", "--weights=swan-tiny", "--config=rig.toml", "--data=data", "-o", "mine.safetensors"]
    edgerun(*tuning, "--stages=detector", "--steps=120", "--batch-size=2")
    with pytest.raises(InputError, match="--overwrite"):
        edgerun(*tuning)
    edgerun("train", *on_rig, "-o", "mine.safetensors", "--overwrite", "--stages=controller,soft-pruning", "--steps=10")
    edgerun("export", *on_rig[:2], "-o", "mine.edgerun")
    edgerun("eval", *on_rig, "--save-frames=frames")
    assert len(edgerun("run", "mine.edgerun", "--inputs=frames", "--outputs=out.npz")["frames"]) == 4
    assert np.load("out.npz")["kept"].shape == (4, 12 * 10 + 2 * 2 * 8)

    (row,) = edgerun("eval", *on_rig, "--predictions=out.npz", "--submission=results")["rows"]
    assert row["score"] > 0.15
    results = json.loads((tmp_path / "results" / "swan_clean.json").read_text())["results"]
    assert {box["detection_name"] for boxes in results.values() for box in boxes} == set(config.classes)
    with pytest.raises(InputError, match="of 4 frames, not 2"):
        edgerun("eval", *on_rig, "--predictions=out.npz", "--scenes=2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train heron", "no model named 'heron'"),
        ("train swan-tiny --stages=gates", "no stage 'gates'"),
        ("train swan-tiny --stages=skipgate", "needs a trained detector"),
        ("train swan-tiny --resume", "no run to resume"),
        ("eval swan-tiny --conditions=snow", "no condition 'snow'"),
        ("eval swan-tiny --budgets=5", "no budget '5'"),
        ("eval swan-tiny --methods=naive --budgets=10", "nothing to score"),
        ("eval swan-tiny --weights=missing", "cannot read missing"),
        ("export swan-tiny -o x --budgets=4", "its own budgets"),
        ("demo -o demo.txt", r"\.png or a \.gif"),
    ],
)
def test_bad_usage_names_the_cause_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        edgerun(*arguments.split())
    assert not list(tmp_path.iterdir())


def test_what_a_device_needs_imports_no_torch():
    code = (
        "import sys, edgerun.models.swan.layer_costs, edgerun.models.data.point_files; sys.exit('torch' in sys.modules)"
    )
    assert command("-c", code).returncode == 0


@pytest.mark.slow
def test_eval_scores_every_method_through_one_bundle():
    rows = edgerun("eval", "swan-tiny", "--scenes=60", "--seed=3", "--conditions=clean", "--budgets=1,4,16")["rows"]
    rows = {(row["method"], row["budget"]): row for row in rows}
    assert {method for method, _ in rows} == set(METHODS)
    assert rows["full", 20]["score"] > max(0.6, rows["none", 0]["score"] + 0.1)
    assert rows["naive", 4]["score"] > rows["none", 0]["score"]
    exact = [("full", 20), ("none", 0), ("naive", 4), ("ste", 4), ("controller", 16)]
    assert [rows[key]["layers"] for key in exact] == [20, 0, 4, 4, 16]
    gflops = [
        rows[key]["gflops"] for key in [("swan", 1), ("swan", 16), ("skipgate", 16), ("controller", 16), ("full", 20)]
    ]
    assert gflops == sorted(set(gflops))


@pytest.mark.slow
def test_the_demo_writes_its_picture(tmp_path):
    assert len(edgerun("demo", "-o", tmp_path / "demo.png")["legs"]) == 5
    assert Image.open(tmp_path / "demo.png").width > 1000
