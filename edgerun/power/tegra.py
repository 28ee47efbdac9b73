"""Which of a Jetson's rails and thermal zones count. Shared by sysfs, jetson-stats and tegrastats logs."""

import re
from collections.abc import Mapping

# Rails overlap, so their plain sum is too high: VDD_IN feeds the others, and VIN_SYS_5V0 includes the memory rail.
_MODULE_RAILS = (
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),  # Thor
    ("VDD_IN",),  # Orin NX and Nano
)
_SOC_ZONE = re.compile(r"(cpu|gpu|cv\d|soc\d*|tj)([-_]therm(al)?)?", re.IGNORECASE)
_OFFLINE_C = -256.0


def module_power_w(rails_mw: Mapping[str, float]) -> float | None:
    """None unless every rail of one board is there: a partial sum would read as idle."""
    for rails in _MODULE_RAILS:
        if all(rail in rails_mw for rail in rails):
            return sum(rails_mw[rail] for rail in rails) / 1000
    return None


def is_soc_zone(name: str) -> bool:
    return _SOC_ZONE.fullmatch(name) is not None


def hottest_c(zones_c: Mapping[str, float]) -> float | None:
    return max((temp_c for name, temp_c in zones_c.items() if is_soc_zone(name) and temp_c > _OFFLINE_C), default=None)
