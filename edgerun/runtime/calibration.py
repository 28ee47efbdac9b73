"""What one device in one power mode takes for a bundle, as measured, and its file in the bundle."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from edgerun import files, serial
from edgerun.bundle import Bundle
from edgerun.errors import BundleError

FOLDER = "calibrations"
FORMAT_VERSION = 1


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
    path = bundle.path / FOLDER / f"{name}-{files.sha256(repr(setup).encode())[:8]}.json"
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
    for path in sorted((bundle.path / FOLDER).glob("[!.]*.json")):
        try:
            envelope = json.loads(path.read_bytes())
            if envelope["version"] != FORMAT_VERSION:
                raise BundleError(f"{path} has format version {envelope['version']}; upgrade edgerun")
            measurements = serial.from_json(Measurements, envelope["content"])
        except (KeyError, TypeError, ValueError) as error:
            raise BundleError(f"{path} is damaged ({error}); remove it and run `edgerun calibrate`") from error
        if replace(measurements.setup, mode=setup.mode) == setup:
            found[measurements.setup.mode] = measurements
    return found
