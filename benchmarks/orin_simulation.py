"""SIMULATION: the governor in closed loop with a model of an AGX Orin. No figure here was measured on a Jetson.

    python -m benchmarks.orin_simulation FRAMES.csv [--output benchmarks/results/governor_simulation.json]

FRAMES.csv supplies the latency noise, from its column `compute_us`: see docs/power.md.
"""

import argparse
import csv
import json
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.orin_simulation_device import (
    FIXED_MS,
    HEAD_MS,
    KEEP_PROBABILITY,
    LAYER_MS,
    Orin,
    work_ms,
)
from benchmarks.orin_simulation_policies import POLICIES, Frame, Policy, window_frames
from benchmarks.orin_simulation_scenarios import DURATION_S, HELD_OUT, TUNING, Scenario

_RAMP_FRAMES = 200  # the recording starts while the clock is still settling
_TUNING_SEEDS, _EVALUATION_SEEDS = range(4), range(2000, 2010)


@dataclass(frozen=True)
class Outcome:
    feasible: int  # frames that the smallest budget's worst route would have finished in time
    misses: int  # among those
    layers: int  # really run, in frames that met their deadline
    over_cap_percent: float  # the highest five-second mean
    over_limit_c: float


def read_noise(path: Path) -> list[float]:
    with path.open(newline="") as file:
        latencies = [float(row["compute_us"]) for row in csv.DictReader(file)][_RAMP_FRAMES:]
    median = statistics.median(latencies)
    return [latency / median for latency in latencies]


def draw_frames(rng: random.Random, scenario: Scenario, noise: Sequence[float]) -> list[Frame]:
    """The noise is replayed in order from a random start, which keeps its bursts."""
    period_s, offset = scenario.deadline_ms / 1000, rng.randrange(len(noise))
    return [
        Frame(
            arrived_s=index * period_s,
            due_s=(index + 1) * period_s,
            noise=noise[(offset + index) % len(noise)],
            kept=tuple(rng.random() < KEEP_PROBABILITY for _ in range(max(scenario.budgets))),
        )
        for index in range(int(DURATION_S / period_s))
    ]


def run_frame(orin: Orin, frame: Frame, wanted_layers: int, guard_slowdown: float | None) -> int:
    """Returns the layers run. The guard closes a gate when its layer and the head no longer fit."""
    layers = 0
    time_s = orin.finish_s(orin.now_s, frame.noise * (FIXED_MS - HEAD_MS))
    while layers < wanted_layers:
        if guard_slowdown is not None and time_s + guard_slowdown * (LAYER_MS + HEAD_MS) / 1000 > frame.due_s:
            break
        time_s = orin.finish_s(time_s, frame.noise * LAYER_MS)
        layers += 1
    orin.advance(orin.finish_s(time_s, frame.noise * HEAD_MS), busy=True)
    return layers


def simulate(scenario: Scenario, frames: Sequence[Frame], policy: Policy) -> Outcome:
    orin = Orin(scenario.phases, scenario.ambient_c, scenario.start_c)
    feasible = misses = layers_in_time = 0
    meter = []
    for frame in frames:
        orin.advance(frame.arrived_s, busy=False)
        meter.append((orin.now_s, orin.energy_j))
        fits = orin.finish_s(frame.arrived_s, frame.noise * work_ms(scenario.budgets[0])) <= frame.due_s
        layers = 0
        # A frame that is overdue before its launch is dropped, and counts as a miss.
        if launched := orin.now_s < frame.due_s:
            launched_s = orin.now_s
            policy.choose(orin, frame)
            wanted = frame.layers(scenario.budgets[policy.budget])
            layers = run_frame(orin, frame, wanted, policy.guard_slowdown)
            policy.finished(orin, launched_s, frame, layers, cut=layers < wanted)
        in_time = launched and orin.now_s <= frame.due_s
        feasible += fits
        misses += fits and not in_time
        layers_in_time += layers * in_time
    windows = zip(meter, meter[window_frames(scenario) :], strict=False)
    peak_w = max((end_j - start_j) / (end_s - start_s) for (start_s, start_j), (end_s, end_j) in windows)
    over_cap_percent = 100 * (peak_w / scenario.power_cap_w - 1)
    return Outcome(feasible, misses, layers_in_time, over_cap_percent, orin.peak_c - scenario.temp_limit_c)


def summarise(outcomes: dict[str, list[Outcome]]) -> dict[str, dict[str, float]]:
    layers = {policy: sum(run.layers for run in runs) for policy, runs in outcomes.items()}
    summary = {}
    for policy, runs in outcomes.items():
        frames, misses = sum(run.feasible for run in runs), sum(run.misses for run in runs)
        summary[policy] = {
            "frames": frames,
            "misses": misses,
            "miss_percent": round(100 * misses / frames, 3),
            "oracle_percent": round(100 * layers[policy] / layers["oracle"], 1),
            "over_cap_percent": round(max(run.over_cap_percent for run in runs), 2),
            "over_limit_c": round(max(run.over_limit_c for run in runs), 2),
        }
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frames", type=Path, help="a CSV file of recorded latencies, in a column compute_us")
    parser.add_argument("--output", type=Path, help="write the figures here as JSON")
    parser.add_argument("--tuning", action="store_true", help="run only the scenarios and seeds meant for tuning")
    arguments = parser.parse_args()
    noise = read_noise(arguments.frames)
    families, seeds = (TUNING, _TUNING_SEEDS) if arguments.tuning else (TUNING | HELD_OUT, _EVALUATION_SEEDS)

    outcomes: dict[str, dict[str, list[Outcome]]] = {name: {p: [] for p in POLICIES} for name in [*families, "all"]}
    for name, family in families.items():
        for seed in seeds:
            rng = random.Random(f"{name} {seed}")
            scenario = family(rng)
            frames = draw_frames(rng, scenario, noise)
            for policy, create in POLICIES.items():
                outcome = simulate(scenario, frames, create(scenario))
                outcomes[name][policy].append(outcome)
                outcomes["all"][policy].append(outcome)

    results = {name: summarise(by_policy) for name, by_policy in outcomes.items()}
    print("SIMULATION, not a Jetson")
    for name, summary in results.items():
        print(f"\n{name:26}", *(f"{column:>16}" for column in summary["oracle"]))
        for policy, figures in summary.items():
            print(f"  {policy:24}", *(f"{figure:16}" for figure in figures.values()))
    if arguments.output:
        report = {"kind": "simulation", "noise": arguments.frames.name, "seeds": list(seeds), "scenarios": results}
        arguments.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
