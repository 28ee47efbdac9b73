"""What a sensor reports, and the protocol that every sensor follows."""

from dataclasses import dataclass
from typing import Protocol

STALE_AFTER_NS = 2_000_000_000


@dataclass(frozen=True, slots=True)
class Sample:
    """One reading. None means unknown, never zero."""

    power_w: float | None = None
    temp_c: float | None = None
    gpu_mhz: float | None = None
    mode: str | None = None
    throttled: bool | None = None
    gpu_cap_mhz: float | None = None  # the clock allowed under load; `gpu_mhz` also falls when the GPU merely idles
    time_ns: int = 0  # on the monotonic clock; set by the sampler


UNKNOWN = Sample()


class Sensor(Protocol):
    name: str

    def read(self) -> Sample:
        """May block. Raises EngineError when the source has gone."""

    def close(self) -> None: ...


def fresh(sample: Sample | None, now_ns: int) -> Sample:
    """The sample, or UNKNOWN when there is none or it is too old to act on."""
    return UNKNOWN if sample is None or now_ns - sample.time_ns > STALE_AFTER_NS else sample
