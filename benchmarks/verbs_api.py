"""The Python API's row of the table of verbs: python -m benchmarks.verbs_api BUNDLE FRAME.npz

It prints JSON, and saves the bundle's first example as FRAME.npz for the verbs that take a frame.
"""

import json
import mmap
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from edgerun import load
from edgerun.bundle import WEIGHT_FOLDER

_LATER_FRAMES = 3


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def measure(path: Path, frame_path: Path) -> dict[str, float]:
    before_bytes, began_s = resident_bytes(), time.monotonic()
    with load(path, device="cpu") as runtime:
        load_s, bundle = time.monotonic() - began_s, runtime.workspace.engine.bundle
        inputs: dict[str, Any] = bundle.given_inputs(bundle.manifest.examples[0])
        first_ms, *later_ms = (runtime.run(inputs).latency_ms for _ in range(1 + _LATER_FRAMES))
        figures = {
            "load_s": load_s,
            "first_frame_ms": first_ms,
            "frame_ms": statistics.median(later_ms),
            "resident_bytes": resident_bytes() - before_bytes,
            "weight_bytes": sum(file.stat().st_size for file in (path / WEIGHT_FOLDER).glob("*")),
        }
    np.savez(frame_path, **inputs)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(*map(Path, sys.argv[1:]))))
