"""Prints and saves a benchmark's figures, with the machine and how busy it was."""

import json
import os
import platform
import re
from pathlib import Path
from typing import Any


def publish(figures: dict[str, Any], output: Path | None) -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "load_average": round(os.getloadavg()[0], 1),
        "python": platform.python_version(),
    }
    text = json.dumps({**machine, **figures}, indent=1)
    print(text)
    if output:
        output.write_text(text + "\n")
