"""Where the race's and the verbs' results are kept."""

import json
import os
from pathlib import Path
from typing import Any

from edgerun.files import safe_name, write_atomically

RESULTS = Path(__file__).with_name("results")
Result = dict[str, Any]
# Each has a module in race/, and these seconds of interleaved timing on the CPU.
WORKLOADS = {
    "vit": 50.0,
    "smollm": 45.0,
    **{f"{family}-tiny": 10.0 for family in ("swan", "vla", "simo")},
    **dict.fromkeys(("swan", "vla", "simo"), 120.0),
}


def result_path(name: str) -> Path:
    return Path(os.environ.get("OUT", RESULTS)) / f"{safe_name(name).lower()}.json"


def save_result(name: str, result: Result) -> Result:
    """Returns it as it was saved, with five significant digits."""
    rounded: Result = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
    write_atomically(result_path(name), (json.dumps(rounded, indent=1) + "\n").encode())
    return rounded


def read_results(folder: Path, prefix: str) -> list[Result]:
    return [json.loads(path.read_bytes()) for path in sorted(folder.glob(f"{prefix}*.json"))]
