"""What one device in one power mode takes for a bundle, as measured, and its file in the bundle."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from edgerun import files, serial
from edgerun.bundle import CALIBRATION_FOLDER, Bundle
from edgerun.errors import BundleError
from edgerun.plan import Plan, Run, walk
from edgerun.plan_check import require
from edgerun.route import RouteTable

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 << 20
_MAX_FIGURE = 1e12  # far over any time, power or scale, and small enough to multiply


@dataclass(frozen=True)
class Setup:
    """All that the timings depend on. The mode is None on a device that has none."""

    plan_sha256: str
    device: str
    engine: str
    precision: str
    dispatch: str
    mode: str | None


@dataclass(frozen=True)
class BudgetMeasurement:
    budget: int | float | None
    latency_ms: float  # the median frame
    scale: float  # a frame's latency over the sum of its stages: it holds the copies, and idle clocks between frames
    power_w: float | None
    routes: tuple[tuple[int, ...], ...]  # the route words of the distinct frames


@dataclass(frozen=True)
class Measurements:
    setup: Setup
    rate_hz: float | None  # None: back to back
    stage_ms: dict[str, float]
    budgets: tuple[BudgetMeasurement, ...]


def save(bundle: Bundle, measurements: Measurements) -> Path:
    setup = measurements.setup
    name = files.safe_name(f"{setup.device}-{setup.mode or setup.engine}")
    path = bundle.path / CALIBRATION_FOLDER / f"{name}-{files.sha256(repr(setup).encode())[:8]}.json"
    try:
        files.write_atomically(
            path, json.dumps({"version": FORMAT_VERSION, "content": serial.to_json(measurements)}).encode()
        )
    except OSError as error:
        raise BundleError(f"cannot write {path}: {error.strerror}") from error
    return path


def stored(bundle: Bundle, setup: Setup) -> dict[str | None, Measurements]:
    """This setup's calibrations, by power mode."""
    found = {}
    for path in sorted((bundle.path / CALIBRATION_FOLDER).glob("[!.]*.json")):
        try:
            envelope = json.loads(files.read_bytes(path, MAX_FILE_BYTES))
            if envelope["version"] != FORMAT_VERSION:
                raise BundleError(f"{path} has format version {envelope['version']!r:.40}; upgrade edgerun")
            measurements = serial.from_json(Measurements, envelope["content"])
            if replace(measurements.setup, mode=setup.mode) == setup:
                _check(measurements, bundle.plan)
                found[measurements.setup.mode] = measurements
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}") from error
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise BundleError(f"{path} is damaged ({error}); remove it and run `edgerun calibrate`") from error
    return found


def _check(measurements: Measurements, plan: Plan) -> None:
    runs, rows = {step.name for step in walk(plan.steps) if isinstance(step, Run)}, measurements.budgets
    require(measurements.stage_ms.keys() == runs, "its stages are not the plan's")
    require([row.budget for row in rows] == [*(plan.budgets or [None])], "its budgets are not the plan's")
    figures = [*measurements.stage_ms.values(), *(value for row in rows for value in (row.scale, row.power_w or 0))]
    in_range = all(0 <= value <= _MAX_FIGURE for value in figures) and all(row.scale for row in rows)
    require(in_range, "a time, a scale or a power is out of range")
    word_count = RouteTable(plan).word_count
    for row in rows:
        fits = all(len(route) == word_count and all(0 <= word < 2**31 for word in route) for route in row.routes)
        require(row.routes and fits, "its routes are not the plan's")
