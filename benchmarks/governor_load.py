"""The governor against a fixed largest budget, for real on the CPU, while busy processes come and go beside it.

python -m benchmarks.governor_load
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import edgerun
from benchmarks.machine_report import publish
from edgerun.nn import gated

LAYERS, WIDTH, BUDGETS = 16, 512, [1, 2, 4, 6, 8, 12, 16]
CYCLES, BUSY_S, QUIET_S = 3, 8.0, 4.0
DEADLINE_OVER_LARGEST = 1.4
INPUTS = {"x": np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)}
RESULT = Path(__file__).parent / "results" / "governor_load.json"


class Stack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS + 2))

    def forward(self, x: Tensor, budget: Tensor) -> Tensor:
        on, x = torch.arange(LAYERS) < budget, self.layers[0](x)
        for index, layer in enumerate(self.layers[1:-1]):
            x = gated(on[index], layer, x, name=f"layer{index}", optional=True)
        result: Tensor = self.layers[-1](x)
        return result


@contextmanager
def busy() -> Iterator[None]:
    """One spinning process a core."""
    spin = f"import time\nend = time.monotonic() + {2 * BUSY_S}\nwhile time.monotonic() < end: pass"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def paced(runtime: edgerun.Runtime, period_ms: float, seconds: float) -> list[tuple[float, edgerun.Frame]]:
    """Each frame with its arrival time. As with a camera, one that arrives while the last still runs is dropped."""
    start_ns, period_ns, frames = time.monotonic_ns(), int(period_ms * 1e6), []
    while (elapsed_ns := time.monotonic_ns() - start_ns) < seconds * 1e9:
        arrived_ns = start_ns + (elapsed_ns // period_ns + 1) * period_ns
        time.sleep(max(arrived_ns - time.monotonic_ns(), 0) / 1e9)
        frames.append(((arrived_ns - start_ns) / 1e9, runtime.run(INPUTS, arrived_ns=arrived_ns, copy=False)))
    return frames


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        bundle = edgerun.export(Stack(), Path(folder) / "stack", INPUTS, budgets=BUDGETS)
        with edgerun.load(bundle, device="cpu") as fixed:
            largest_ms = statistics.median(frame.latency_ms for _, frame in paced(fixed, 100, 2))
            deadline_ms = DEADLINE_OVER_LARGEST * largest_ms
            period_ms = 1.25 * deadline_ms
            edgerun.calibrate(bundle, rate_hz=1000 / period_ms, seconds_per_budget=0.5, device="cpu")
            with edgerun.load(bundle, device="cpu", deadline_ms=deadline_ms) as governed:
                policies = _compare({"fixed largest": fixed, "governor": governed}, deadline_ms, period_ms)
                after_pause = _budget_after_a_slow_frame(governed, period_ms)
    result = {
        "largest_ms": largest_ms,
        "deadline_ms": deadline_ms,
        "period_ms": period_ms,
        **policies,
        "after a pause": after_pause,
    }
    publish(result, RESULT)


def _compare(runtimes: dict[str, edgerun.Runtime], deadline_ms: float, period_ms: float) -> dict[str, Any]:
    frames: dict[str, list[edgerun.Frame]] = {name: [] for name in runtimes}
    recoveries_s: dict[str, list[float | None]] = {name: [] for name in runtimes}
    for _ in range(CYCLES):
        for name, runtime in runtimes.items():
            paced(runtime, period_ms, 0.5)
            with busy():
                loaded = paced(runtime, period_ms, BUSY_S)
            quiet = paced(runtime, period_ms, QUIET_S)
            frames[name] += [frame for _, frame in loaded + quiet]
            whole = (at_s for at_s, frame in quiet if frame.budget == BUDGETS[-1] and not frame.cut)
            recoveries_s[name].append(next(whole, None))
    return {
        name: {
            "frames": len(run),
            "misses": sum(frame.latency_ms > deadline_ms for frame in run),
            "mean_layers": statistics.fmean(sum(frame.route.values()) for frame in run),
            "recoveries_s": recoveries_s[name],
        }
        for name, run in frames.items()
    }


def _budget_after_a_slow_frame(runtime: edgerun.Runtime, period_ms: float) -> dict[str, Any]:
    """The first frame after a pause runs under load; the next ones do not."""
    before = paced(runtime, period_ms, 2)[-1][1]
    with busy():
        time.sleep(1)
        slow = runtime.run(INPUTS)
    following = [frame.budget for _, frame in paced(runtime, period_ms, 0.5)]
    return {"budget_before": before.budget, "slow_frame_ms": slow.latency_ms, "budgets_after": following}


if __name__ == "__main__":
    main()
