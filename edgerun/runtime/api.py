"""`edgerun.load` and `edgerun.calibrate`."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from edgerun.bundle import open_bundle
from edgerun.errors import EngineError, InputError
from edgerun.power import Limits, Sampler, Sensor
from edgerun.progress import Progress, silently
from edgerun.runtime import calibration, loading
from edgerun.runtime.calibration import Measurements
from edgerun.runtime.frames import FrameRunner
from edgerun.runtime.measuring import current_setup, measure
from edgerun.runtime.runtime import Runtime, budget_position
from edgerun.runtime.steering import Steering, start_sampler

PathLike = str | os.PathLike[str]
_log = logging.getLogger("edgerun")


def load(
    path: PathLike,
    *,
    engine: str = "auto",
    dispatch: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    strict: bool = False,
    profile: PathLike | None = None,
    deadline_ms: float | None = None,
    power_cap_w: float | None = None,
    temp_limit_c: float | None = None,
    rate_hz: float | None = None,
    min_budget: float | None = None,
    sensor: Sensor | None = None,
    record: PathLike | None = None,
    progress: Progress = silently,
) -> Runtime:
    """Open a bundle, build any engine that it lacks, and warm every branch.

    `print(runtime)` tells what `auto` chose and why. A choice made by name never falls back. With a limit, the
    governor picks each frame's budget; `profile` supplies the limits that are not given. `sensor` replaces the
    machine's own. `record` is a JSON Lines file to write. `strict` never builds and never calibrates.
    """
    bundle, defaults = open_bundle(path), profile_settings(profile)
    given = {"deadline_ms": deadline_ms, "power_cap_w": power_cap_w, "temp_limit_c": temp_limit_c, "rate_hz": rate_hz}
    values = chosen_limits(given, defaults)
    limits = Limits(**values, min_budget=0 if min_budget is None else budget_position(bundle.plan.budgets, min_budget))
    space, executor, reasons, started = loading.start(
        bundle,
        engine=engine,
        dispatch=dispatch,
        device=device,
        precision=chosen_precision(precision, defaults),
        strict=strict,
        guarded=limits.deadline_ms is not None,
        progress=progress,
    )
    with started as cleanup:
        frames, steering = FrameRunner(space, executor), None
        if record or any(values.values()):
            sampler = _owned(cleanup, start_sampler(space, limits, sensor, defaults.get("mode")))
            measured = _calibrations(frames, sampler, strict, progress)
            recorder = None
            if record:
                from edgerun.power.record import Recorder

                cleanup.callback((recorder := Recorder(Path(record))).close)
            steering = Steering(space, limits, measured, sampler, recorder)
        runtime = Runtime(frames, steering, reasons, cleanup.pop_all())
    _log.info("%s", runtime)
    return runtime


def calibrate(
    path: PathLike,
    inputs: Sequence[Mapping[str, Any]] = (),
    *,
    rate_hz: float,
    seconds_per_budget: float = 4.0,
    engine: str = "auto",
    dispatch: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    sensor: Sensor | None = None,
    progress: Progress = silently,
) -> Measurements:
    """Measure each stage and each budget in the current power mode, and keep the result in the bundle.

    `inputs` are frames like the real ones, the heaviest included; by default, the bundle's examples.
    """
    bundle, limits = open_bundle(path), Limits(rate_hz=rate_hz)
    if not 0 <= seconds_per_budget <= 3600:
        raise InputError(f"the seconds for each budget must be from 0 to 3600, not {seconds_per_budget}")
    choice = {"engine": engine, "dispatch": dispatch, "device": device, "precision": precision}
    space, executor, _, cleanup = loading.start(bundle, **choice, strict=False, guarded=True, progress=progress)
    with cleanup:
        sampler = _owned(cleanup, start_sampler(space, limits, sensor, None))
        measured = measure(FrameRunner(space, executor), inputs, sampler, progress, rate_hz, seconds_per_budget)
    calibration.save(bundle, measured)
    return measured


def profile_settings(profile: PathLike | None) -> dict[str, Any]:
    """The keys that a profile sets."""
    if profile is None:
        return {}
    from edgerun.profile import load_profile

    read = load_profile(os.fspath(profile))
    return {name: value for name in read.__struct_fields__ if (value := getattr(read, name)) is not None}


def chosen_limits(given: Mapping[str, float | None], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A limit that is given outranks the profile's."""
    return {name: settings.get(name) if value is None else value for name, value in given.items()}


def chosen_precision(precision: str, settings: Mapping[str, Any]) -> str:
    """A precision given by name outranks the profile's."""
    return str(settings.get("precision", precision)) if precision == "auto" else precision


def _owned(cleanup: ExitStack, sampler: Sampler | None) -> Sampler | None:
    if sampler:
        cleanup.callback(sampler.close)
    return sampler


def _calibrations(
    frames: FrameRunner, sampler: Sampler | None, strict: bool, progress: Progress
) -> dict[str | None, Measurements]:
    setup = current_setup(frames, sampler)
    if stored := calibration.stored(frames.space.engine.bundle, setup):
        return stored
    if strict:
        raise EngineError(
            f"the bundle has no calibration for {setup.engine}, {setup.precision}, {setup.dispatch} dispatch on "
            f"{setup.device}, and strict loading never calibrates; run `edgerun calibrate` on this device"
        )
    _log.info("calibrating in memory; `edgerun calibrate` does it once, and at the real frame rate")
    return {setup.mode: measure(frames, (), sampler, progress)}
