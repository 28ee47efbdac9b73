"""When frames arrive, and for how long."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from edgerun.errors import InputError

DEFAULT_ITERATIONS = 10
DEFAULT_DURATION_S = 3.0
_LONGEST_S = 10**7  # far more than anyone waits, and far less than overflows a sleep


@dataclass(frozen=True)
class Schedule:
    """A run lasts until both `iterations` and `duration_s` are reached. With neither: 10 frames and 3 seconds."""

    iterations: int | None = None
    duration_s: float | None = None
    warmup_ms: float = 200.0
    rate_hz: float | None = None  # None: back to back

    def __post_init__(self) -> None:
        if self.iterations is not None and self.iterations < 1:
            raise InputError(f"iterations must be 1 or more; found {self.iterations}")
        if self.duration_s is not None and not 0 < self.duration_s <= _LONGEST_S:
            raise InputError(f"duration_s must be above 0 and at most {_LONGEST_S}; found {self.duration_s}")
        if not 0 <= self.warmup_ms <= _LONGEST_S:
            raise InputError(f"warmup_ms must be from 0 to {_LONGEST_S}; found {self.warmup_ms}")
        if self.rate_hz is not None and not 1 / _LONGEST_S <= self.rate_hz < math.inf:
            raise InputError(f"rate_hz must be a positive number; found {self.rate_hz}")

    def arrivals_ns(self) -> Iterator[int]:
        """Each frame's arrival on the monotonic clock, yielded once it has come.

        A paced frame arrives on its tick even while an earlier one runs, so one late frame delays those behind it.
        """
        unstated = self.iterations is None and self.duration_s is None
        iterations = DEFAULT_ITERATIONS if unstated else self.iterations or 1
        duration_ns = (DEFAULT_DURATION_S if unstated else self.duration_s or 0) * 1e9
        start_ns = time.monotonic_ns()
        for count in itertools.count():
            arrival_ns = start_ns + round(count * 1e9 / self.rate_hz) if self.rate_hz else time.monotonic_ns()
            # By the clock too: a model that cannot keep up must not run far past the duration.
            if count >= iterations and max(arrival_ns, time.monotonic_ns()) - start_ns >= duration_ns:
                return
            if (early_ns := arrival_ns - time.monotonic_ns()) > 0:
                time.sleep(early_ns / 1e9)
            yield arrival_ns
