"""A million frames of a small model with two gates, a loop, state and some failing frames, every one checked.

    python -m benchmarks.soak [--frames N] [--governed] [--output benchmarks/results/soak.json]

The run is cut into stretches. The first two warm up, and each later one is compared with the third. At the end the
aged runtime takes turns with a fresh one.
"""

import argparse
import gc
import os
import sys
import tempfile
import threading
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import edgerun
from benchmarks.machine_report import publish
from edgerun.plan import Array
from edgerun.runtime.runtime import Runtime

_WARM_STRETCHES = 2
_WIDTH, _STEPS, _PERIOD = 8, 3, 1021
_FAILING_SHARE = 0.001
# A frame adds its entry of `steps` to the state, and an index past them fails it.
_MODEL = f"""<ir_version: 9, opset_import: ["": 20]>
soak (float[{_WIDTH}] x, int64 choice, int64 total) => (float[{_WIDTH}] y, int64 next_total)
<int64[{_STEPS}] steps = {{1, 7, 30}}, int64 period = {{{_PERIOD}}}, int64 zero = {{0}}, int64 one = {{1}},
 int64 most = {{4}}, float low = {{-0.5}}, float high = {{4.0}}, float half = {{0.5}}, float gain = {{3.0}}>
{{
    step = Gather (steps, choice)
    sum = Add (total, step)
    next_total = Mod (sum, period)
    first = Gather (x, zero)
    second = Gather (x, one)
    scales = Less (first, low)
    flips = Less (second, low)
    peak = ReduceMax <keepdims = 0> (x)
    large = Greater (peak, high)
    ["halve"] small = Loop (most, large, x) <body = b (int64 i, bool go, float[{_WIDTH}] h) => (bool on, float[] n) {{
        n = Mul (h, half)
        now = ReduceMax <keepdims = 0> (n)
        on = Greater (now, high)
    }}>
    ["scale"] scaled = If (scales) <
        then_branch = a () => (float[] t) {{ t = Mul (small, gain) }},
        else_branch = b () => (float[] e) {{ e = Identity (small) }}>
    ["flip"] y = If (flips) <
        then_branch = c () => (float[] u) {{ offset = Cast <to = 1> (total) u = Sub (offset, scaled) }},
        else_branch = d () => (float[] v) {{ v = Identity (scaled) }}>
}}"""


@dataclass(frozen=True)
class Stretch:
    wrong_frames: int
    failed_frames: int
    routes: int
    median_us: float
    p99_us: float
    cpu_us_per_frame: float
    resident_kib: int
    python_blocks: int
    descriptors: int
    threads: int


def write_bundle(folder: Path) -> Path:
    onnx.save(onnx.parser.parse_model(_MODEL), folder / "soak.onnx")
    example = {"x": np.linspace(-9, 9, _WIDTH, dtype=np.float32), "choice": np.array(0), "total": np.array(0)}
    return edgerun.export(folder / "soak.onnx", folder / "soak.edgerun", example, state={"total": "next_total"})


def _expected(x: Array, choices: Array, total: int) -> Array:
    """For each frame, by NumPy: its output, next state and route."""
    totals = (total + np.cumsum(np.array([1, 7, 30, 0])[choices])) % _PERIOD
    trips = (x.max(1, keepdims=True) > [4, 8, 16, 32]).sum(1)
    scales, flips = (x[:, :2] < -0.5).T
    y = x * (0.5 ** trips[:, None]).astype(np.float32)
    y = np.where(scales[:, None], y * np.float32(3), y)
    y = np.where(flips[:, None], np.r_[total, totals[:-1]][:, None].astype(np.float32) - y, y)
    return np.column_stack([y, totals, trips, scales, flips])


def _stretch(runtime: Runtime, random: np.random.Generator, count: int, total: int) -> tuple[dict[str, Any], int]:
    x = (random.standard_normal((count, _WIDTH)) * random.lognormal(0, 1, (count, 1))).astype(np.float32)
    fails = random.random(count) < _FAILING_SHARE
    choices = np.where(fails, _STEPS, random.integers(0, _STEPS, count))
    y, words, latencies_ms = np.full_like(x, np.nan), np.full((count, 4), -1), np.full(count, np.nan)
    began_s = time.process_time()
    for index in range(count):
        try:
            frame = runtime.run({"x": x[index], "choice": choices[index, ...]})
        except edgerun.CheckError:
            continue
        y[index], route, latencies_ms[index] = frame.outputs["y"], frame.route, frame.latency_ms
        words[index] = frame.outputs["next_total"], route["halve"], route["scale"], route["flip"]
    cpu_s = time.process_time() - began_s
    expected, failed = _expected(x, choices, total), np.isnan(latencies_ms)
    right = np.where(fails, failed, (np.column_stack([y, words]) == expected).all(1))
    median_us, p99_us = np.nanpercentile(latencies_ms * 1000, [50, 99]).round(1).tolist()
    return {
        "wrong_frames": int((~right).sum()),
        "failed_frames": int(failed.sum()),
        "routes": len(np.unique(words[~failed, 1:], axis=0)),
        "median_us": median_us,
        "p99_us": p99_us,
        "cpu_us_per_frame": round(cpu_s / count * 1e6, 1),
    }, int(expected[-1, _WIDTH])


def _resources() -> dict[str, int]:
    gc.collect()
    return {
        "resident_kib": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024,
        "python_blocks": sys.getallocatedblocks(),
        "descriptors": len([*Path("/proc/self/fd").iterdir()]),
        "threads": threading.active_count(),
    }


def soak(runtime: Runtime, frames: int, stretch_count: int = 20) -> dict[str, Any]:
    random, total, stretches = np.random.default_rng(0), 0, []
    for _ in range(stretch_count):
        figures, total = _stretch(runtime, random, frames // stretch_count, total)
        stretches.append(Stretch(**figures, **_resources()))
    warm = stretches[_WARM_STRETCHES:]
    early, late = (
        np.median([stretch.median_us for stretch in part]) for part in (warm[: len(warm) // 3], warm[-len(warm) // 3 :])
    )
    return {
        "runtime": str(runtime),
        "frames": frames // stretch_count * stretch_count,
        "wrong_frames": sum(stretch.wrong_frames for stretch in stretches),
        "failed_on_purpose": sum(stretch.failed_frames for stretch in stretches),
        "median_us": {"first_third": round(float(early), 1), "last_third": round(float(late), 1)},
        "growth": {
            name: max(getattr(stretch, name) for stretch in warm) - getattr(warm[0], name) for name in _resources()
        },
        "stretches": [asdict(stretch) for stretch in stretches],
    }


def aged_beside_fresh(aged: Runtime, fresh: Runtime) -> dict[str, float]:
    """Median latencies in microseconds, taken in turns on the same frames, so that the machine's own drift cancels."""
    medians_us = [
        [_stretch(runtime, np.random.default_rng(turn), 500, 0)[0]["median_us"] for runtime in (aged, fresh)]
        for turn in range(9)
    ]
    return dict(zip(("aged", "fresh"), np.median(medians_us, 0).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--governed", action="store_true", help="with a deadline, so that the governor sees each frame")
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bundle, deadline_ms = write_bundle(Path(folder)), 100.0 if arguments.governed else None
        load = partial(edgerun.load, bundle, precision="fp32", deadline_ms=deadline_ms)
        with load() as runtime:
            figures = soak(runtime, arguments.frames)
            with load() as fresh:
                figures["median_us"] |= aged_beside_fresh(runtime, fresh)
    publish({"governed": arguments.governed, **figures}, arguments.output)
    sys.exit(1 if figures["wrong_frames"] else 0)


if __name__ == "__main__":
    main()
