"""A short run of `benchmarks/soak.py`, and the sizes of `benchmarks/scale.py` in brief."""

import pytest

import edgerun
from benchmarks import scale, soak


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return soak.write_bundle(tmp_path_factory.mktemp("soak"))


@pytest.mark.parametrize("deadline_ms", [None, 1000.0], ids=["plain", "governed"])
def test_frames_stay_right_and_leave_nothing_behind(deadline_ms, bundle):
    with edgerun.load(bundle, device="cpu", deadline_ms=deadline_ms) as runtime:
        figures = soak.soak(runtime, 10_000, 5)
    assert figures["wrong_frames"] == 0 and figures["failed_on_purpose"] > 0
    assert min(stretch["routes"] for stretch in figures["stretches"]) > 8
    growth = figures["growth"]
    assert (growth["descriptors"], growth["threads"]) == (0, 0)
    assert growth["python_blocks"] < 400  # a tenth of a block for each frame that is compared


def test_the_soak_sees_a_wrong_output(bundle, monkeypatch):
    with edgerun.load(bundle, device="cpu") as runtime:
        run = runtime.run
        monkeypatch.setattr(runtime, "run", lambda inputs: run(inputs | {"x": -inputs["x"]}))
        assert soak.soak(runtime, 200, 5)["wrong_frames"] > 190


def test_frames_make_no_driver_objects(bundle, simulated_gpu):
    with edgerun.load(bundle, precision="fp32") as runtime:
        held = [len(simulated_gpu.objects), len(simulated_gpu.allocations)]
        assert runtime.dispatch == "graph" and soak.soak(runtime, 300, 5)["wrong_frames"] == 0
        assert held == [len(simulated_gpu.objects), len(simulated_gpu.allocations)]


@pytest.mark.slow
@pytest.mark.parametrize("axis", scale.AXES)
def test_the_scaled_models_match_pytorch(axis, tmp_path):
    assert scale.measure(axis, 8, tmp_path)["relative_error"] < 1e-4
