"""A SIMULATED AGX Orin running a network shaped like SWAN. Values marked "assumed" have no published source."""

import math
import random
from bisect import bisect_right
from dataclasses import dataclass

from edgerun.power import Calibration, Sample

# SWAN's published latencies on an RTX 4090, 98.81 ms with 4 layers and 120.93 ms with 16, stand for MAXN.
LAYER_MS = (120.93 - 98.81) / 12
FIXED_MS = 98.81 - 4 * LAYER_MS
HEAD_MS = FIXED_MS / 2  # assumed: half of the fixed cost follows the layers, out of the guard's reach
KEEP_PROBABILITY = 0.65  # of a selected layer, by SkipGate; the paper's runs 6 to 15 of 16

CLOCK_EXPONENT = 0.86  # latency against clock, from a ViT on an Orin Nano
POWER_EXPONENT = 1.54  # GPU power against clock, from an AGX Orin
SENSOR_PERIOD_S, SENSOR_LAG_S, SENSOR_STEP_W = 0.1, 0.4, 0.4
SENSOR_NOISE_C = 0.1  # assumed
SINK_C_PER_W, SINK_LAG_S, DIE_C_PER_W, DIE_LAG_S = 0.7, 60.0, 0.1, 2.0  # assumed
TRIP_C, RELEASE_C, TRIPPED_CLOCK = 99.0, 97.0, 0.75  # the last two are assumed


@dataclass(frozen=True)
class Mode:
    name: str
    slowdown: float
    gpu_mhz: float
    busy_w: float
    idle_w: float

    def mean_power_w(self, layers: float, period_ms: float) -> float:
        duty = min(work_ms(layers) * self.slowdown / period_ms, 1.0)
        return self.idle_w + (self.busy_w - self.idle_w) * duty

    def calibration(self, budgets: tuple[int, ...], period_ms: float, guard: bool) -> Calibration:
        return Calibration(
            worst_ms=tuple(work_ms(budget) * self.slowdown for budget in budgets),
            mandatory_ms=tuple(work_ms(0 if guard else budget) * self.slowdown for budget in budgets),
            power_w=tuple(self.mean_power_w(mean_layers(budget), period_ms) for budget in budgets),
        )


# A user's measurements of a transformer on an AGX Orin 64GB.
MAXN = Mode("MAXN", 1.0, 1300.5, 49.3, 10.3)
MODE_50W = Mode("MODE_50W", 1.53, 816.0, 26.9, 8.6)
MODE_30W = Mode("MODE_30W", 3.78, 612.0, 15.5, 8.2)


def work_ms(layers: float) -> float:
    return FIXED_MS + layers * LAYER_MS


def mean_layers(budget: int) -> float:
    return budget * KEEP_PROBABILITY


@dataclass(frozen=True)
class Phase:
    """Conditions from `start_s` on. They change at once, also in mid-frame."""

    start_s: float
    mode: Mode
    clock: float = 1.0  # the share of the mode's clock that throttling leaves
    load: float = 1.0  # the slowdown from a competing process
    load_w: float = 0.0


class Orin:
    def __init__(self, phases: tuple[Phase, ...], ambient_c: float, start_c: float) -> None:
        self.now_s = self.energy_j = 0.0
        self.peak_c = start_c
        self._phases = phases
        self._starts_s = [*(phase.start_s for phase in phases), math.inf]
        self._ambient_c, self._sink_c, self._die_c = ambient_c, start_c, 0.0
        self._sensed_w = phases[0].mode.idle_w
        self._tripped = False
        self._ticks = 0
        self._rng = random.Random(start_c)
        self.sample = self._sense(phases[0])

    @property
    def temp_c(self) -> float:
        return self._sink_c + self._die_c

    def finish_s(self, start_s: float, work_ms: float) -> float:
        """When work that takes `work_ms` at MAXN would end. Changes nothing."""
        work_s = work_ms / 1000
        while True:
            phase, end_s = self._phase(start_s)
            slowdown = phase.mode.slowdown * phase.load / math.pow(self._clock(phase), CLOCK_EXPONENT)
            if start_s + work_s * slowdown <= end_s:
                return start_s + work_s * slowdown
            work_s -= (end_s - start_s) / slowdown
            start_s = end_s

    def power_w(self, busy: bool) -> float:
        phase = self._phase(self.now_s)[0]
        # While a competing process holds the GPU, it draws its own `load_w` and not the network's power.
        working_w = (phase.mode.busy_w - phase.mode.idle_w) * math.pow(self._clock(phase), POWER_EXPONENT) / phase.load
        return phase.mode.idle_w + phase.load_w + busy * working_w

    def advance(self, until_s: float, busy: bool) -> None:
        while self.now_s < until_s:
            phase, phase_end_s = self._phase(self.now_s)
            tick_s = (self._ticks + 1) * SENSOR_PERIOD_S
            end_s = min(until_s, tick_s, phase_end_s)
            step_s, power_w = end_s - self.now_s, self.power_w(busy)
            self.energy_j += power_w * step_s
            self._sensed_w = _lag(self._sensed_w, power_w, step_s, SENSOR_LAG_S)
            self._sink_c = _lag(self._sink_c, self._ambient_c + SINK_C_PER_W * power_w, step_s, SINK_LAG_S)
            self._die_c = _lag(self._die_c, DIE_C_PER_W * power_w, step_s, DIE_LAG_S)
            self.peak_c = max(self.peak_c, self.temp_c)
            self.now_s = end_s
            if end_s == tick_s:
                self._ticks += 1
                self._tripped = self.temp_c > (RELEASE_C if self._tripped else TRIP_C)
                self.sample = self._sense(phase)

    def _phase(self, time_s: float) -> tuple[Phase, float]:
        following = bisect_right(self._starts_s, time_s)
        return self._phases[following - 1], self._starts_s[following]

    def _clock(self, phase: Phase) -> float:
        return min(phase.clock, TRIPPED_CLOCK) if self._tripped else phase.clock

    def _sense(self, phase: Phase) -> Sample:
        clock_mhz = phase.mode.gpu_mhz * self._clock(phase)
        return Sample(
            power_w=round(self._sensed_w / SENSOR_STEP_W) * SENSOR_STEP_W,
            temp_c=round(self._rng.gauss(self.temp_c, SENSOR_NOISE_C) * 32) / 32,
            gpu_mhz=clock_mhz,
            mode=phase.mode.name,
            throttled=self._clock(phase) < 1,
            gpu_cap_mhz=clock_mhz,
            time_ns=round(self.now_s * 1e9),
        )


def _lag(value: float, target: float, step_s: float, lag_s: float) -> float:
    return target + (value - target) * math.exp(-step_s / lag_s)
