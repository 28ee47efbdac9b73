"""Parses the output of `tegrastats`."""

import logging
import re

from edgerun.power.sample import Sample
from edgerun.power.tegra import hottest_c, module_power_w

_log = logging.getLogger(__name__)

# Opens every reading, after the optional timestamp.
READING_START = re.compile(r"(?<!I)RAM\s+\d+/\d+MB")
# The numbers after the slash are running means. Older releases print no unit.
_RAIL = re.compile(r"\b(\w+)\s+(\d{1,9})(?:mW)?/\d")
_ZONE = re.compile(r"\b(\w+)@(-?\d{1,9}(?:\.\d+)?)C")
_GPU_CLOCKS = re.compile(r"GR3D_FREQ\s+(?:\d+%)?@\[?([\d,]+)")


def parse_tegrastats(text: str) -> list[Sample]:
    """A sample for each reading. Text before the first one, such as a prompt or half a line, is passed over."""
    samples = [_parse(reading.partition("\n")[0]) for reading in READING_START.split(text)[1:]]
    # The rails come last, so a reading without them was cut, and may lack its hottest zone too.
    whole = [sample for sample in samples if sample.power_w is not None]
    if whole and len(whole) < len(samples):
        _log.warning("skipped %d tegrastats line(s) that lack a power rail", len(samples) - len(whole))
    return whole or samples


def _parse(reading: str) -> Sample:
    clocks = _GPU_CLOCKS.search(reading)
    # A gated cluster reads 0, so the GPU's clock is the largest.
    gpu_mhz = max(map(float, re.findall(r"\d{1,9}", clocks[1])), default=None) if clocks else None
    return Sample(
        power_w=module_power_w({rail: float(milliwatts) for rail, milliwatts in _RAIL.findall(reading)}),
        temp_c=hottest_c({zone: float(temp_c) for zone, temp_c in _ZONE.findall(reading)}),
        gpu_mhz=gpu_mhz,
    )
