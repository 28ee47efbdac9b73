"""trtexec's statistics of a series of times, and whether the series is long enough for each percentile."""

import math
import statistics
from collections.abc import Sequence

PERMILLES = {"p90": 900, "p95": 950, "p99": 990, "p99_9": 999}
_CONFIDENCE = 0.99


def distribution(values: Sequence[float]) -> dict[str, float]:
    """Percentiles are by nearest rank, so each is a value that occurred."""
    ordered = sorted(values)
    return {
        "min": ordered[0],
        "max": ordered[-1],
        "mean": statistics.fmean(ordered),
        "median": statistics.median(ordered),
        **{name: ordered[(len(ordered) * permille - 1) // 1000] for name, permille in PERMILLES.items()},
    }


def frames_needed(percentile: str) -> int:
    """With fewer, even the slowest frame does not bound that percentile with 99% confidence."""
    return math.ceil(math.log(1 - _CONFIDENCE) / math.log(PERMILLES[percentile] / 1000))


def unsupported_percentiles(frames: int) -> list[str]:
    return [name for name in PERMILLES if frames < frames_needed(name)]
