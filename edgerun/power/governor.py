"""Picks each frame's budget: the largest that meets the deadline, the power cap and the temperature limit.

    governor = Governor(Limits(deadline_ms=100), {"MAXN": calibration})
    state = governor.start()
    for frame in frames:
        decision, state = governor.decide(state, now_ns, sampler.latest, waited_ms)
        ...  # run decision.budget
        state = governor.observe(state, Observation(...))

Both steps are pure: they read no clock and no sensor, and change nothing that they are given.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from edgerun.errors import InputError
from edgerun.power.envelope import Draw, Heat, clamp, loads_of
from edgerun.power.sample import STALE_AFTER_NS, UNKNOWN, Sample, fresh
from edgerun.power.slowdown import FEWEST_FRAMES, LEAST_MARGIN, Slowdown
from edgerun.power.terms import Calibration, Decision, Limits, Observation, Reason

_HOLD_NS = 300_000_000  # after a fall or a cut, no rise for this long
_RISE_MARGIN = 1.01  # a larger budget must fit with this much to spare
_PAUSE_NS = 100_000_000
_PAUSE_GAPS = 3  # a pause is also this many times the gap before it, so a slow steady rate is none
_SETUP_GAIN = 0.25


class _Device(NamedTuple):
    """What the sensors have told so far."""

    sample: Sample
    mode: str | None
    calibration: str | None
    gpu_cap_mhz: float | None = None
    draw: Draw | None = None
    heat: Heat | None = None


class _Hold(NamedTuple):
    ceiling: int
    reason: Reason
    until_ns: int


class _Frames(NamedTuple):
    """What finished frames have told so far."""

    budget: int
    finished_ns: int | None = None
    gap_ns: float = 0.0  # idle time before the last frame
    setup_ms: float = 0.0  # from a decision to its launch
    hold: _Hold | None = None


class State(NamedTuple):
    """Opaque: pass the latest one to the next call."""

    device: _Device
    frames: _Frames
    slowdown: Slowdown
    waited_ms: float = 0.0
    manual: bool = False


class Governor:
    """`calibrations` maps a power mode, as `Sample.mode` names it, to its calibration; None is a device without modes.

    A mode that is not among them borrows another's calibration, starts from the smallest budget and learns its speed.
    """

    def __init__(self, limits: Limits, calibrations: Mapping[str | None, Calibration]) -> None:
        sizes = {len(calibration.worst_ms) for calibration in calibrations.values()}
        if len(sizes) != 1:
            raise InputError("the governor needs at least one calibration, and the same budgets in each")
        self.limits = limits
        self._calibrations = dict(calibrations)
        self._planned_ms = {mode: _planned_ms(calibration) for mode, calibration in calibrations.items()}
        self._loads = {mode: loads_of(calibration) for mode, calibration in calibrations.items()}
        self._largest = sizes.pop() - 1
        self._require_budget(limits.min_budget)

    def start(self) -> State:
        calibration = None if None in self._calibrations else next(iter(self._calibrations))
        return State(_Device(UNKNOWN, None, calibration), _Frames(self.limits.min_budget), Slowdown())

    def decide(
        self, state: State, now_ns: int, sample: Sample | None = None, waited_ms: float = 0.0, budget: int | None = None
    ) -> tuple[Decision, State]:
        """Call before every frame. `waited_ms` is the time since its arrival; `budget` overrides the choice."""
        device, frames, slowdown = state.device, state.frames, state.slowdown
        sample = fresh(sample, now_ns)
        if sample is not device.sample:
            device, slowdown = self._sense(device, slowdown, sample, frames.budget)
        state = State(device, frames, slowdown, waited_ms, budget is not None)
        if budget is None:
            budget, reason = self._choose(state, now_ns)
        else:
            self._require_budget(budget)
            reason = "manual"
        return Decision(budget, reason, slowdown.bound, device.calibration), state

    def observe(self, state: State, frame: Observation) -> State:
        """Call after every frame that finished."""
        device, last, slowdown = state.device, state.frames, state.slowdown
        setup_ms, hold = last.setup_ms, last.hold
        ratio = frame.latency_ms / frame.calibrated_ms if frame.calibrated_ms > 0 else 0.0
        gap_ns = 0.0 if last.finished_ns is None else frame.time_ns - frame.latency_ms * 1e6 - last.finished_ns
        # After a pause clocks and caches are cold, which says nothing about the frames to come.
        paused = last.finished_ns is None or (gap_ns > _PAUSE_NS and gap_ns > _PAUSE_GAPS * last.gap_ns)
        cold = paused and ratio > slowdown.bound and device.mode == device.calibration
        if ratio > 0 and not cold:
            slowdown = slowdown.after(ratio, frame.time_ns)
            setup_ms += _SETUP_GAIN * (max(frame.waited_ms - state.waited_ms, 0.0) - setup_ms)
            if frame.cut:
                hold = _Hold(frame.budget - 1, "cut", frame.time_ns + _HOLD_NS)
            elif frame.budget < last.budget and not state.manual:
                hold = _Hold(frame.budget, "hysteresis", frame.time_ns + _HOLD_NS)
        return State(device, _Frames(frame.budget, frame.time_ns, gap_ns, setup_ms, hold), slowdown)

    def _sense(self, device: _Device, slowdown: Slowdown, sample: Sample, budget: int) -> tuple[_Device, Slowdown]:
        last, mode, calibration, gpu_cap_mhz, draw, heat = device
        if sample.mode is not None and sample.mode != mode:
            # Outside load outlasts a switch between calibrated modes, but the last frames ran before it was sensed.
            both_known = mode == calibration and sample.mode in self._calibrations
            slowdown = slowdown.without_last(2) if both_known else Slowdown()
            mode, gpu_cap_mhz, draw = sample.mode, None, None
            calibration = mode if mode in self._calibrations else calibration
        if sample.gpu_cap_mhz and sample.gpu_cap_mhz != gpu_cap_mhz:
            if gpu_cap_mhz:
                # Memory-bound work does not follow the clock: expect all of a loss, and only part of a gain.
                change = gpu_cap_mhz / sample.gpu_cap_mhz
                slowdown = slowdown.scaled(max(change, math.sqrt(change)))
            gpu_cap_mhz = sample.gpu_cap_mhz

        elapsed_s = clamp(sample.time_ns - last.time_ns, 0, STALE_AFTER_NS) / 1e9
        load = self._loads[calibration][budget]
        if sample.power_w is None or self.limits.power_cap_w is None:
            draw = None
        elif draw is not None:
            draw = draw.after(sample.power_w, load, elapsed_s, self.limits.power_cap_w)
        elif self._calibrations[calibration].power_w and mode == calibration:
            # This reading predates the work to come, and may show an idle device: trust the calibration first.
            draw = Draw(load, load)
        else:
            draw = Draw(max(sample.power_w, self.limits.power_cap_w), load)
        if sample.temp_c is None or self.limits.temp_limit_c is None:
            heat = None
        else:
            heat = heat.after(sample.temp_c, elapsed_s) if heat else Heat(sample.temp_c, sample.temp_c, sample.temp_c)
        return _Device(sample, mode, calibration, gpu_cap_mhz, draw, heat), slowdown

    def _choose(self, state: State, now_ns: int) -> tuple[int, Reason]:
        """Each limit in turn may lower the budget. One that the minimum budget cannot meet ends the search."""
        device, frames, slowdown, limits = state.device, state.frames, state.slowdown, self.limits
        table, smallest, budget = self._calibrations[device.calibration], limits.min_budget, self._largest
        reason: Reason = "largest"
        if device.mode != device.calibration:
            if len(slowdown.ratios) < FEWEST_FRAMES:
                return smallest, "learning"
            if frames.budget + 1 < budget:
                budget, reason = frames.budget + 1, "learning"
        if limits.temp_limit_c is not None:
            if device.heat is None or device.heat.temp_c > limits.temp_limit_c:
                return smallest, "temperature unknown" if device.heat is None else "temperature unmet"
            if (ceiling := device.heat.ceiling(self._largest + 1, limits.temp_limit_c)) < budget:
                budget, reason = ceiling, "temperature"
        if limits.power_cap_w is not None:
            if device.draw is None:
                return smallest, "power unknown"
            ceiling = smallest + device.draw.ceiling(self._loads[device.calibration][smallest:], limits.power_cap_w)
            if ceiling < smallest:
                return smallest, "power unmet"
            if ceiling < budget:
                budget, reason = ceiling, "power"
        if limits.deadline_ms is not None:
            room_ms = (limits.deadline_ms - state.waited_ms - frames.setup_ms) / slowdown.bound
            ceiling = _largest_within(self._planned_ms[device.calibration], room_ms, frames.budget)
            if ceiling < smallest:
                return smallest, "deadline at risk" if table.mandatory_ms[smallest] <= room_ms else "deadline unmet"
            if ceiling < budget:
                budget, reason = ceiling, "deadline"
        if limits.rate_hz is not None:
            # One frame may overrun its period if the next makes up for it, so noise needs no margin here.
            room_ms = (1000 / limits.rate_hz - frames.setup_ms) * LEAST_MARGIN / slowdown.bound
            ceiling = _largest_within(table.worst_ms, room_ms, frames.budget)
            if ceiling < smallest:
                return smallest, "rate unmet"
            if ceiling < budget:
                budget, reason = ceiling, "rate"
        if frames.hold and now_ns < frames.hold.until_ns and frames.hold.ceiling < budget:
            budget, reason = frames.hold.ceiling, frames.hold.reason
        return budget if budget > smallest else smallest, reason

    def _require_budget(self, budget: int) -> None:
        if not 0 <= budget <= self._largest:
            raise InputError(f"a budget index must be from 0 to {self._largest}; found {budget}")


def _planned_ms(calibration: Calibration) -> tuple[float, ...]:
    """Where the guard has layers to cut, it absorbs ordinary noise, and the plan can do without that margin."""
    routes = zip(calibration.worst_ms, calibration.mandatory_ms, strict=True)
    return tuple(max(worst_ms / LEAST_MARGIN, mandatory_ms) for worst_ms, mandatory_ms in routes)


def _largest_within(latencies_ms: tuple[float, ...], room_ms: float, current: int) -> int:
    """-1 when none fits. Measured latencies need not rise with the budget, so this is no bisection."""
    budget = len(latencies_ms) - 1
    while budget >= 0 and latencies_ms[budget] * (_RISE_MARGIN if budget > current else 1.0) > room_ms:
        budget -= 1
    return budget
