"""The library inside a C program, which it gives an interpreter. guest.c holds the assertions."""

import json
import shutil

import pytest

import edgerun


@pytest.fixture
def damaged(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "damaged.edgerun")
    next(copy.glob("stages/*.onnx")).write_bytes(b"short")
    return copy


def assert_silent_success(result):
    assert (result.returncode, result.stdout.decode(), result.stderr.decode()) == (0, "", "")


@pytest.mark.parametrize("scenario", ["frames", "bad_opening", "bad_calls", "threads"])
def test_scenario(scenario, guest, run_program, bundle, damaged):
    assert_silent_success(run_program(guest, scenario, bundle, damaged))


def test_the_host_keeps_its_signals_locale_and_streams_whatever_its_environment(guest, run_program, bundle, tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
    environment = {"PYTHONPATH": str(tmp_path), "PYTHONHOME": str(tmp_path), "PYTHONVERBOSE": "1", "LANG": "C.UTF-8"}
    assert_silent_success(run_program(guest, "manners", bundle, edgerun.__version__, **environment))


def test_clean_under_address_and_undefined_behaviour_sanitizers(sanitized_guest, run_program, bundle, damaged):
    scenarios = "threads frames bad_opening bad_calls"
    result = run_program(sanitized_guest, scenarios, bundle, damaged, ASAN_OPTIONS="detect_leaks=0")
    assert result.returncode == 0, result.stdout + result.stderr
    # An interpreter that is never finalised leaves blocks behind. None may be one that the shim itself allocated.
    leaks = run_program(sanitized_guest, "bad_opening", bundle, damaged, ASAN_OPTIONS="malloc_context_size=2")
    assert not leaks.stdout and b"capi/shim/" not in leaks.stderr


@pytest.mark.slow
def test_memory_is_flat(guest, run_program, bundle):
    result = run_program(guest, "soak", bundle)
    assert result.returncode == 0, result.stdout
    growth_kib = json.loads(result.stdout)
    print("resident growth in KiB:", growth_kib)
    assert max(growth_kib.values()) < 2048  # allocators take steps of up to 1 MiB; one leaked object a frame is 3 MiB
