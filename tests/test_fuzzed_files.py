"""Whatever a user's file holds, its reader gives sane values or an InputError that names the file."""

import io
import math
import os
from dataclasses import astuple

import numpy as np
import pytest
from fuzzing import damaged_bytes
from helpers import ROOT
from power.test_replay import NVIDIA_SMI, TEGRASTATS

from edgerun import InputError
from edgerun.cli.frame_files import read_frame_files
from edgerun.power import read_log
from edgerun.profile import load_profile


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def log_values(path):
    return [value for sample in read_log(path) for value in astuple(sample)]


def profile_values(path):
    profile = load_profile(path)
    return [getattr(profile, name) for name in profile.__struct_fields__]


def array_sizes(path):
    frame = read_frame_files([f"x={path}" if path.suffix == ".npy" else str(path)], {}).frame(0)
    return [array.size for array in frame.values()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "read", "data"),
    [
        ("tegrastats.log", log_values, TEGRASTATS.encode()),
        ("smi.csv", log_values, NVIDIA_SMI.encode()),
        ("profile.toml", profile_values, (ROOT / "engines/orin-50w.toml").read_bytes()),
        ("x.npy", array_sizes, saved(np.save, np.ones((2, 3), "f"))),
        ("frame.npz", array_sizes, saved(np.savez_compressed, x=np.arange(50))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fuzzed_file_is_read_or_named(name, read, data, tmp_path):
    refused = []
    for damaged in damaged_bytes(data, 300):
        (tmp_path / name).write_bytes(damaged)
        try:
            assert all(math.isfinite(value) for value in read(tmp_path / name) if isinstance(value, float))
            refused.append(False)
        except InputError as error:
            assert name in str(error)
            refused.append(True)
    assert set(refused) == {False, True}


@pytest.mark.parametrize(("read", "limit_mib"), [(load_profile, 1), (read_log, 1024)])
def test_a_file_over_its_limit_is_refused(read, limit_mib, tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", (limit_mib << 20) + 1)  # sparse
    with pytest.raises(InputError, match=f"over the limit of {limit_mib} MiB"):
        read(tmp_path / "huge")


def test_a_log_that_a_power_cut_ended_in_zeros_gives_its_whole_lines(tmp_path):
    for log in (TEGRASTATS, NVIDIA_SMI):
        (tmp_path / "clean").write_text(log)
        (tmp_path / "cut").write_text(log + "\0" * 200_000)
        assert read_log(tmp_path / "cut") == read_log(tmp_path / "clean")


def test_a_line_of_a_million_letters_is_passed_over_or_refused(tmp_path):
    (tmp_path / "log").write_text(TEGRASTATS.replace("CPU", "x" * 10**6, 1))
    assert len(read_log(tmp_path / "log")) == 3
    (tmp_path / "log").write_text(NVIDIA_SMI + "x" * 10**6)
    with pytest.raises(InputError, match="line 5 is over the limit"):
        read_log(tmp_path / "log")
