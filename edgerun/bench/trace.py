"""A benchmark in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from typing import Any

from edgerun.bench.frame_timer import FrameTimes
from edgerun.bench.measure import Benchmark

_HOST, _DEVICE, _STAGES = 1, 2, 3
_TRACKS = {_HOST: "host", _DEVICE: "device", _STAGES: "stages, each timed alone"}
Event = dict[str, Any]


def perfetto_trace(run: Benchmark) -> dict[str, Any]:
    frames = run.frames
    start_ns = frames[0].arrived_ns
    events = [_event("M", "process_name", 0, args={"name": run.setup["bundle"]})]
    events += [_event("M", "thread_name", 0, tid=track, args={"name": name}) for track, name in _TRACKS.items()]
    for number, frame in enumerate(frames):
        events += _frame_events(number, frame, (frame.arrived_ns - start_ns) / 1e6)
    for sample in run.samples:
        for name in ("power_w", "temp_c", "gpu_mhz"):
            if sample.time_ns >= start_ns and (value := getattr(sample, name)) is not None:
                events.append(_event("C", name, (sample.time_ns - start_ns) / 1e6, args={"value": value}))
    at_ms = (frames[-1].ended_ns - start_ns) / 1e6
    for stage in run.stages:
        events.append(_slice(stage.name, _STAGES, at_ms, stage.time_ms, runs_per_frame=stage.runs_per_frame))
        at_ms += stage.time_ms
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": run.setup}


def _frame_events(number: int, frame: FrameTimes, arrived_ms: float) -> Iterator[Event]:
    began_ms = arrived_ms + frame.queued_ms
    facts = {name: getattr(frame, name) for name in ("budget", "route", "cut", "queued_ms", "latency_ms")}
    yield _slice("frame", _HOST, began_ms, frame.latency_ms - frame.queued_ms, number=number, **facts)
    yield _slice("enqueue", _HOST, began_ms, frame.enqueue_ms)
    # The device's clock gives lengths only, so its parts are drawn from the launch onwards.
    for name, length_ms in (("H2D", frame.h2d_ms), ("compute", frame.compute_ms), ("D2H", frame.d2h_ms)):
        yield _slice(name, _DEVICE, began_ms, length_ms)
        began_ms += length_ms
    yield _event("C", "latency_ms", arrived_ms, args={"value": frame.latency_ms})
    if frame.budget is not None:
        yield _event("C", "budget", arrived_ms, args={"value": frame.budget})


def _slice(name: str, track: int, at_ms: float, length_ms: float, **facts: Any) -> Event:
    # Both ends are rounded alike, since Perfetto drops a slice that overlaps its neighbour by a nanosecond.
    length_us = round(_microseconds(at_ms + length_ms) - _microseconds(at_ms), 3)
    return _event("X", name, at_ms, tid=track, dur=length_us, args=facts)


def _event(phase: str, name: str, at_ms: float, **fields: Any) -> Event:
    return {"ph": phase, "name": name, "ts": _microseconds(at_ms), "pid": 1, **fields}


def _microseconds(time_ms: float) -> float:
    return round(time_ms * 1000, 3)
