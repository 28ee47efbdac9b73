"""What the governor and the record add to a frame.

    python -m benchmarks.governor_overhead [--output benchmarks/results/governor_overhead.json]

Every limit is set, the latency window is full, and the route has 20 gates. Frames are synthetic.
"""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.machine_report import publish
from edgerun.power import Calibration, Governor, Limits, Observation, Sample
from edgerun.power.record import Recorder

_FRAMES = 20_000
_PERIOD_NS = 10_000_000
_ROUTE = {f"backbone.layer{index}": index % 2 for index in range(20)}
_CALIBRATION = Calibration(worst_ms=(5.0, 6.0, 8.0, 12.0), mandatory_ms=(4.0,) * 4, power_w=(20.0, 22.0, 26.0, 34.0))


def measure(frames_a_sample: int, path: Path) -> dict[str, float]:
    rng = random.Random(0)
    governor = Governor(Limits(deadline_ms=10, power_cap_w=30, temp_limit_c=90, rate_hz=100), {"MAXN": _CALIBRATION})
    state = governor.start()
    sample = None
    costs_us = []
    with closing(Recorder(path, max_pending=_FRAMES)) as recorder:
        for index in range(_FRAMES):
            now_ns, noise = index * _PERIOD_NS, rng.gauss(1, 0.01)
            if index % frames_a_sample == 0:
                sample = Sample(rng.gauss(26, 1), rng.gauss(70, 0.1), 1300.0, "MAXN", False, 1300.0, now_ns)
            began_ns = time.perf_counter_ns()
            decision, state = governor.decide(state, now_ns, sample, 0.1)
            calibrated_ms = _CALIBRATION.worst_ms[decision.budget]
            frame = Observation(now_ns + _PERIOD_NS, decision.budget, calibrated_ms * noise, calibrated_ms, 0.2)
            state = governor.observe(state, frame)
            recorder.write(decision, frame, sample, budget=decision.budget, route=_ROUTE, cut=())
            costs_us.append((time.perf_counter_ns() - began_ns) / 1000)
    return {
        "median_us": round(statistics.median(costs_us), 1),
        "mean_us": round(statistics.fmean(costs_us), 1),
        "p99_us": round(statistics.quantiles(costs_us, n=100)[-1], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    output = parser.parse_args().output
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "record.jsonl"
        report = {
            "frames": _FRAMES,
            "a new sample every tenth frame": measure(10, path),
            "a new sample every frame": measure(1, path),
        }
    publish(report, output)


if __name__ == "__main__":
    main()
