"""Joins the governor to a runtime: sensors and calibrations in; each frame's budget, guard and record out."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from edgerun.errors import EngineError
from edgerun.power import Calibration, Decision, Governor, Limits, Observation, Sampler, Sensor, fresh, open_sensor
from edgerun.power.costs import CostModel
from edgerun.runtime.calibration import Measurements
from edgerun.runtime.frames import Finished
from edgerun.runtime.guard import UNGUARDED, Guard
from edgerun.runtime.workspace import Workspace

if TYPE_CHECKING:
    from edgerun.power.record import Recorder

_log = logging.getLogger("edgerun")
_SHORTEST_MS = 1e-6  # a route may hold no stage at all


def start_sampler(space: Workspace, limits: Limits, sensor: Sensor | None, expected_mode: str | None) -> Sampler | None:
    """None on a machine without a sensor, unless a limit needs one."""
    needed = {"power_w": limits.power_cap_w, "temp_c": limits.temp_limit_c}
    try:
        # A discrete GPU's sensor says nothing about work on the CPU.
        sensor = sensor or (
            open_sensor(gpu=space.engine.gpu.uuid) if space.device.kind == "cuda" else open_sensor("sysfs")
        )
    except EngineError as error:
        if any(needed.values()):
            raise EngineError(f"a power cap or a temperature limit needs a sensor, but {error}") from error
        return None
    sampler = Sampler(sensor)
    sample = fresh(sampler.latest, time.monotonic_ns())
    for reading in (reading for reading, limit in needed.items() if limit and getattr(sample, reading) is None):
        _log.warning("the %s sensor gives no %s, so the smallest budget runs until it does", sensor.name, reading)
    if expected_mode and sample.mode != expected_mode:
        _log.warning("the profile expects the power mode %s, but it is %s", expected_mode, sample.mode or "unknown")
    return sampler


class _Mode:
    """One calibration, and the routes that have been seen since it was made."""

    def __init__(self, space: Workspace, measurements: Measurements) -> None:
        self.model = CostModel(space.plan, space.routes, measurements.stage_ms)
        self.scales = [budget.scale for budget in measurements.budgets]
        self._routes = [list(budget.routes) for budget in measurements.budgets]
        self._powers_w = tuple(budget.power_w for budget in measurements.budgets if budget.power_w)
        self._update()

    def learn(self, budget: int, words: list[int], route_ms: float) -> bool:
        """True if this route is worse than the budget was thought to allow."""
        if route_ms <= self._known_ms[budget]:
            return False
        self._routes[budget].append(tuple(words))
        self._update()
        return True

    def _update(self) -> None:
        self.costs = self.model.budget_costs(self._routes)
        worst_ms = [
            max(cost.worst_ms, *map(self.model.route_ms, routes))
            for cost, routes in zip(self.costs, self._routes, strict=True)
        ]
        self._known_ms = [value * (1 + 1e-9) for value in worst_ms]  # sums in another order round differently
        self.calibration = Calibration(
            self._scaled(worst_ms),
            self._scaled([cost.mandatory_ms for cost in self.costs]),
            self._powers_w if len(self._powers_w) == len(self.costs) else None,
        )

    def _scaled(self, times_ms: list[float]) -> tuple[float, ...]:
        return tuple(max(time_ms * scale, _SHORTEST_MS) for time_ms, scale in zip(times_ms, self.scales, strict=True))


class Steering:
    def __init__(
        self,
        space: Workspace,
        limits: Limits,
        measurements: Mapping[str | None, Measurements],
        sampler: Sampler | None,
        recorder: Recorder | None,
    ) -> None:
        self._limits, self._sampler, self._recorder = limits, sampler, recorder
        self._modes = {mode: _Mode(space, measured) for mode, measured in measurements.items()}
        self._governor = self._make_governor()
        self._state = self._governor.start()

    def _make_governor(self) -> Governor:
        return Governor(self._limits, {name: mode.calibration for name, mode in self._modes.items()})

    def decide(self, now_ns: int, arrived_ns: int, budget: int | None) -> tuple[Decision, Guard]:
        sample = self._sampler.latest if self._sampler else None
        decision, self._state = self._governor.decide(self._state, now_ns, sample, (now_ns - arrived_ns) / 1e6, budget)
        if self._limits.deadline_ms is None:
            return decision, UNGUARDED
        mode = self._modes[decision.calibration]
        needs_ms, slowdown = mode.costs[decision.budget].needs_ms, decision.slowdown * mode.scales[decision.budget]
        return decision, Guard(arrived_ns + int(self._limits.deadline_ms * 1e6), needs_ms, slowdown)

    def observe(
        self,
        decision: Decision,
        finished: Finished,
        waited_ms: float,
        budget: float | None,
        route: dict[str, int],
        cut: tuple[str, ...],
    ) -> None:
        mode = self._modes[decision.calibration]
        route_ms = mode.model.route_ms(finished.words)
        end_ns = finished.launched_ns + int(finished.latency_ms * 1e6)
        frame = Observation(
            end_ns, decision.budget, finished.latency_ms, route_ms * mode.scales[decision.budget], waited_ms, bool(cut)
        )
        self._state = self._governor.observe(self._state, frame)
        if mode.learn(decision.budget, finished.words, route_ms):
            self._governor = self._make_governor()
        if self._recorder:
            sample = self._sampler.latest if self._sampler else None
            self._recorder.write(decision, frame, sample, budget=budget, route=route, cut=cut)
