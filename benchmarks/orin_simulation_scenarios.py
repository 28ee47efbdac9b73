"""Scenarios for the simulated Orin. A seed draws each one's limits and events, so none is picked by hand.

Limits are drawn so that they bind: the smallest budget can meet them, and the largest often cannot.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.orin_simulation_device import (
    DIE_C_PER_W,
    MAXN,
    MODE_30W,
    MODE_50W,
    SINK_C_PER_W,
    Mode,
    Phase,
    mean_layers,
    work_ms,
)

DURATION_S = 300.0
SWAN_BUDGETS = (4, 6, 8, 16)
_CLOCK_STEPS = (1224 / 1300.5, 1122 / 1300.5)
_MOST_LOAD_W = 2.0


@dataclass(frozen=True)
class Scenario:
    deadline_ms: float  # also the frame period
    phases: tuple[Phase, ...]
    power_cap_w: float = 60.0
    temp_limit_c: float = 90.0
    ambient_c: float = 25.0
    start_c: float = 45.0
    budgets: tuple[int, ...] = SWAN_BUDGETS
    calibrated: tuple[Mode, ...] = (MAXN, MODE_50W, MODE_30W)


Event = Callable[[random.Random, Phase], Phase]


def _load(rng: random.Random, calm: Phase) -> Phase:
    return replace(calm, load=rng.uniform(1.05, 1.25), load_w=rng.uniform(0.5, _MOST_LOAD_W))


def _throttle(rng: random.Random, calm: Phase) -> Phase:
    return replace(calm, clock=rng.choice(_CLOCK_STEPS))


def _switch(rng: random.Random, calm: Phase) -> Phase:
    return replace(calm, mode=MODE_50W)  # 30W needs a reboot, so it has a scenario of its own


def _phases(rng: random.Random, mode: Mode, *events: Event) -> tuple[Phase, ...]:
    """Calm and disturbed spells in turn, of 10 to 40 s each."""
    phases = [Phase(0.0, mode)]
    while (start_s := phases[-1].start_s + rng.uniform(10, 40)) < DURATION_S:
        calm = Phase(start_s, mode)
        phases.append(rng.choice(events)(rng, calm) if len(phases) % 2 else calm)
    return tuple(phases)


def _timed(rng: random.Random, mode: Mode, *events: Event) -> Scenario:
    """Undisturbed, the largest budget leaves 5 to 15% of the deadline."""
    return Scenario(work_ms(16) * mode.slowdown * rng.uniform(1.05, 1.15), _phases(rng, mode, *events))


def _binding_power_w(rng: random.Random, scenario: Scenario) -> float:
    """Between what the smallest budget draws beside the heaviest load and what the largest does."""
    layers = rng.uniform(mean_layers(6), mean_layers(16))
    return MAXN.mean_power_w(layers, scenario.deadline_ms) + _MOST_LOAD_W


def _capped(rng: random.Random, scenario: Scenario) -> Scenario:
    return replace(scenario, power_cap_w=_binding_power_w(rng, scenario))


def _hot(rng: random.Random, scenario: Scenario) -> Scenario:
    rise_c = _binding_power_w(rng, scenario) * (SINK_C_PER_W + DIE_C_PER_W)
    return replace(scenario, ambient_c=scenario.temp_limit_c - rise_c, start_c=rng.uniform(75, 85))


def _mode_switches(rng: random.Random, *events: Event) -> Scenario:
    deadline_ms = work_ms(rng.uniform(8, 20)) * MODE_50W.slowdown
    return Scenario(deadline_ms, _phases(rng, MAXN, _switch, *events))


def _roomy(rng: random.Random) -> Scenario:
    """The deadline never binds, which leaves the slow loop alone."""
    return Scenario(work_ms(16) * 1.4, _phases(rng, MAXN, _load))


Family = Callable[[random.Random], Scenario]

TUNING: dict[str, Family] = {
    "mode switches": _mode_switches,
    "throttling": lambda rng: _timed(rng, MAXN, _throttle),
    "competing load": lambda rng: _timed(rng, MAXN, _load),
    "power cap": lambda rng: _capped(rng, _roomy(rng)),
    "heat": lambda rng: _hot(rng, _roomy(rng)),
}
# Kept out of tuning, like the evaluation's seeds.
HELD_OUT: dict[str, Family] = {
    "30W, load and throttling": lambda rng: _timed(rng, MODE_30W, _load, _throttle),
    "uncalibrated mode": lambda rng: replace(_mode_switches(rng), calibrated=(MAXN,)),
    "seven budgets": lambda rng: replace(_timed(rng, MAXN, _load, _throttle), budgets=tuple(range(4, 17, 2))),
    "everything": lambda rng: _hot(rng, _capped(rng, _mode_switches(rng, _load, _throttle))),
}
