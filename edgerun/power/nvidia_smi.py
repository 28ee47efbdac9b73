"""Parses the output of `nvidia-smi --query-gpu=... --format=csv`, with or without units."""

import csv
import logging
import re

from edgerun.errors import InputError
from edgerun.power.nvml import THROTTLE_REASONS, mode_name
from edgerun.power.sample import Sample

_log = logging.getLogger(__name__)

# For each quantity, the columns that may hold it, best first.
_POWER = ("power.draw.instant", "power.draw", "power.draw.average")
_TEMPERATURE = ("temperature.gpu",)
_CLOCK = ("clocks.current.sm", "clocks.sm", "clocks.current.graphics", "clocks.gr")
_LIMIT = ("enforced.power.limit", "power.limit")
_REASONS = ("clocks_event_reasons.active", "clocks_throttle_reasons.active")
_IDENTITY = ("index", "uuid", "pci.bus_id", "serial", "name")

HEADER = re.compile(r"^.*(?:power\.draw|temperature\.gpu).*$", re.MULTILINE | re.IGNORECASE)
_COMMAND = "--query-gpu"
_NO_VALUE = re.compile(r"\[.*\]|N/A|Not Supported|", re.IGNORECASE)

Row = dict[str, str]


def parse_nvidia_smi(text: str) -> list[Sample]:
    """A sample for each row under the header. Raises InputError, naming the line, for a row that makes no sense."""
    lines = text.split("\n")
    last_number = text.rstrip().count("\n") + 1
    columns: list[str] = []
    delimiter = ","
    rows: dict[int, Row] = {}
    for number, line in enumerate(lines, 1):
        if len(line) > csv.field_size_limit():
            raise InputError(f"line {number} is over the limit of {csv.field_size_limit():,} characters")
        if _COMMAND in line or line.startswith("#"):
            continue
        # A log that was appended to has a header for each run.
        if HEADER.match(line):
            delimiter = max(",;\t", key=line.count)
            columns = [cell.partition("[")[0].strip().lower() for cell in _cells(line, delimiter)]
        elif columns and any(cells := _cells(line, delimiter)):
            row = dict(zip(columns, cells, strict=False))
            lacks_fields = len(cells) < len(columns)
            if (lacks_fields and number == last_number) or (number == len(lines) and _ends_short(row, rows)):
                _log.warning("skipped line %d, which is cut short", number)
            elif lacks_fields or any(cells[len(columns) :]):
                raise InputError(f"line {number} has {len(cells)} fields, but the header has {len(columns)}")
            else:
                rows[number] = row
    for column in _IDENTITY:
        if len({row[column] for row in rows.values() if column in row}) > 1:
            raise InputError(f"column {column} shows several GPUs; record one, with nvidia-smi -i N")
    return [_sample(row, number) for number, row in rows.items()]


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _ends_short(row: Row, earlier: dict[int, Row]) -> bool:
    """Whether a last line with no line end stops inside its last value: 385.12 cut to 38 still looks like a number."""
    column, value = next(reversed(row.items()))
    before = next(reversed(earlier.values()), {}).get(column, "")
    if "." in before:
        return len(value.partition(".")[2]) < len(before.partition(".")[2])
    return len(value) < len(before)


def _sample(row: Row, line: int) -> Sample:
    def read(columns: tuple[str, ...], pattern: str) -> str | None:
        for column in columns:
            value = row.get(column, "")
            if not _NO_VALUE.fullmatch(value):
                if match := re.fullmatch(pattern, value):
                    return match[1]
                raise InputError(
                    f"line {line}: {column} is {value!r:.60}, which is not a value as nvidia-smi writes it"
                )
        return None

    def number(columns: tuple[str, ...], unit: str) -> float | None:
        digits = read(columns, rf"(\d{{1,9}}(?:\.\d+)?)\s*(?:{unit})?")
        return None if digits is None else float(digits)

    reasons = read(_REASONS, r"0x([0-9A-Fa-f]+)")
    return Sample(
        power_w=number(_POWER, "W"),
        temp_c=number(_TEMPERATURE, "C"),
        gpu_mhz=number(_CLOCK, "MHz"),
        mode=mode_name(number(_LIMIT, "W")),
        throttled=None if reasons is None else bool(int(reasons, 16) & THROTTLE_REASONS),
    )
