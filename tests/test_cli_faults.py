"""The commands under Ctrl-C, with odd names, and with files as people save them."""

import inspect
import io
import itertools
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from disk_faults import contents, leftovers, with_each_full_disk
from helpers import ROOT
from models_in_onnx import GATED_INPUTS, gated_model
from power.test_replay import TEGRASTATS
from test_cli import edgerun  # noqa: F401 (a fixture)

from edgerun import InputError
from edgerun.bundle import open_bundle
from edgerun.cli.frame_files import read_frame_files
from edgerun.plan import Tensor

# ruff: noqa: F811
EVERY_POINT = [int(3**power) for power in range(12)]


@pytest.fixture(autouse=True)
def in_the_foreground():
    """Tests that a shell starts in the background would ignore Ctrl-C."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize(
    ("arguments", "points"),
    [
        ("export m.onnx -o m.edgerun -i frame.npz", EVERY_POINT),
        ("build m.edgerun", EVERY_POINT),
        ("run m.edgerun -i frame.npz -o out.npz --deadline-ms 9000 --record r.jsonl", EVERY_POINT),
        ("verify m.edgerun", EVERY_POINT),
        ("inspect m.edgerun", EVERY_POINT),
        ("bench m.edgerun --iterations 20 --warmup-ms 0 --report r.html", EVERY_POINT),
        ("calibrate m.edgerun --rate-hz 1000 --seconds 0", EVERY_POINT),
        ("power --replay log", EVERY_POINT),
        ("doctor", [1, 9]),
        ("config --prefix c", [1, 3]),
        ("demo", [1, 2]),
        ("train swan-tiny", [1, 10]),
        ("eval swan-tiny", [1, 30]),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_ctrl_c_ends_a_command_cleanly(arguments, points, edgerun, tmp_path):
    """A real SIGINT, at the nth call of one of edgerun's functions after the verb has begun."""
    Path("log").write_text(TEGRASTATS)
    verb_file, threads = f"cli/{arguments.split()[0]}.py", set(threading.enumerate())
    for point in points:
        calls, begun, sent = itertools.count(1), [], []

        def interrupt(frame, event, argument, calls=calls, begun=begun, sent=sent, point=point):
            code = frame.f_code
            if event == "call" and code.co_filename.startswith(str(ROOT / "edgerun")) and code.co_name[0] != "<":
                begun += [True] * (not begun and code.co_filename.endswith(verb_file))
                # Not on resuming a generator: one that is being closed would swallow it.
                if begun and not code.co_flags & inspect.CO_GENERATOR and next(calls) == point:
                    sent.append(True)
                    signal.raise_signal(signal.SIGINT)

        sys.setprofile(interrupt)
        try:
            result = edgerun(*arguments.split())
        finally:
            sys.setprofile(None)
        if not sent:
            assert result.status == 0 and point > 3
            break
        assert result.status == 130 and result.err.endswith("interrupted\n") and "Traceback" not in result.err
        assert not leftovers(tmp_path) and open_bundle("m.edgerun")
        assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("edgerun")]


def test_a_process_that_is_terminated_completes_its_record(edgerun, tmp_path):
    Path("drive").mkdir()
    os.mkfifo("drive/2.npz")  # the second frame never comes
    os.link("frame.npz", "drive/1.npz")
    arguments = [sys.executable, "-m", "edgerun", "run", "m.edgerun", "-i", "drive", "--record", "r.jsonl"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with (
        subprocess.Popen(arguments, stderr=subprocess.PIPE, env=environment) as process,
        Path("drive/2.npz").open("wb"),
    ):
        process.terminate()
        assert process.stderr.read().endswith(b"interrupted\n")
    assert process.returncode == 143 and len(Path("r.jsonl").read_text().splitlines()) == 1


def test_a_command_leaves_the_process_as_it_was(edgerun):
    def settings():
        logger = logging.getLogger("edgerun")
        return [*logger.handlers], logger.propagate, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    before = settings()
    assert edgerun("run", "m.edgerun", "-i", "frame.npz").err.count("host dispatch") == 1
    assert settings() == before


def test_a_run_that_is_refused_keeps_the_earlier_record(edgerun):
    Path("r.jsonl").write_text("an earlier drive\n" * 100)
    assert edgerun("run", "m.edgerun", "-i", "frame.npz", "--budget", "3", "--record", "r.jsonl").status == 2
    assert Path("r.jsonl").read_text() == "an earlier drive\n" * 100
    assert edgerun("run", "m.edgerun", "-i", "frame.npz", "--record", "r.jsonl").status == 0
    assert json.loads(Path("r.jsonl").read_text())["frame"] == 0


def test_inspect_lists_calibrations(edgerun):
    assert "Calibrations: none." in edgerun("inspect", "m.edgerun").out
    edgerun("calibrate", "m.edgerun", "--rate-hz", "1000", "--seconds", "0", "--device", "cpu")
    assert "Calibrations: CPU-" in edgerun("inspect", "m.edgerun").out


@pytest.mark.parametrize("option", ["--deadline-ms=1e300", "--temp-limit-c=nan", "--power-cap-w=0"])
def test_a_limit_out_of_range_is_refused(option, edgerun):
    result = edgerun("run", "m.edgerun", "-i", "frame.npz", option)
    assert result.status == 2 and option[2:].partition("=")[0].replace("-", "_") in result.err


def test_a_full_disk_keeps_the_earlier_outputs(edgerun):
    def run():
        result = edgerun("run", "m.edgerun", "-i", "frame.npz", "-o", "out.npz")
        if result.status:
            raise RuntimeError(result.status, result.err)

    run()
    before, failures = contents(Path()), 0
    for error in with_each_full_disk(run):
        assert error.args[0] == 2 and error.args[1].endswith("No space left on device: 'out.npz'\n")
        assert contents(Path()) == before
        failures += 1
    assert failures > 3


def test_names_stay_text_in_the_terminal_and_in_file_names(edgerun, tmp_path, simulated_gpu):
    name, model = "../../\x1b[2J\x9b[red]\u202e\n$(a)", gated_model()
    model.graph.node[0].name, model.graph.node[1].name = name.replace("/", "\\"), name
    model.graph.input[1].name = model.graph.node[1].input[0] = name
    onnx.save(model, "odd.onnx")
    np.savez("odd.npz", **{"x": GATED_INPUTS["x"], name: True})
    before = set(tmp_path.iterdir())
    for arguments in ("export odd.onnx -i odd.npz -o", "build", "inspect", "verify", "run -i odd.npz", "run"):
        result = edgerun(*arguments.split(), "odd")
        assert result.status == (2 if arguments == "run" else 0)
        assert (result.out + result.err).replace("\n", "").replace("\t", "").isprintable()
        assert arguments.startswith(("export", "build")) or "\\x1b[2J\\x9b[red]" in result.out + result.err
    assert set(tmp_path.iterdir()) - before == {tmp_path / "odd"}
    assert all(re.fullmatch(r"\w[\w.-]*", path.name) for path in Path("odd").rglob("*"))


POINTS = np.arange(8, dtype="f").reshape(2, 4)


def read(*arguments):
    types = {"points": Tensor((100, 4), "float32"), "on": Tensor((), "bool")}
    return read_frame_files([*map(str, arguments)], types, ["points"]).frames()


def test_an_npy_file_named_bin_gains_no_rows_from_its_header(tmp_path):
    with (tmp_path / "p.bin").open("wb") as file:
        np.save(file, POINTS)
    np.testing.assert_array_equal(read(f"points={tmp_path / 'p.bin'}")[0]["points"], POINTS)


def test_a_raw_bool_must_be_0_or_1(tmp_path):
    (tmp_path / "on.bin").write_text("0")
    with pytest.raises(InputError, match="other than 0 and 1"):
        read(f"on={tmp_path / 'on.bin'}")


def test_a_folder_gives_every_archive_whatever_its_case_and_whatever_macos_added(tmp_path):
    np.save(array := io.BytesIO(), POINTS)
    for name in ("1.npz", "2.NPZ", "._1.npz"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("points.npy", array.getvalue())
            archive.writestr("__MACOSX/._points.npy", "resource fork")
    assert [list(frame) for frame in read(tmp_path)] == [["points"]] * 2
    with pytest.raises(InputError, match="given twice"):
        read(tmp_path, tmp_path / "1.npz")
