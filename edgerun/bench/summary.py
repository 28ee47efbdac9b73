"""A benchmark's figures as plain data: what `--json` prints, and what the tables are made from."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from edgerun.bench.distribution import distribution, unsupported_percentiles
from edgerun.bench.measure import Benchmark, Segment
from edgerun.power import Sample

FORMAT_VERSION = 1
SERIES = ("latency_ms", "device_latency_ms", "enqueue_ms", "h2d_ms", "compute_ms", "d2h_ms")


def summarise(run: Benchmark, max_misses: int = 0) -> dict[str, Any]:
    """The top level covers every frame; `budgets` has the same figures for each budget of a sweep."""
    limits, overall = run.limits, _figures(run, run.segments)
    budgets = [{"budget": segment.budget, **_figures(run, [segment])} for segment in run.segments]
    return {
        "version": FORMAT_VERSION,
        **run.setup,
        "mode": next((sample.mode for sample in reversed(run.samples) if sample.mode), None),
        "rate_hz": run.schedule.rate_hz,
        "deadline_ms": deadline_ms(run),
        "power_cap_w": limits.power_cap_w,
        "temp_limit_c": limits.temp_limit_c,
        "load_s": run.load_s,
        "first_frame_ms": run.first_frame_ms,
        "memory_bytes": run.memory_bytes,
        **overall,
        "budgets": budgets,
        "stages": [{**asdict(stage), "per_frame_ms": stage.per_frame_ms} for stage in run.stages],
        "broken_limits": _broken_limits(run, overall, [row["power_w"] for row in budgets], max_misses),
    }


def deadline_ms(run: Benchmark) -> float | None:
    """The stated deadline, or else a paced run's period."""
    return run.limits.deadline_ms or (1000 / run.schedule.rate_hz if run.schedule.rate_hz else None)


def _span_ns(segment: Segment, rate_hz: float | None) -> tuple[int, int]:
    """A paced frame owns its whole period, idle time included."""
    last = segment.frames[-1]
    return segment.frames[0].arrived_ns, max(last.ended_ns, last.arrived_ns + round(1e9 / rate_hz) if rate_hz else 0)


def _figures(run: Benchmark, segments: Sequence[Segment]) -> dict[str, Any]:
    frames, limit_ms = [frame for segment in segments for frame in segment.frames], deadline_ms(run)
    spans_ns = [_span_ns(segment, run.schedule.rate_hz) for segment in segments]
    walltime_s = sum(end_ns - start_ns for start_ns, end_ns in spans_ns) / 1e9
    samples = [sample for sample in run.samples if any(start <= sample.time_ns <= end for start, end in spans_ns)]
    miss_runs = [
        len(list(group))
        for segment in segments
        for missed, group in itertools.groupby(segment.frames, lambda frame: limit_ms and frame.latency_ms > limit_ms)
        if missed
    ]
    power_w = _reading(samples, "power_w")
    return {
        "frames": len(frames),
        "throughput_qps": len(frames) / walltime_s,
        **{name: distribution([getattr(frame, name) for frame in frames]) for name in SERIES},
        "too_few_frames_for": unsupported_percentiles(len(frames)),
        "total_host_walltime_s": walltime_s,
        "total_compute_s": sum(frame.compute_ms for frame in frames) / 1000,
        "deadline_misses": sum(miss_runs),
        "longest_miss_run": max(miss_runs, default=0),
        "frames_cut": sum(bool(frame.cut) for frame in frames),
        "power_w": power_w,
        "energy_per_frame_j": power_w["mean"] * walltime_s / len(frames) if power_w else None,
        "temp_c": _reading(samples, "temp_c"),
        "gpu_mhz": _reading(samples, "gpu_mhz"),
        "throttled": max((sample.throttled for sample in samples if sample.throttled is not None), default=None),
    }


def _reading(samples: Sequence[Sample], name: str) -> dict[str, float] | None:
    values = [value for sample in samples if (value := getattr(sample, name)) is not None]
    return {"min": min(values), "max": max(values), "mean": statistics.fmean(values)} if values else None


def _broken_limits(
    run: Benchmark, overall: dict[str, Any], powers_w: Sequence[dict[str, float] | None], max_misses: int
) -> list[str]:
    """A limit that could not be measured counts as broken."""
    limits, broken = run.limits, []
    if limits.deadline_ms and overall["deadline_misses"] > max_misses:
        broken.append(
            f"{overall['deadline_misses']} of {overall['frames']} frames missed the deadline "
            f"of {limits.deadline_ms:g} ms"
        )
    mean_w = max((power_w["mean"] for power_w in powers_w if power_w), default=None)
    peak_c = overall["temp_c"] and overall["temp_c"]["max"]
    for what, found, limit, unit in (
        ("mean power", mean_w, limits.power_cap_w, "W"),
        ("peak temperature", peak_c, limits.temp_limit_c, "C"),
    ):
        if limit and found is None:
            broken.append(f"no sensor read the {what} during the run, so the limit of {limit:g} {unit} is unproven")
        elif limit and found is not None and found > limit:
            broken.append(f"the {what} was {found:.1f} {unit}, over the limit of {limit:g} {unit}")
    return broken
