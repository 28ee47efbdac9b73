"""Prints and saves a benchmark's figures, with the machine and how busy it was."""

import json
import os
from pathlib import Path
from typing import Any

from edgerun.bench.machine import describe_machine


def publish(figures: dict[str, Any], output: Path | None) -> None:
    described = describe_machine()
    machine = {
        "cpu": described["cpu"],
        "cores": described["cores"],
        "load_average": round(os.getloadavg()[0], 1),
        "python": described["versions"]["python"],
    }
    text = json.dumps({**machine, **figures}, indent=1)
    print(text)
    if output:
        output.write_text(text + "\n")
