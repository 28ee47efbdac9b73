"""The slow loop: the largest budgets that the power cap and the temperature limit allow."""

import math
from typing import NamedTuple

from edgerun.power.terms import Calibration

_POWER_FILTER_S = 1.0
# Energy saved under the cap may be spent above it, and an excess is paid back. That lets the mean reach a cap that
# lies between two budgets. The bounds are in seconds at the cap, and small enough to hold a five-second mean.
_MOST_CREDIT_S = 0.06
_MOST_DEBT_S = 0.1
_SETTLE_S = 0.4

_TEMP_FILTER_S = 1.0
_TREND_FILTER_S = 4.0
_LOOK_AHEAD_S = 4.0
# The ceiling falls from the largest budget to the smallest across a band that ends this far under the limit.
_TEMP_MARGIN_C = 0.25
_TEMP_BAND_C = 0.25


def loads_of(calibration: Calibration) -> tuple[float, ...]:
    """What each budget's power is proportional to.

    Where watts were not calibrated, the root of latency is the middle guess between a device whose power is all
    idle and one whose power is all work. The measured power then sets the scale.
    """
    return calibration.power_w or tuple(map(math.sqrt, calibration.worst_ms))


def clamp(value: float, low: float, high: float) -> float:
    """Several times faster than `min` of `max`, which shows in a frame's 20 microseconds."""
    return low if value < low else high if value > high else value


def _towards(value: float, target: float, elapsed_s: float, filter_s: float) -> float:
    return value + (target - value) * elapsed_s / (filter_s + elapsed_s)


class Draw(NamedTuple):
    """Filtered power, the load that drew it (filtered alike), and the energy saved under the cap."""

    power_w: float
    load: float
    credit_j: float = 0.0

    def after(self, power_w: float, load: float, elapsed_s: float, cap_w: float) -> "Draw":
        credit_j = self.credit_j + (cap_w - power_w) * elapsed_s
        return Draw(
            _towards(self.power_w, power_w, elapsed_s, _POWER_FILTER_S),
            _towards(self.load, load, elapsed_s, _POWER_FILTER_S),
            clamp(credit_j, -_MOST_DEBT_S * cap_w, _MOST_CREDIT_S * cap_w),
        )

    def ceiling(self, loads: tuple[float, ...], cap_w: float) -> int:
        """The largest budget to run now, or -1 when even the smallest draws more than the cap."""
        allowed_w = cap_w + self.credit_j / _SETTLE_S
        budget = len(loads) - 1
        while budget > 0 and self.power_w * loads[budget] > allowed_w * self.load:
            budget -= 1
        return budget if budget > 0 or self.power_w * loads[0] <= cap_w * self.load else -1


class Heat(NamedTuple):
    """The last temperature, and two filtered ones whose gap gives the trend without differencing a noisy reading."""

    temp_c: float
    recent_c: float
    earlier_c: float

    def after(self, temp_c: float, elapsed_s: float) -> "Heat":
        recent_c = _towards(self.recent_c, temp_c, elapsed_s, _TEMP_FILTER_S)
        return Heat(temp_c, recent_c, _towards(self.earlier_c, recent_c, elapsed_s, _TREND_FILTER_S))

    def ceiling(self, budgets: int, limit_c: float) -> int:
        """The largest budget to run now."""
        rise_c = clamp(self.recent_c - self.earlier_c, 0.0, math.inf) * _LOOK_AHEAD_S / _TREND_FILTER_S
        share = (limit_c - _TEMP_MARGIN_C - max(self.temp_c, self.recent_c + rise_c)) / _TEMP_BAND_C
        return int(clamp(share * budgets, 0, budgets - 1))
