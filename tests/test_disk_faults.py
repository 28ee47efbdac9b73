"""Kills, full disks, rivals and read-only bundles. The engines are the simulated TensorRT's."""

import os
import shutil
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from disk_faults import after_each_kill, before_each_disk_step, contents, leftovers, with_each_full_disk
from helpers import command, floats
from models_in_onnx import parse

import edgerun
from edgerun import files
from edgerun.backends.cache import EngineCache
from edgerun.bundle import open_bundle

INPUTS = {"x": floats(1, 20)}


@pytest.fixture
def site(tmp_path):
    """Two models, what a clean export of each holds, and a folder with the old one's bundle."""
    found = {}
    for seed, age in enumerate(("old", "new")):
        model = parse("m (float[1, 20] x) => (float[1, 20] y) { y = MatMul (x, w) }", w=floats(20, 20, seed=seed))
        onnx.save(model, source := tmp_path / f"{age}.onnx")
        found[age] = SimpleNamespace(source=source, path=edgerun.export(source, tmp_path / age, INPUTS))
    bundle = shutil.copytree(found["old"].path, tmp_path / "site" / "m.edgerun")
    return SimpleNamespace(**found, folder=bundle.parent, bundle=bundle, store=tmp_path / "store")


def age_of(site, bundle):
    plan = open_bundle(bundle).plan_sha256
    return next(age for age in ("old", "new") if plan == open_bundle(getattr(site, age).path).plan_sha256)


@pytest.mark.parametrize("before", ["a bundle", "an empty folder", "nothing"])
def test_a_kill_at_any_point_of_export_leaves_a_whole_bundle_and_the_next_export_tidies_up(before, site):
    if before != "a bundle":
        shutil.rmtree(site.bundle)
    if before == "an empty folder":
        site.bundle.mkdir()
    states = after_each_kill(lambda: edgerun.export(site.new.source, site.bundle, INPUTS), site.folder, site.store)
    ages = []
    for folder in states:
        bundle = folder / site.bundle.name
        if before == "a bundle" or (bundle / "manifest.json").exists() or (before == "nothing" and bundle.exists()):
            ages.append(age_of(site, bundle))
        edgerun.export(site.new.source, bundle, INPUTS)
        assert contents(bundle) == contents(site.new.path) and not leftovers(folder)
    assert len(states) > 10 and ages == sorted(ages, reverse=True) and ages[-1] == "new"


def test_a_full_disk_at_any_point_of_export_leaves_a_whole_bundle(site):
    ages = []
    for error in with_each_full_disk(lambda: edgerun.export(site.new.source, site.bundle, INPUTS)):
        assert isinstance(error, edgerun.BundleError) and "No space left" in str(error)
        assert not leftovers(site.folder)
        ages.append(age_of(site, site.bundle))
    # Only the last step, which syncs the folder, follows the change.
    assert len(ages) > 20 and set(ages[:-1]) == {"old"}
    assert contents(site.bundle) == contents(site.new.path)


def test_a_real_kill_leaves_the_old_bundle_and_no_lock(site):
    script = """
import os, pathlib, signal, sys, numpy, edgerun
replace = pathlib.Path.replace
pathlib.Path.replace = lambda path, target: (replace(path, target), os.kill(os.getpid(), signal.SIGKILL))
edgerun.export(sys.argv[1], sys.argv[2], {"x": numpy.ones((1, 20), "f")})
"""
    assert command("-c", script, site.new.source, site.bundle).returncode == -signal.SIGKILL
    assert age_of(site, site.bundle) == "old" and leftovers(site.folder)
    edgerun.export(site.new.source, site.bundle, INPUTS)
    assert contents(site.bundle) == contents(site.new.path) and not leftovers(site.folder)


def test_two_exports_at_once_leave_one_whole_bundle(site):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: edgerun.export(model.source, site.bundle, INPUTS), [site.old, site.new] * 8))
    assert contents(site.bundle) == contents(getattr(site, age_of(site, site.bundle)).path)


def test_a_file_that_is_being_written_is_not_taken_for_abandoned(tmp_path):
    (tmp_path / ".other.0123456789ab.partial").touch()
    with files.replacing(tmp_path / "a") as file:
        files.write_atomically(tmp_path / "a", b"inner")
        file.write(b"outer")
    assert contents(tmp_path) == {Path("a"): b"outer", Path(".other.0123456789ab.partial"): b""}


def test_a_runtime_outlives_an_export_over_its_bundle(tmp_path):
    onnx.save(parse("m (float h) => (float y) { y = Add (h, h) }"), tmp_path / "m.onnx")
    bundle = edgerun.export(tmp_path / "m.onnx", tmp_path / "m", {"h": 1.0}, state={"h": "y"})
    with edgerun.load(bundle) as runtime:
        runtime.run({})
        edgerun.export(tmp_path / "m.onnx", bundle, {"h": 5.0}, state={"h": "y"})
        runtime.reset()
        assert runtime.run({}).outputs["y"] == 2


def assert_runs(site, bundle, **options):
    with edgerun.load(bundle, precision="fp32", **options) as runtime:
        np.testing.assert_allclose(runtime.run(INPUTS).outputs["y"], INPUTS["x"] @ floats(20, 20), atol=1e-4)


def test_a_kill_at_any_point_of_a_build_keeps_the_earlier_engines(site, simulated_gpu):
    edgerun.build(site.bundle, precision="fp32")
    simulated_gpu.tensorrt.__version__ = "10.4.0"
    states = after_each_kill(lambda: edgerun.build(site.bundle, precision="fp32"), site.bundle, site.store)
    for bundle in states:
        simulated_gpu.tensorrt.__version__ = "10.3.0"
        assert_runs(site, bundle, strict=True)
        simulated_gpu.tensorrt.__version__ = "10.4.0"
        edgerun.build(bundle, precision="fp32")
        assert_runs(site, bundle, strict=True)
        assert not leftovers(bundle)
    assert len(states) > 8


def test_no_kill_of_a_build_leaves_a_wrong_engine_that_a_load_trusts(site, simulated_gpu):
    def build():
        with pytest.raises(edgerun.CheckError):
            edgerun.build(site.bundle)

    simulated_gpu.tensorrt.spoil = lambda graph, result: 2 * result
    states = after_each_kill(build, site.bundle, site.store)
    assert any(list(bundle.glob("engines/*.engine")) for bundle in states)
    for bundle in states:
        with pytest.raises(edgerun.EdgerunError, match=r"misses the references|not built"):
            edgerun.load(bundle, strict=True)


def test_a_full_disk_at_any_point_of_a_build_is_reported_and_spoils_nothing(site, simulated_gpu):
    failures = 0
    for error in with_each_full_disk(lambda: edgerun.build(site.bundle, precision="fp32")):
        assert isinstance(error, edgerun.BundleError) and "No space left" in str(error)
        assert not leftovers(site.bundle)
        assert_runs(site, site.bundle)
        shutil.rmtree(site.bundle / "engines")
        failures += 1
    assert failures > 15
    assert_runs(site, site.bundle, strict=True)


def test_two_builds_at_once_agree_on_one_engine_that_a_reader_always_finds_whole(tmp_path):
    both_missed = threading.Barrier(2, timeout=60)

    def fetch(data, **options):
        cache = EngineCache(tmp_path, must_store=True, **options)
        return cache.fetch("stage", ".engine", "0" * 64, {}, lambda: (both_missed.wait(), data)[1])

    def read():
        if list(tmp_path.glob("engines/*.engine")):
            seen.add(fetch(None, strict=True))

    seen = set()
    with before_each_disk_step(read), ThreadPoolExecutor(2) as pool:
        found = set(pool.map(fetch, [b"one build", b"another"]))
    assert len(found) == 1 and seen == found == {fetch(None, strict=True)}


@contextmanager
def read_only(bundle):
    """A copy that this process cannot write to, though it be root's."""
    with tempfile.TemporaryDirectory() as folder:
        copy, user = shutil.copytree(bundle, Path(folder) / bundle.name), os.geteuid()
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o555)
        os.seteuid(user or 65534)
        try:
            with pytest.raises(PermissionError):
                (copy / "probe").touch()
            yield copy
        finally:
            os.seteuid(user)


def test_a_read_only_bundle_runs_built_or_not(site, simulated_gpu, caplog):
    assert_runs(site, site.old.path, deadline_ms=60_000)  # imports all that another user might not be able to
    for bundle, options in ((site.bundle, {"deadline_ms": 60_000}), (site.old.path, {"strict": True})):
        with read_only(bundle) as copy:
            assert_runs(site, copy, **options)
    assert "the next load will build again" in caplog.text
    with read_only(site.bundle) as copy:
        assert_runs(site, copy, device="cpu")
        with pytest.raises(edgerun.BundleError, match=r"cannot write to .*Permission denied"):
            edgerun.build(copy)
