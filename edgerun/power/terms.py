"""What the governor is told and what it answers. A budget is an index into the bundle's budgets, cheapest first."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal, NamedTuple

from edgerun.errors import InputError

_LARGEST_LIMIT = 1e9  # as a deadline or a period, it still fits 64 bits of nanoseconds


@dataclass(frozen=True, slots=True)
class Limits:
    deadline_ms: float | None = None  # from a frame's arrival
    power_cap_w: float | None = None
    temp_limit_c: float | None = None
    rate_hz: float | None = None  # a frame must also fit its period, or frames would queue
    min_budget: int = 0

    def __post_init__(self) -> None:
        for name in ("deadline_ms", "power_cap_w", "temp_limit_c", "rate_hz"):
            if (value := getattr(self, name)) is not None:
                _require_positive(name, value)
                if not 1 / _LARGEST_LIMIT <= value <= _LARGEST_LIMIT:
                    raise InputError(f"{name} must be from {1 / _LARGEST_LIMIT:g} to {_LARGEST_LIMIT:g}; found {value}")
                object.__setattr__(self, name, float(value))  # NumPy's float32 would round the clock's nanoseconds


@dataclass(frozen=True, slots=True)
class Calibration:
    """One device in one power mode. Each field has a value for each budget."""

    worst_ms: tuple[float, ...]  # the slowest route that the budget allows
    mandatory_ms: tuple[float, ...]  # that route with every optional gate closed; `worst_ms` if there is no guard
    power_w: tuple[float, ...] | None = None  # the mean at the real frame rate

    def __post_init__(self) -> None:
        for name in ("worst_ms", "mandatory_ms", "power_w"):
            if (values := getattr(self, name)) is None:
                continue
            if not values or len(values) != len(self.worst_ms):
                raise InputError(f"a calibration needs one {name} for each budget; found {len(values)}")
            for value in values:
                _require_positive(name, value)


class Observation(NamedTuple):
    """A finished frame, whoever chose its budget."""

    time_ns: int  # when it finished, on the monotonic clock
    budget: int
    latency_ms: float  # from launch to finish
    calibrated_ms: float  # of the route that it really took, in the calibration that the decision named
    waited_ms: float = 0.0  # from arrival to launch
    cut: bool = False  # the deadline guard closed a gate


# Why the budget is no larger.
Reason = Literal[
    "largest",
    "manual",
    "deadline",
    "rate",
    "cut",
    "power",
    "temperature",
    "hysteresis",
    "learning",
    "power unknown",
    "temperature unknown",
    "deadline at risk",  # the smallest budget fits only with optional gates closed
    "deadline unmet",
    "rate unmet",
    "power unmet",
    "temperature unmet",
]


class Decision(NamedTuple):
    budget: int
    reason: Reason
    slowdown: float  # margin included; the guard multiplies its reserves by it
    calibration: str | None  # the mode whose calibration `slowdown` refers to: the current one, if it has one


def _require_positive(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number; found {value!r}")
