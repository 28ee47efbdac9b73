"""Runs the GPU tests and measurements in named parts, correctness first, and writes what they found as JSON.

    python -m benchmarks.gpu_check [PART ...]

It needs no install and no download. Results go to $OUT, or else to benchmarks/results.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.result_files import WORKLOADS
from edgerun.devices import open_gpu
from edgerun.errors import EngineError

ROOT = Path(__file__).parent.parent
PART_LIMIT_S = 470
PARTS = {
    "core": "tests/gpu/test_core.py",
    "vit": "tests/gpu/test_vit.py",
    "swan-tiny": "tests/gpu/test_swan.py::test_the_tiny_model_is_as_accurate_on_the_gpu",
    "swan": "tests/gpu/test_swan.py::test_the_published_size_runs_as_one_graph",
    "generation": "tests/gpu/test_generation.py",
    "vla-tiny": "tests/gpu/test_vla.py::test_the_tiny_model_drives_on_the_gpu",
    "vla": "tests/gpu/test_vla.py::test_the_published_size_runs_as_one_graph",
    "simo-tiny": "tests/gpu/test_simo.py::test_the_tiny_model_is_as_accurate_on_the_gpu",
    "simo": "tests/gpu/test_simo.py::test_the_published_size_runs_as_one_graph",
    "governor": "tests/gpu/test_governor.py",
    "sanitizer": "tests/gpu/test_sanitizer.py",
    "tensorrt": "tests/gpu/test_tensorrt.py",
    "gates": "tests/gpu/test_gate_cost.py",
    **{f"race-{name}": f"tests/gpu/test_race.py::test_race[{name}]" for name in WORKLOADS},
}


def run_part(path: str) -> dict[str, Any]:
    """A test reports a figure through pytest's `record_property`."""
    with tempfile.TemporaryDirectory() as folder:
        report, start_s = Path(folder) / "report.xml", time.monotonic()
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-m",
            "gpu",
            path,
            f"--junitxml={report}",
            "-o",
            "junit_family=xunit1",
        ]
        try:
            status = subprocess.run(command, cwd=ROOT, timeout=PART_LIMIT_S, check=False).returncode
        except subprocess.TimeoutExpired:
            return {"passed": False, "error": f"stopped after {PART_LIMIT_S} s"}
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        tests = {case.get("name"): _outcome(case) for case in cases}
    return {"passed": status == 0, "seconds": round(time.monotonic() - start_s), "tests": tests}


def _outcome(case: ElementTree.Element) -> dict[str, Any]:
    figures = {entry.attrib["name"]: _parsed(entry.attrib["value"]) for entry in case.iter("property")}
    for kind in ("failure", "error", "skipped"):
        if (found := case.find(kind)) is not None:
            return {"outcome": kind, "message": found.get("message", "")[:500], **figures}
    return {"outcome": "passed", **figures}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    try:
        with closing(open_gpu()) as gpu:
            machine = {"gpu": gpu.name, "architecture": gpu.architecture, "driver_cuda": gpu.cuda_version}
    except EngineError as error:
        parser.exit(2, f"error: {error}\n")

    output = Path(os.environ.get("OUT", ROOT / "benchmarks/results")) / f"gpu_check_{machine['architecture']}.json"
    results = json.loads(output.read_text()) if output.exists() else {}
    stamp = {**machine, "torch": metadata.version("torch"), "date": date.today().isoformat()}
    for name in names:
        results[name] = {**stamp, **run_part(PARTS[name])}
        output.write_text(json.dumps(results, indent=1) + "\n")
    print(*(f"{name}: {'passed' if results[name]['passed'] else 'FAILED'}" for name in names), output, sep="\n")
    sys.exit(0 if all(results[name]["passed"] for name in names) else 1)


if __name__ == "__main__":
    main()
