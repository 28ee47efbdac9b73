"""The governor, its baselines and two oracles, as policies for the simulated Orin."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.orin_simulation_device import Mode, Orin, work_ms
from benchmarks.orin_simulation_scenarios import Scenario
from edgerun.power import Governor, Limits, Observation

POWER_WINDOW_S = 5.0


@dataclass(frozen=True)
class Frame:
    arrived_s: float
    due_s: float
    noise: float
    kept: tuple[bool, ...]  # SkipGate's verdict on each selected layer

    def layers(self, budget: int) -> int:
        return sum(self.kept[:budget])


class Policy:
    """On its own, a fixed budget."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.guard_slowdown: float | None = None  # against MAXN; None switches the guard off

    def choose(self, orin: Orin, frame: Frame) -> None:
        """Sets `budget`, an index, and `guard_slowdown`."""

    def finished(self, orin: Orin, launched_s: float, frame: Frame, layers: int, cut: bool) -> None:
        """Called as the frame ends."""


class Governed(Policy):
    """Sees only what the runtime would: sensor samples, and the timings of finished frames."""

    def __init__(self, scenario: Scenario, *, guard: bool, sensors: bool = True) -> None:
        super().__init__(0)
        self._guard, self._sensors = guard, sensors
        modes: dict[str | None, Mode] = {mode.name: mode for mode in scenario.calibrated}
        # Without sensors the mode is unknown, and the starting mode's calibration serves throughout.
        self._modes: dict[str | None, Mode] = modes if sensors else {None: scenario.phases[0].mode}
        slow_limits = (scenario.power_cap_w, scenario.temp_limit_c) if sensors else (None, None)
        self._governor = Governor(
            Limits(scenario.deadline_ms, *slow_limits),
            {
                name: mode.calibration(scenario.budgets, scenario.deadline_ms, guard)
                for name, mode in self._modes.items()
            },
        )
        self._state = self._governor.start()
        self._calibrated_slowdown = 1.0

    def choose(self, orin: Orin, frame: Frame) -> None:
        sample = orin.sample if self._sensors else None
        waited_ms = (orin.now_s - frame.arrived_s) * 1000
        decision, self._state = self._governor.decide(self._state, round(orin.now_s * 1e9), sample, waited_ms)
        self._calibrated_slowdown = self._modes[decision.calibration].slowdown
        self.budget = decision.budget
        self.guard_slowdown = decision.slowdown * self._calibrated_slowdown if self._guard else None

    def finished(self, orin: Orin, launched_s: float, frame: Frame, layers: int, cut: bool) -> None:
        observation = Observation(
            time_ns=round(orin.now_s * 1e9),
            budget=self.budget,
            latency_ms=(orin.now_s - launched_s) * 1000,
            calibrated_ms=work_ms(layers) * self._calibrated_slowdown,
            waited_ms=(launched_s - frame.arrived_s) * 1000,
            cut=cut,
        )
        self._state = self._governor.observe(self._state, observation)


class Oracle(Policy):
    """Knows the device's true energy and temperature, and its exact speed in the coming frame, noise included.

    It plans for a budget's worst route, or with `knows_route` for the one that SkipGate is going to take.
    """

    def __init__(self, scenario: Scenario, *, knows_route: bool) -> None:
        super().__init__(0)
        self._scenario, self._knows_route = scenario, knows_route
        self._energies_j: deque[float] = deque(maxlen=window_frames(scenario))

    def choose(self, orin: Orin, frame: Frame) -> None:
        scenario = self._scenario
        self._energies_j.append(orin.energy_j)
        allowed_j = scenario.power_cap_w * len(self._energies_j) * scenario.deadline_ms / 1000
        allowed_j -= orin.energy_j - self._energies_j[0]

        def fits(budget: int) -> bool:
            planned_s = orin.finish_s(orin.now_s, frame.noise * work_ms(budget))
            real_s = orin.finish_s(orin.now_s, frame.noise * work_ms(frame.layers(budget)))
            energy_j = orin.power_w(True) * (real_s - orin.now_s) + orin.power_w(False) * (frame.due_s - real_s)
            return (real_s if self._knows_route else planned_s) <= frame.due_s and energy_j <= allowed_j

        # A frame starts at the coolest point of the die's ripple, which is up to this high.
        cool = orin.temp_c < scenario.temp_limit_c - 0.1
        self.budget = max((index for index, budget in enumerate(scenario.budgets) if cool and fits(budget)), default=0)


def window_frames(scenario: Scenario) -> int:
    return round(POWER_WINDOW_S * 1000 / scenario.deadline_ms)


POLICIES: dict[str, Callable[[Scenario], Policy]] = {
    "governor": lambda scenario: Governed(scenario, guard=True),
    "governor, no guard": lambda scenario: Governed(scenario, guard=False),
    "latency only": lambda scenario: Governed(scenario, guard=True, sensors=False),
    "latency only, no guard": lambda scenario: Governed(scenario, guard=False, sensors=False),
    "always largest": lambda scenario: Policy(len(scenario.budgets) - 1),
    "always smallest": lambda scenario: Policy(0),
    "oracle": lambda scenario: Oracle(scenario, knows_route=False),
    "oracle that knows routes": lambda scenario: Oracle(scenario, knows_route=True),
}
