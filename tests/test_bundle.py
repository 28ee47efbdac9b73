import json
import shutil

import numpy as np
import onnx
import pytest
from disk_faults import contents
from helpers import floats
from models_in_onnx import GATED_INPUTS, gated_model, parse

import edgerun
from edgerun import bundle as bundle_module
from edgerun.bundle import open_bundle


@pytest.fixture
def bundle(export):
    return export(gated_model(), GATED_INPUTS)


def test_every_truncated_altered_or_missing_file_is_noticed(bundle):
    for name, data in contents(bundle).items():
        middle = data.index(b'"shape"') + 2 if name.suffix == ".json" else len(data) // 2
        for damaged in (data[:middle], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :], None):
            (bundle / name).unlink() if damaged is None else (bundle / name).write_bytes(damaged)
            with pytest.raises(edgerun.BundleError, match=name.name):
                edgerun.load(bundle)
        (bundle / name).write_bytes(data)
    edgerun.load(bundle).close()


def test_a_newer_format_and_a_path_outside_are_refused(bundle):
    envelope = json.loads((bundle / "manifest.json").read_text())
    (bundle / "manifest.json").write_text(json.dumps(envelope | {"version": 2}))
    with pytest.raises(edgerun.BundleError, match=r"format version 2.*upgrade"):
        edgerun.load(bundle)
    envelope["content"]["checksums"]["stages/../../secret"] = ""
    envelope["sha256"] = bundle_module.content_sha256(envelope["content"])
    (bundle / "manifest.json").write_text(json.dumps(envelope))
    with pytest.raises(edgerun.BundleError, match="not a path inside"):
        edgerun.load(bundle)


def test_a_weight_that_stages_and_precisions_share_is_stored_once(export):
    model = parse(
        """m (float[1, 400] x, bool on) => (float[1, 400] y) {
            h = MatMul (x, w)
            y = If (on) <
                then_branch = a () => (t) { r = Relu (h) t = MatMul (r, same) },
                else_branch = b () => (e) { e = Identity (h) }>
        }""",
        w=floats(400, 400),
        same=floats(400, 400),
    )
    bundle = export(model, {"x": floats(1, 400), "on": True})
    assert len(open_bundle(bundle).plan.stages) == 2
    assert sum(map(len, contents(bundle).values())) < 1.05 * 400 * 400 * 4


@pytest.mark.parametrize("kind", ["file", "folder", "foreign manifest"])
def test_exporting_never_replaces_what_is_not_a_bundle(kind, tmp_path):
    onnx.save(gated_model(), tmp_path / "m.onnx")
    precious = (
        tmp_path / {"file": "target", "folder": "target/notes.txt", "foreign manifest": "target/manifest.json"}[kind]
    )
    precious.parent.mkdir(exist_ok=True)
    precious.write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(edgerun.BundleError, match="is not a bundle"):
        edgerun.export(tmp_path / "m.onnx", tmp_path / "target", GATED_INPUTS)
    assert contents(tmp_path) == before


def test_exporting_over_a_bundle_replaces_only_its_own_files(bundle, export):
    fresh = export(gated_model(second_seed=3), GATED_INPUTS)
    (bundle / "stages" / "notes.txt").write_text("mine")
    edgerun.export(fresh.with_suffix(".onnx"), bundle, GATED_INPUTS)
    (bundle / "stages" / "notes.txt").unlink()
    assert contents(bundle) == contents(fresh)


def test_a_bundle_runs_after_a_move_to_an_odd_path(bundle, tmp_path):
    with edgerun.load(bundle) as runtime:
        expected = runtime.run(GATED_INPUTS).outputs["y"]
    with edgerun.load(shutil.move(bundle, tmp_path / "straße {0} [a]*")) as runtime:
        np.testing.assert_array_equal(runtime.run(GATED_INPUTS).outputs["y"], expected)
