"""The two recipes, with their real weights, on real photographs."""

import json

import imagenet
import numpy as np
import pytest
from helpers import ROOT, command, eager, relative_error
from PIL import Image

import edgerun


@pytest.fixture(scope="module")
def photographs(data_dir):
    return [data_dir / "kitti/000008.png", *sorted(data_dir.glob("nuscenes_sample/*.jpg"))]


def export_recipe(name, folder):
    result = command("-m", "edgerun", "export", ROOT / f"export/{name}.py", "-o", folder / "m.edgerun", "--json")
    assert result.returncode == 0, result.stderr
    return folder / "m.edgerun", json.loads(result.stdout)


def check_logits(bundle, model, cases):
    """`cases` holds inputs and a budget."""
    expected = [eager(model, inputs, **options)["logits"] for inputs, options in cases]
    routes = []
    with edgerun.load(bundle, precision="fp32") as runtime:
        for (inputs, options), logits in zip(cases, expected, strict=True):
            frame = runtime.run(inputs, **options)
            assert relative_error(frame.outputs["logits"], logits) <= 1e-4
            routes.append(frame.route)
    with edgerun.load(bundle, precision="fp16") as runtime:
        for (inputs, options), logits in list(zip(cases, expected, strict=True))[:2]:
            assert 1e-5 < relative_error(runtime.run(inputs, **options).outputs["logits"], logits) <= 1e-2
    assert edgerun.build(bundle, engine="tensorrt-rtx", device="cpu").built
    return expected, routes


def test_vit(photographs, tmp_path):
    import vit

    bundle, summary = export_recipe("vit", tmp_path)
    assert [stage["name"] for stage in summary["stages"]][:4] == ["embeddings", "layers.0", "layers.0.tail", "layers.1"]
    assert len(summary["stages"]) == 26 and summary["weight_bytes"] < 350e6
    budgets = (12, 3, 1, 2, 6, 9, 11)
    cases = [
        ({"image": imagenet.read_photograph(path)}, {"budget": budget})
        for path, budget in zip(photographs, budgets, strict=True)
    ]
    logits, routes = check_logits(bundle, vit.recipe()["model"], cases)
    assert tuple(sum(route.values()) for route in routes) == budgets
    printed = command(ROOT / "export/vit.py", "--bundle", bundle, photographs[0]).stdout
    assert f"{photographs[0]}: {vit.labels()[logits[0].argmax()]} (" in printed


def test_cascade(photographs, tmp_path):
    import cascade

    bundle, summary = export_recipe("cascade", tmp_path)
    assert [stage["under"] for stage in summary["stages"]] == [[], ["vit"]]
    thresholds = np.float32([0, 1.1, 0.5, 0.5])
    cases = [
        ({"image": imagenet.read_photograph(path), "threshold": limit}, {})
        for path, limit in zip(photographs, thresholds, strict=False)
    ]
    logits, routes = check_logits(bundle, cascade.recipe()["model"], cases)
    assert routes[:2] == [{"vit": 0}, {"vit": 1}]
    printed = command(ROOT / "export/cascade.py", "--bundle", bundle, "--threshold", 0, photographs[0]).stdout
    assert f"{photographs[0]}: {cascade.vit.labels()[logits[0].argmax()]} (" in printed


def test_photographs_as_people_save_them(tmp_path):
    upright = Image.fromarray(imagenet.generated_photograph()[0])
    orientation = Image.Exif()
    orientation[274] = 6
    upright.rotate(90).save(tmp_path / "rotated.png", exif=orientation)
    upright.convert("RGBA").save(tmp_path / "alpha.png")
    for name in ("rotated.png", "alpha.png"):
        np.testing.assert_array_equal(imagenet.read_photograph(tmp_path / name)[0], upright)
    upright.convert("L").save(tmp_path / "grey.png")
    assert imagenet.read_photograph(tmp_path / "grey.png").shape == (1, 224, 224, 3)
    upright.convert("L").convert("I;16").save(tmp_path / "deep.png")
    (tmp_path / "text.png").write_text("not an image")
    for name, message in (("deep.png", "8 bits"), ("text.png", "cannot read")):
        with pytest.raises(edgerun.InputError, match=message):
            imagenet.read_photograph(tmp_path / name)
