"""The governor in closed loop with the SIMULATED Orin, on made-up noise."""

import random

import pytest

from benchmarks.orin_simulation import draw_frames, run_frame, simulate
from benchmarks.orin_simulation_device import MAXN, Orin, Phase, work_ms
from benchmarks.orin_simulation_policies import POLICIES, Frame
from benchmarks.orin_simulation_scenarios import TUNING


def outcomes(family, *policies):
    rng = random.Random(0)
    scenario = TUNING[family](rng)
    frames = draw_frames(rng, scenario, [rng.gauss(1, 0.01) for _ in range(500)])
    return [simulate(scenario, frames, POLICIES[policy](scenario)) for policy in policies]


@pytest.mark.parametrize("family", ["throttling", "competing load"])
def test_misses_far_less_than_the_largest_budget_and_runs_nearly_the_oracles_layers(family):
    governed, largest, oracle = outcomes(family, "governor", "always largest", "oracle")
    assert governed.misses * 10 < largest.misses
    assert governed.layers > 0.9 * oracle.layers


def test_holds_the_slow_limits_that_latency_feedback_crosses():
    governed, latency_only = outcomes("power cap", "governor", "latency only")
    assert governed.over_cap_percent < 2 < latency_only.over_cap_percent
    governed, latency_only = outcomes("heat", "governor", "latency only")
    assert governed.over_limit_c < 0 < latency_only.over_limit_c


def test_the_modelled_guard_trades_layers_for_the_deadline():
    frame = Frame(arrived_s=0, due_s=work_ms(10.5) / 1000, noise=1, kept=())
    guarded, free = (Orin((Phase(0, MAXN),), 25, 45) for _ in range(2))
    assert (run_frame(guarded, frame, 16, 1.0), run_frame(free, frame, 16, None)) == (10, 16)
    assert guarded.now_s <= frame.due_s < free.now_s
