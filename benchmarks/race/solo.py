"""What is measured of edgerun alone: its tail, its launch, its own time a step, and the arithmetic floor."""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.race.own_entrants import host_runtime, route_words, staged
from benchmarks.race.terms import Case, Track
from benchmarks.race.timing import settle, thread_counts
from edgerun.bench.distribution import distribution, frames_needed, unsupported_percentiles
from edgerun.bench.stages import step_runs
from edgerun.plan import Run

_PRODUCTS = 100
_FEWEST_FRAMES = 3


def peak_gflops_per_s(track: Track) -> float:
    """The best of many large matrix products, in the race's precision."""
    side, dtype = 8192 if track.on_gpu else 1024, torch.float16 if track.half and track.on_gpu else torch.float32
    matrix, times_s = torch.randn(side, side, dtype=dtype, device=track.device), []
    torch.set_num_threads(max(thread_counts(track)))
    settle()
    for _ in range(_PRODUCTS):
        began_s = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times_s.append(time.perf_counter() - began_s)
    return 2e-9 * side**3 / min(times_s)


def solo_figures(track: Track, budget: float, seconds: float) -> dict[str, Any]:
    space, cases = track.runtime.workspace, [case for case in track.workload.cases if case.budget == budget]
    reached = [list(step_runs(space, route_words(track, case))) for case in cases]
    steps = [sum(runs for _, runs in route) for route in reached]
    multiply_adds = [
        sum(runs * space.plan.stages[step.stage].multiply_adds for step, runs in route if isinstance(step, Run))
        for route in reached
    ]
    figures = {"gflops": 2e-9 * statistics.median(multiply_adds), "steps": statistics.median(steps)}
    settle()
    if space.device.kind == "cuda":
        return figures | _tail(track, cases, seconds)
    return figures | _own_time(track, cases, steps, seconds)


def _tail(track: Track, cases: list[Case], seconds: float) -> dict[str, Any]:
    runtime, launches_us, latencies_ms = track.runtime, [], []
    end_s = time.monotonic() + seconds
    for case in itertools.islice(itertools.cycle(cases), frames_needed("p99_9")):
        inputs = staged(runtime, track.workload.frames[case.frame])
        began_ns = time.perf_counter_ns()
        runtime.launch(inputs, budget=case.budget)
        launches_us.append((time.perf_counter_ns() - began_ns) / 1e3)
        runtime.wait()
        latencies_ms.append((time.perf_counter_ns() - began_ns) / 1e6)
        if time.monotonic() >= end_s:
            break
    latency_ms = distribution(latencies_ms)
    return {
        "launch_us": statistics.median(launches_us),
        "p99_9_over_median": latency_ms["p99_9"] / latency_ms["median"],
        "too_few_frames_for": unsupported_percentiles(len(latencies_ms)),
    }


def _own_time(track: Track, cases: list[Case], steps: list[int], seconds: float) -> dict[str, Any]:
    """A whole `run` less the time inside the engines' calls. The clocks' own cost counts as edgerun's."""
    space, clock_ns, spent_ns = copy.copy(track.runtime.workspace), time.perf_counter_ns, {"engines": 0, "copies": 0}

    def timed(kind: str, call: Callable[..., None], *arguments: int) -> None:
        began_ns = clock_ns()
        call(*arguments)
        spent_ns[kind] += clock_ns() - began_ns

    space.device = copy.copy(space.device)
    vars(space.device)["copy"] = partial(timed, "copies", space.device.copy)
    runtime = host_runtime(space, {name: partial(timed, "engines", call) for name, call in space.calls.items()})
    own_us: list[float] = []
    copies_us, end_s = [], time.monotonic() + seconds
    for case, count in itertools.cycle(zip(cases, steps, strict=True)):
        if len(own_us) >= max(len(cases), _FEWEST_FRAMES) and time.monotonic() >= end_s:
            break
        inputs = staged(runtime, track.workload.frames[case.frame])
        spent_ns.update(engines=0, copies=0)
        began_ns = clock_ns()
        runtime.run(inputs, budget=case.budget)
        own_us.append((clock_ns() - began_ns - spent_ns["engines"]) / 1e3 / count)
        copies_us.append(spent_ns["copies"] / 1e3 / count)
    return {"own_us_per_step": statistics.median(own_us), "copies_us_per_step": statistics.median(copies_us)}
