import os
import subprocess

import numpy as np
import onnx
import pytest
from helpers import ROOT
from models_in_onnx import parse

import edgerun
from edgerun.capi.library import build_library

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def library_with(flags, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CFLAGS", " ".join(WARNINGS + flags))
        return build_library(folder)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return library_with([], tmp_path_factory.mktemp("library") / "a prefix é")


@pytest.fixture(scope="session")
def compile_program(library, tmp_path_factory):
    def run(source, *flags, library=library):
        program = tmp_path_factory.mktemp("program") / "program"
        compiler = ["c++", "-std=c++17"] if source.endswith(".cpp") else ["cc", "-std=c99", "-pedantic"]
        arguments = [*WARNINGS, ROOT / source, *library.cflags, *library.libs, *flags, "-o", program]
        subprocess.run([*compiler, *arguments], check=True)
        return program

    return run


@pytest.fixture(scope="session")
def guest(compile_program):
    return compile_program("tests/capi/guest.c", "-pthread")


@pytest.fixture(scope="session")
def sanitized_guest(compile_program, tmp_path_factory):
    library = library_with(SANITIZERS, tmp_path_factory.mktemp("sanitized"))
    # AddressSanitizer must find the C++ library at start-up to follow ONNX Runtime's exceptions later.
    flags = [*SANITIZERS, "-pthread", "-Wl,--no-as-needed", "-lstdc++"]
    return compile_program("tests/capi/guest.c", *flags, library=library)


@pytest.fixture(scope="session")
def run_program():
    """With an empty environment, in a folder that holds no edgerun."""

    def run(*command, **environment):
        return subprocess.run(command, capture_output=True, env=environment, cwd=os.sep, timeout=600)

    return run


@pytest.fixture(scope="session")
def export_onnx(tmp_path_factory):
    def run(text, inputs, **options):
        folder = tmp_path_factory.mktemp("bundle")
        onnx.save(parse(text), folder / "model.onnx")
        return edgerun.export(folder / "model.onnx", folder / "modèle 1.edgerun", inputs, **options)

    return run


@pytest.fixture(scope="session")
def bundle(export_onnx):
    """Every kind of input and output. `y` is the points' sum times the gain, and squared at budget 2."""
    return export_onnx(
        """m (float[4, 2] points, int64 points_count, float[2] gain, int64 pick, float[2] total, int64 budget)
            => (float[2] y, float[2] next_total, float picked, int64 rows, float[2] same_gain) {
            axes = Constant <value_ints = [0]> ()
            one = Constant <value_int = 1> ()
            sum = ReduceSum <keepdims = 0> (points, axes)
            scaled = Mul (sum, gain)
            rich = Greater (budget, one)
            ["square"] y = If (rich) <
                then_branch = a () => (float[2] t) { t = Mul (scaled, scaled) },
                else_branch = b () => (float[2] e) { e = Identity (scaled) }>
            next_total = Add (total, sum)
            picked = Gather (sum, pick)
            rows = Add (points_count, points_count)
            same_gain = Identity (gain)
        }""",
        {"points": np.ones((3, 2), "f"), "gain": np.ones(2, "f"), "pick": np.array(0), "total": np.zeros(2, "f")},
        budgets=[1, 2],
        state={"total": "next_total"},
        capacities={"points": 4},
        persistent=["gain"],
    )
