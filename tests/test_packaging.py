"""edgerun as users get it: built into a wheel, and installed in new environments outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_same, stock_onnx_runtime
from models_in_onnx import GATED_INPUTS, gated_model

DOCKERFILE = (ROOT / "Dockerfile.jetson").read_text()


def run(*command, cwd=os.sep, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment)
    assert result.returncode == status, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stderr if status else result.stdout


def new_environment(folder, *requirements, python=sys.executable, **variables):
    run(python, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", *requirements, **variables)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from just the files that the Dockerfile copies, less any bundle."""
    source, archive = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("archive") / "copied.tar"
    for names in re.findall(r"^COPY (.*) /tmp/source", DOCKERFILE, re.MULTILINE):
        run("tar", "--exclude=*.edgerun", "-cf", archive, *names.split(), cwd=ROOT)
        run("tar", "-xf", archive, cwd=source)
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def python310():
    if not (found := shutil.which(os.environ.get("EDGERUN_PYTHON310", ""))):
        pytest.skip("set EDGERUN_PYTHON310 to a Python 3.10, which JetPack 6 has")
    return found


def test_the_wheel_is_pure_and_holds_every_file_of_the_package(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    walked = os.walk(ROOT / "edgerun", followlinks=True)
    present = {Path(folder, name) for folder, _, names in walked for name in names}
    wanted = {str(path.relative_to(ROOT)) for path in present if not re.search(r"__pycache__|\.edgerun/", str(path))}
    assert wheel.name.endswith("-py3-none-any.whl") and packed == wanted
    assert {"edgerun/kernels/conditions.cu", "edgerun/profiles/orin-30w.toml", "edgerun/capi/shim/shim.h"} <= packed


def test_help_imports_nothing_heavy():
    code = "import sys; from edgerun import cli; print(*sys.modules)"
    assert not {"numpy", "onnxruntime", "torch", "rich"} & set(run(sys.executable, "-c", code, cwd=ROOT).split())


@pytest.fixture(params=["wheel", "git"])
def requirement(request, wheel):
    """A function of the extras. The git URL gives what is committed."""
    git_url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips insist on a host
    url = wheel.as_uri() if request.param == "wheel" else git_url
    return lambda extras="": f"edgerun{extras} @ {url}"


@pytest.mark.slow
def test_the_base_install_runs_and_benchmarks_without_torch_or_a_compiler(requirement, export, tmp_path):
    bin_dir = new_environment(tmp_path / "new environment", requirement(), CC="no-such-compiler")
    installed = {row["name"] for row in json.loads(run(bin_dir / "pip", "list", "--format", "json"))}
    assert "edgerun" in installed and not installed & {"torch", "onnx"}
    bundle, edgerun = export(gated_model(), GATED_INPUTS), bin_dir / "edgerun"
    np.savez(inputs := tmp_path / "inputs.npz", **GATED_INPUTS)
    run(edgerun, "run", bundle, "--inputs", inputs, "--outputs", tmp_path / "outputs.npz")
    outputs = dict(np.load(tmp_path / "outputs.npz"))
    assert_same(outputs, stock_onnx_runtime(gated_model().SerializeToString())(GATED_INPUTS))
    assert "needs a C compiler" in run(edgerun, "config", "--libs", status=2, PATH=str(bin_dir))

    flags = shlex.split(run(edgerun, "config", "--cflags", "--libs"))
    run("cc", ROOT / "examples/minimal.c", *flags, "-o", tmp_path / "minimal")
    for name, array in GATED_INPUTS.items():
        array.tofile(tmp_path / name)
    command = [tmp_path / "minimal", bundle, "x", "x", "on", "on"]
    assert subprocess.run(command, stdout=subprocess.PIPE, env={}, cwd=tmp_path).stdout == outputs["y"].tobytes()

    assert json.loads(run(edgerun, "bench", bundle, "--inputs", inputs, "--iterations", 20, "--json"))["frames"] == 20


@pytest.mark.slow
def test_the_demo_runs_with_the_export_extra(requirement, tmp_path):
    bin_dir = new_environment(
        tmp_path / "environment", "--constraint", ROOT / "constraints.txt", requirement("[export]")
    )
    (folder := tmp_path / "empty").mkdir()
    run(bin_dir / "edgerun", "demo", cwd=folder)
    assert list(folder.rglob("*.png"))
    shutil.rmtree(bin_dir.parent)  # torch is large


@pytest.mark.slow
@pytest.mark.parametrize(("jetpack", "version", "glibc_minor"), [(6, "3.10", 35), (7, "3.12", 39)])
def test_the_images_packages_have_aarch64_wheels(jetpack, version, glibc_minor, wheel, python310):
    extra, nvrtc = re.search(
        rf'AS jetpack{jetpack}\n.*?EDGERUN_CUDA=(\w+) EDGERUN_NVRTC="(.*?)"', DOCKERFILE, re.S
    ).groups()
    # pip reads environment markers from the interpreter that runs it.
    python = python310 if version == "3.10" else sys.executable
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, glibc_minor + 1))]
    target = ["--python-version", version, "--only-binary=:all:", *(f"--platform={tag}_aarch64" for tag in tags)]
    dry_run = ["--dry-run", "--ignore-installed", "--quiet", "--report", "-", "--target", "unused"]
    report = json.loads(run(python, "-m", "pip", "install", *dry_run, *target, f"{wheel}[{extra}]", "onnx-ir", nvrtc))
    versions = {row["metadata"]["name"]: row["metadata"]["version"] for row in report["install"]}
    print(versions)
    assert {"onnxruntime", "cuda-bindings", "onnx-ir"} <= versions.keys() and "torch" not in versions


@pytest.mark.slow
def test_the_runtimes_tests_pass_on_python_310_with_numpy_126(wheel, python310, tmp_path):
    """They export their bundles, so this downloads torch."""
    requirements = ["--no-compile", f"{wheel}[export,cuda13]", "numpy==1.26.*", "torch==2.13.0", "pytest"]
    bin_dir = new_environment(tmp_path / "environment", *requirements, python=python310)
    names = ["test_runtime.py", "test_bundle.py", "test_governed_runtime.py", "test_simulated_gpu.py", "power", "capi"]
    run(bin_dir / "python", "-m", "pytest", "-p", "no:cacheprovider", *(f"tests/{name}" for name in names), cwd=ROOT)
    shutil.rmtree(bin_dir.parent)
