import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, command, floats

import edgerun
from edgerun.bundle import open_bundle

INPUTS = {"points": floats(3, 2), "gain": floats(2, seed=1), "pick": np.array(1)}
FRAME_LINE = re.compile(r"frame \d+: (\d+) points, (\d+) boxes, budget (\d+) \([a-z ]+\), [\d.]+ ms")


def python_bytes(bundle, inputs):
    with edgerun.load(bundle) as runtime:
        return b"".join(array.tobytes() for array in runtime.run(inputs).outputs.values())


@pytest.fixture
def assert_same_bytes(run_program, tmp_path):
    def check(program, bundle, inputs):
        arguments = []
        for name, array in inputs.items():
            array.tofile(tmp_path / name)
            arguments += [name, tmp_path / name]
        result = run_program(program, bundle, *arguments)
        assert result.returncode == 0, result.stderr
        assert result.stdout == python_bytes(bundle, inputs)

    return check


@pytest.fixture(scope="module")
def cmake_build(library, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmake")
    flags = [f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -Werror" for language in ("C", "CXX")]
    subprocess.run(["cmake", "-S", ROOT / "examples", "-B", folder, f"-Dedgerun_DIR={library.cmake_dir}", *flags])
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def swan_tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("swan") / "swan-tiny.edgerun"
    result = command("-m", "edgerun", "export", "swan-tiny", "-o", path)
    assert result.returncode == 0, result.stderr
    return path


def test_minimal_built_by_cmake_gives_pythons_bytes(cmake_build, assert_same_bytes, bundle):
    assert_same_bytes(cmake_build / "minimal", bundle, INPUTS)


@pytest.mark.parametrize("tool", ["edgerun config", "pkg-config"])
def test_minimal_built_from_printed_flags(tool, library, assert_same_bytes, bundle, tmp_path):
    if tool == "pkg-config":
        environment = {**os.environ, "PKG_CONFIG_PATH": str(library.pkgconfig_dir)}
        printed = subprocess.run([tool, "--cflags", "--libs", "edgerun"], capture_output=True, env=environment).stdout
    else:
        printed = command("-m", "edgerun", "config", "--cflags", "--libs", "--prefix", library.prefix).stdout
    flags = shlex.split(os.fsdecode(printed))
    subprocess.run(["cc", ROOT / "examples/minimal.c", *flags, "-o", tmp_path / "minimal"], check=True)
    assert_same_bytes(tmp_path / "minimal", bundle, INPUTS)


def test_through_ctypes_gives_pythons_bytes(library, run_program, bundle, tmp_path):
    np.savez(tmp_path / "inputs.npz", **INPUTS)
    arguments = (ROOT / "examples/through_ctypes.py", library.path, bundle, tmp_path / "inputs.npz")
    result = run_program(sys.executable, *arguments, PYTHONPATH=str(ROOT))
    assert result.stdout == python_bytes(bundle, INPUTS), result.stderr


def test_the_sensor_loop_merges_sweeps_into_the_newest_frame(cmake_build, export_onnx, run_program):
    """A stand-in with SWAN's inputs, which finds a box at each old point that is where the vehicle's speed puts it."""
    bundle = export_onnx(
        """m (uint8[2, 4, 6, 3] images, float[2, 4, 4] lidar2img, float[5000, 5] points, int64 points_count,
              bool has_camera, bool has_lidar, int64 budget) => (float[5000] scores, bool[5000] valid) {
            x_then = Constant <value = float[5] {1, 0, 0, 0, 5}> ()
            four = Constant <value_int = 4> ()
            first_x = Constant <value_float = 3.0> ()
            near = Constant <value_float = 0.0001> ()
            none = Constant <value_float = 0.0> ()
            x = MatMul (points, x_then)
            offset = Sub (x, first_x)
            distance = Abs (offset)
            found = Less (distance, near)
            scores = Cast <to = 1> (found)
            lag = Gather <axis = 1> (points, four)
            valid = Greater (lag, none)
        }""",
        {
            "images": np.zeros((2, 4, 6, 3), np.uint8),
            "lidar2img": floats(2, 4, 4),
            "points": floats(9, 5),
            "has_camera": np.array(True),
            "has_lidar": np.array(True),
        },
        budgets=[4],
        capacities={"points": 5000},
        persistent=["lidar2img"],
    )
    result = run_program(cmake_build / "sensor_loop", bundle, "4", "50")
    assert result.returncode == 0 and b"host dispatch" in result.stderr, result.stderr
    frames = [tuple(map(int, fields)) for fields in FRAME_LINE.findall(result.stdout.decode())]
    assert frames == [(2048, 0, 4), (4096, 1, 4), (5000, 2, 4), (5000, 2, 4)]


@pytest.mark.slow
def test_c_gets_pythons_bytes_on_swan_tiny(cmake_build, assert_same_bytes, swan_tiny):
    opened = open_bundle(swan_tiny)
    assert_same_bytes(cmake_build / "minimal", swan_tiny, opened.given_inputs(opened.manifest.examples[0]))


@pytest.mark.slow
def test_the_sensor_loop_feeds_swan_tiny(cmake_build, run_program, swan_tiny):
    result = run_program(cmake_build / "sensor_loop", swan_tiny, "6", "10")
    assert result.returncode == 0, result.stderr
    points = [int(fields[0]) for fields in FRAME_LINE.findall(result.stdout.decode())]
    assert points == [2048, 4096, 6144, 8192, 8192, 8192]
