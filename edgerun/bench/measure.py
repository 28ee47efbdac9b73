"""Loads a bundle and times its frames."""

import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgerun.bench.frame_timer import FrameTimer, FrameTimes
from edgerun.bench.machine import describe_machine, peak_resident_bytes
from edgerun.bench.schedule import Schedule
from edgerun.bench.stages import StageTime, stage_times
from edgerun.bench.telemetry import collecting
from edgerun.power import Limits, Sample, Sensor
from edgerun.progress import Progress, silently
from edgerun.runtime.api import load
from edgerun.runtime.measuring import stage_times_ms
from edgerun.runtime.runtime import Runtime, budget_position
from edgerun.runtime.steering import start_sampler

Inputs = Sequence[Mapping[str, Any]]
_NO_LIMITS = Limits()


@dataclass(frozen=True)
class Segment:
    """The timed frames of one budget of a sweep."""

    budget: float | None  # None: the runtime chose
    frames: list[FrameTimes]


@dataclass(frozen=True)
class Benchmark:
    setup: dict[str, Any]
    schedule: Schedule
    limits: Limits
    load_s: float
    first_frame_ms: float
    segments: list[Segment]
    samples: list[Sample]
    stages: list[StageTime]
    memory_bytes: dict[str, int | None]

    @property
    def frames(self) -> list[FrameTimes]:
        return [frame for segment in self.segments for frame in segment.frames]


def benchmark(
    path: str | os.PathLike[str],
    inputs: Inputs = (),
    schedule: Schedule | None = None,
    *,
    budgets: Sequence[float] | None = (),
    limits: Limits = _NO_LIMITS,
    governed: bool = True,
    time_stages: bool = False,
    open_sensor: Callable[[], Sensor] | None = None,
    progress: Progress = silently,
    **load_options: Any,
) -> Benchmark:
    """Run `inputs` in rotation, or else the bundle's examples, for one schedule at each of `budgets`.

    No budgets leaves the choice to the runtime; None sweeps all that the bundle has. `limits` holds the deadline,
    the power cap and the temperature limit; if `governed`, the governor is told them and the schedule's rate.
    """
    schedule = schedule or Schedule()
    stated = {name: getattr(limits, name) for name in ("deadline_ms", "power_cap_w", "temp_limit_c")}
    governed = governed and any(stated.values())
    if governed:
        load_options |= {**stated, "rate_hz": schedule.rate_hz, "sensor": open_sensor and open_sensor()}
    began_s = time.monotonic()
    with load(path, progress=progress, **load_options) as runtime:
        load_s, space = time.monotonic() - began_s, runtime.workspace
        bundle = space.engine.bundle
        setup = {**_describe(runtime), "governed": governed, "inputs": "given" if inputs else "examples"}
        inputs = inputs or [bundle.given_inputs(example) for example in bundle.manifest.examples]
        offered = runtime.budgets
        chosen = offered if budgets is None else [offered[budget_position(offered, budget)] for budget in budgets]
        sweep: list[float | None] = [*chosen] or [None]

        timer = FrameTimer(runtime)
        with collecting(start_sampler(space, _NO_LIMITS, open_sensor() if open_sensor else None, None)) as samples:
            first_frame_ms = timer.run(inputs[0], sweep[0], time.monotonic_ns()).latency_ms
            timer.routes_seen.clear()
            segments = [_segment(runtime, timer, inputs, budget, schedule) for budget in progress(sweep, "Timing")]
        runtime.frames.observer = None
        memory_bytes = _memory_bytes(runtime)
        stages = stage_times(space, stage_times_ms(runtime.frames), timer.routes_seen) if time_stages else []
    return Benchmark(setup, schedule, limits, load_s, first_frame_ms, segments, samples, stages, memory_bytes)


def _segment(runtime: Runtime, timer: FrameTimer, inputs: Inputs, budget: float | None, schedule: Schedule) -> Segment:
    runtime.frames.observer, rotation = None, itertools.cycle(inputs)
    warm_s = time.monotonic() + schedule.warmup_ms / 1000
    while time.monotonic() < warm_s:
        runtime.run(next(rotation), budget=budget)
    # Every budget meets the same frames, from the same state.
    runtime.reset()
    runtime.frames.observer, rotation = timer, itertools.cycle(inputs)
    return Segment(budget, [timer.run(next(rotation), budget, arrived_ns) for arrived_ns in schedule.arrivals_ns()])


def _describe(runtime: Runtime) -> dict[str, Any]:
    engine = runtime.workspace.engine
    on_gpu = engine.device.kind == "cuda"
    return {
        "bundle": engine.bundle.path.name,
        "plan_sha256": engine.bundle.plan_sha256,
        **{name: getattr(runtime, name) for name in ("engine", "precision", "dispatch", "device")},
        "library": engine.probe(engine.device.kind),
        "driver_cuda": engine.gpu.cuda_version if on_gpu else None,
        "machine": describe_machine(),
    }


def _memory_bytes(runtime: Runtime) -> dict[str, int | None]:
    space = runtime.workspace
    with space.device.active():
        return {
            "host_peak": peak_resident_bytes(),
            "arena": space.arena.size_bytes + sum(space.scratch_bytes),
            "gpu_in_use": space.engine.gpu.used_bytes() if space.device.kind == "cuda" else None,
        }
