"""How long a new process takes to print the help, and to load a bundle.

    python -m benchmarks.startup [BUNDLE ...] [--output benchmarks/results/startup.json]

Each time covers the whole process, from its start to its exit. A one-layer bundle is always among those loaded.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.machine_report import publish
from edgerun.runtime.self_test import write_gate_bundle

_ROUNDS = 9
_LOAD = "import sys, edgerun; edgerun.load(sys.argv[1]).close()"


def _seconds(arguments: list[str]) -> float:
    began_s = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", type=Path, nargs="*")
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small, matrix = Path(folder) / "one-layer.edgerun", np.eye(64, dtype=np.float32)
        write_gate_bundle(small, matrix, matrix)
        commands = {
            "an empty Python program": ["-c", ""],
            "edgerun --help": ["-m", "edgerun", "--help"],
            **{f"load {path.name}": ["-c", _LOAD, str(path)] for path in (small, *arguments.bundles)},
        }
        rounds = [{name: _seconds(command) for name, command in commands.items()} for _ in range(_ROUNDS)]
    medians_s = {name: round(statistics.median(times[name] for times in rounds), 3) for name in commands}
    publish({"rounds": _ROUNDS, "median_s": medians_s}, arguments.output)


if __name__ == "__main__":
    main()
