"""The time and peak memory of each verb, and of the Python API, each in a process of its own.

    python -m benchmarks.verbs MODEL ... [--only VERB ...] [--slow]

Results go to $OUT, or else to benchmarks/results.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.performance_tables import verbs_section
from benchmarks.result_files import Result, save_result

ROOT = Path(__file__).parent.parent
SOURCES = {
    "swan-tiny": ["swan-tiny"],
    "vit": [str(ROOT / "export/vit.py"), "--weights", "weights"],
    "swan": ["swan", "--weights", "random"],
}
_SAVE_VIT = "from benchmarks.race.vit_workload import random_vit; random_vit().save_pretrained('weights')"
_DESCRIBE = "import json, edgerun.bench.machine as machine; print(json.dumps(machine.describe_machine()))"
_BUNDLE, _FRAME = "model.edgerun", "frame.npz"
_POWER_LOG = "power.draw [W], temperature.gpu\n100.0 W, 50\n"


def commands(model: str, slow: bool) -> dict[str, list[str]]:
    """Each row's name and arguments, in the order that they must run."""
    on_cpu, rtx = [_BUNDLE, "--device", "cpu"], ["--engine", "tensorrt-rtx"]
    rows = {
        "export": ["export", *SOURCES[model], "-o", _BUNDLE],
        "build": ["build", *on_cpu],
        "inspect": ["inspect", _BUNDLE],
        "run": ["run", *on_cpu, "--inputs", _FRAME],
        "verify": ["verify", *on_cpu],
        "bench --iterations 3": ["bench", *on_cpu, "--iterations", "3"],
        "calibrate --seconds 0": ["calibrate", *on_cpu, "--rate-hz", "100", "--seconds", "0"],
        "power --replay": ["power", "--replay", "power.csv"],
        "doctor": ["doctor"],
    }
    if slow:
        rows |= {f"build --engine tensorrt-rtx ({state})": ["build", *on_cpu, *rtx] for state in ("cold", "cached")}
    if slow and model == "swan-tiny":
        for verb in (["train", model, "--steps", "2", "--scenes", "8"], ["eval", model, "--scenes", "2"], ["demo"]):
            rows[" ".join(verb)] = verb
    return rows


def python(arguments: list[str], folder: Path) -> tuple[Result, str]:
    """A process's figures and its output. This process stays small, since a child inherits its peak."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began_s = time.monotonic()
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        figures = {"seconds": time.monotonic() - began_s, "peak_bytes": usage.ru_maxrss * 1024}
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{log.read()}error: `{' '.join(arguments)}` exited with {process.returncode}")
        return figures, output.read()


def measure(model: str, only: list[str], slow: bool, folder: Path) -> Result:
    if model == "vit":
        python(["-c", _SAVE_VIT], folder)
    (folder / "power.csv").write_text(_POWER_LOG)
    machine = json.loads(python(["-c", _DESCRIBE], folder)[1])
    result: Result = {"model": model, "device": "CPU", "machine": machine, "verbs": {}}
    for name, arguments in commands(model, slow).items():
        if only and arguments[0] not in ("export", *only):
            continue
        if _FRAME in arguments:
            result["api"] = json.loads(python(["-m", "benchmarks.verbs_api", _BUNDLE, _FRAME], folder)[1])
        print(f"{model}: {name}", file=sys.stderr)
        result["verbs"][name] = python(["-m", "edgerun", *arguments], folder)[0]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=SOURCES)
    verbs = sorted({arguments[0] for arguments in commands("swan-tiny", slow=True).values()})
    parser.add_argument("--only", nargs="+", default=[], choices=verbs, help="export always runs")
    parser.add_argument("--slow", action="store_true", help="also TensorRT-RTX's builds, train, eval and demo")
    options = parser.parse_args()
    for model in options.models:
        with tempfile.TemporaryDirectory(prefix="edgerun-verbs-") as folder:
            result = measure(model, options.only, options.slow, Path(folder))
        flags = [*(["--only", *options.only] if options.only else []), *["--slow"] * options.slow]
        result["command"] = " ".join(["python -m benchmarks.verbs", model, *flags])
        print(verbs_section(save_result(f"verbs_{model}", result)))


if __name__ == "__main__":
    main()
