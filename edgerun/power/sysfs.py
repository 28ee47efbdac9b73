"""A Jetson's sensors, read from sysfs without root."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from edgerun.power.sample import Sample
from edgerun.power.tegra import hottest_c, is_soc_zone, module_power_w

_RAIL_LABELS = ("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in*_label", "sys/class/hwmon/hwmon*/in*_label")
_GPU_DEVFREQ = (
    "sys/class/devfreq/*gpu",  # Orin, JetPack 6 and 7
    "sys/class/devfreq/*.ga10b",  # Orin, JetPack 5
    "sys/class/devfreq/gpu-gpc-0",  # Thor
    "sys/devices/platform/*.gpu/devfreq_dev",
    "sys/devices/*.ga10b/devfreq/*.ga10b",
)
# The fan and `hot-surface-alert` are cooling devices too, but slow nothing.
_THROTTLE = re.compile("cpufreq|devfreq|throttle-alert")
_MODE_HEADER = re.compile(r"^\s*<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", re.MULTILINE)


class SysfsSensor:
    """Finds its files once, by label and type, since their numbers vary between boards. `root` stands for `/`."""

    name = "sysfs"

    def __init__(self, root: Path = Path("/")) -> None:
        self._rails = {
            _text(label): (
                label.with_name(label.name.replace("label", "input")),
                label.with_name(label.name.replace("in", "curr").replace("label", "input")),
            )
            for label in _find(root, _RAIL_LABELS)
        }
        self._zones = {_text(zone / "type"): zone / "temp" for zone in _thermal(root, "thermal_zone*", is_soc_zone)}
        self._throttles = [device / "cur_state" for device in _thermal(root, "cooling_device*", _THROTTLE.search)]
        self._devfreq = next(iter(_find(root, _GPU_DEVFREQ)), None)
        self._mode_status = root / "var/lib/nvpmodel/status"
        headers = _MODE_HEADER.finditer(_text(root / "etc/nvpmodel.conf"))
        self._mode_names: dict[int, str] = {int(header[1]): header[2] for header in headers}

    def read(self) -> Sample:
        rails_mw = {
            rail: millivolts * milliamps / 1000
            for rail, (voltage, current) in self._rails.items()
            if (millivolts := _integer(voltage)) is not None and (milliamps := _integer(current)) is not None
        }
        zones_c = {zone: milli / 1000 for zone, path in self._zones.items() if (milli := _integer(path)) is not None}
        throttles = [state for path in self._throttles if (state := _integer(path)) is not None]
        return Sample(
            power_w=module_power_w(rails_mw),
            temp_c=hottest_c(zones_c),
            gpu_mhz=self._clock_mhz("cur_freq"),
            mode=self._mode(),
            throttled=any(throttles) if throttles else None,
            gpu_cap_mhz=self._clock_mhz("max_freq"),
        )

    def close(self) -> None:
        """No file stays open between readings."""

    def _clock_mhz(self, name: str) -> float | None:
        hertz = _integer(self._devfreq / name) if self._devfreq else None
        return hertz / 1e6 if hertz else None

    def _mode(self) -> str | None:
        status = re.search(r"pmode:(\d+)", _text(self._mode_status))
        if status is None:
            return None
        return self._mode_names.get(int(status[1]), f"pmode:{int(status[1])}")


def _find(root: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(root.glob(pattern))]


def _thermal(root: Path, pattern: str, wanted: Callable[[str], object]) -> list[Path]:
    return [path for path in (root / "sys/class/thermal").glob(pattern) if wanted(_text(path / "type"))]


def _text(path: Path) -> str:
    """Empty when unreadable. An offline zone fails with EAGAIN, which only an unbuffered read reports as an error."""
    try:
        with path.open("rb", buffering=0) as file:
            return os.read(file.fileno(), 1 << 18).decode(errors="replace").strip()
    except OSError:
        return ""


def _integer(path: Path) -> int | None:
    try:
        return int(_text(path))
    except ValueError:
        return None
