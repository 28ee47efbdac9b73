"""What a figure was measured on. It names no host and no path, so that a result can be shared."""

import os
import platform
import re
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from edgerun import __version__

_PACKAGES = ("numpy", "onnxruntime", "onnxruntime-gpu", "torch", "tensorrt", "tensorrt-rtx", "cuda-bindings")


def describe_machine() -> dict[str, Any]:
    installed = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    return {
        "date": date.today().isoformat(),
        "cpu": _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "board": _find("/proc/device-tree/model", r"([^\0]+)"),
        "jetson_linux": _find("/etc/nv_tegra_release", r"(R\d+.*?REVISION: [\d.]+)"),
        "versions": {"edgerun": __version__, "python": platform.python_version(), **installed},
    }


def peak_resident_bytes() -> int | None:
    """Of this process, since it started."""
    # Not getrusage, whose peak is inherited from the process that started this one.
    peak_kib = _find("/proc/self/status", r"VmHWM:\s*(\d+)")
    return int(peak_kib) * 1024 if peak_kib else None


def _find(file: str, pattern: str) -> str | None:
    found = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return found[1] if found else None
