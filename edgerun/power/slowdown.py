"""The fast loop: how much slower than its calibration the device runs, from the last frames' latencies."""

import math
from bisect import bisect_left
from typing import NamedTuple

# A moving window forgets an overload completely, which bounds the time to recover. An exponential filter's
# variance would linger, the longer the worse the overload was.
WINDOW_NS = 1_000_000_000
FEWEST_FRAMES = 3
_MOST_FRAMES = 32
_DEVIATIONS = 3.0
# A few frames cannot show the tail. On a recorded Orin Nano, one frame in a hundred is 4% over the median.
LEAST_MARGIN = 1.04


class Slowdown(NamedTuple):
    """Recent ratios of measured to calibrated latency, oldest first, and the ratio that the next frame plans for."""

    ratios: tuple[float, ...] = ()
    times_ns: tuple[int, ...] = ()
    bound: float = LEAST_MARGIN

    def after(self, ratio: float, time_ns: int) -> "Slowdown":
        ratios, times_ns = self.ratios[1 - _MOST_FRAMES :], self.times_ns[1 - _MOST_FRAMES :]
        if len(ratios) >= FEWEST_FRAMES and times_ns[0] < time_ns - WINDOW_NS:
            first = bisect_left(times_ns, time_ns - WINDOW_NS, hi=len(ratios) + 1 - FEWEST_FRAMES)
            ratios, times_ns = ratios[first:], times_ns[first:]
        return _over(ratios + (ratio,), times_ns + (time_ns,))  # noqa: RUF005 (unpacking goes through a list)

    def scaled(self, factor: float) -> "Slowdown":
        return Slowdown(tuple(ratio * factor for ratio in self.ratios), self.times_ns, self.bound * factor)

    def without_last(self, count: int) -> "Slowdown":
        return _over(self.ratios[:-count], self.times_ns[:-count]) if len(self.ratios) > count else Slowdown()


def _over(ratios: tuple[float, ...], times_ns: tuple[int, ...]) -> Slowdown:
    count, total, squares = len(ratios), sum(ratios), math.hypot(*ratios) ** 2
    if count >= FEWEST_FRAMES:
        # The slowest frame counts only while it is the last one, so a lone spike is soon forgotten.
        slowest = max(ratios)
        count, total, squares = count - 1, total - slowest, squares - slowest**2
    mean = total / count
    deviation = math.sqrt(abs(squares / count - mean * mean))  # rounding may leave it just under zero
    bound = max(mean + _DEVIATIONS * deviation, mean * LEAST_MARGIN, ratios[-1] * LEAST_MARGIN)
    return Slowdown(ratios, times_ns, bound)
