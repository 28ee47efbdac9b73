"""Calibration: times each stage alone, then whole frames at each budget."""

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from edgerun.backends.base import Call
from edgerun.devices import Device
from edgerun.errors import CheckError, InputError
from edgerun.power import Sampler, fresh
from edgerun.power.costs import CostModel
from edgerun.progress import Progress
from edgerun.runtime.calibration import BudgetMeasurement, Measurements, Setup
from edgerun.runtime.frames import FrameRunner

_STAGE_RUNS = 5
_LONG_STAGE_MS = 50.0  # one run of such a stage is steady enough
_FEWEST_FRAMES = 3


def current_setup(frames: FrameRunner, sampler: Sampler | None) -> Setup:
    engine = frames.space.engine
    mode = sampler.latest.mode if sampler and sampler.latest else None
    return Setup(
        engine.bundle.plan_sha256, engine.device.name, engine.name, engine.precision, frames.executor.name, mode
    )


def measure(
    frames: FrameRunner,
    inputs: Sequence[Mapping[str, Any]],
    sampler: Sampler | None,
    progress: Progress,
    rate_hz: float | None = None,
    seconds_per_budget: float = 0.0,
) -> Measurements:
    """Without `inputs` it runs the bundle's examples. Power is measured only at a rate. The runner ends up as new."""
    space, setup = frames.space, current_setup(frames, sampler)
    bundle = space.engine.bundle
    stage_ms = stage_times_ms(frames)
    costs = CostModel(space.plan, space.routes, stage_ms)
    inputs = inputs or [bundle.given_inputs(example) for example in bundle.manifest.examples]
    budgets = []
    for budget in progress(space.plan.budgets or [None], "Calibrating budgets"):
        frames.reset()
        budgets.append(_measure_budget(frames, costs, inputs, budget, sampler, rate_hz, seconds_per_budget))
    frames.reset()
    frames.inputs.forget_persistent()
    if current_setup(frames, sampler) != setup:
        raise CheckError("the power mode changed during calibration; run it again")
    return Measurements(setup, rate_hz and float(rate_hz), stage_ms, tuple(budgets))


def stage_times_ms(frames: FrameRunner) -> dict[str, float]:
    """Each call site alone, on the first example, which takes the place of the state and the persistent inputs."""
    space = frames.space
    with space.device.active():
        return {run.name: _time_ms(space.device, frames.executor.stage_call(run)) for run in space.rehearse()}


def _time_ms(device: Device, call: Call) -> float:
    times_ms: list[float] = []
    while len(times_ms) < _STAGE_RUNS and min(times_ms, default=0) < _LONG_STAGE_MS:
        device.begin_frame()
        call()
        device.end_frame()
        times_ms.append(device.wait_frame(None) or 0.0)
    return statistics.median(times_ms)


def _measure_budget(
    frames: FrameRunner,
    costs: CostModel,
    inputs: Sequence[Mapping[str, Any]],
    budget: float | None,
    sampler: Sampler | None,
    rate_hz: float | None,
    seconds: float,
) -> BudgetMeasurement:
    latencies_ms, scales, powers_w = [], [], []
    routes: dict[tuple[int, ...], None] = {}
    start_s = time.monotonic()
    for count, frame_inputs in enumerate(itertools.cycle(inputs)):
        if count >= max(len(inputs), _FEWEST_FRAMES) and time.monotonic() - start_s >= seconds:
            break
        if rate_hz:
            time.sleep(max(start_s + count / rate_hz - time.monotonic(), 0))
        frames.launch(frame_inputs, budget)
        finished = frames.wait()
        if isinstance(finished.error, InputError):
            raise finished.error
        latencies_ms.append(finished.latency_ms)
        scales.append(finished.latency_ms / (costs.route_ms(finished.words) or finished.latency_ms))
        routes[tuple(finished.words)] = None
        # A power sensor lags by most of a second, so the first half is left to settle.
        if rate_hz and sampler and time.monotonic() - start_s >= seconds / 2:
            powers_w.append(fresh(sampler.latest, time.monotonic_ns()).power_w)
    known_w = [power_w for power_w in powers_w if power_w]
    power_w = statistics.fmean(known_w) if known_w else None
    return BudgetMeasurement(budget, statistics.median(latencies_ms), statistics.median(scales), power_w, tuple(routes))
