"""Times one frame from outside, on the host's clock, and its parts on the device's."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgerun.runtime.runtime import Runtime


@dataclass(frozen=True, slots=True)
class FrameTimes:
    arrived_ns: int
    queued_ms: float  # from arrival until the launch began
    latency_ms: float  # from arrival until the caller held the outputs
    enqueue_ms: float
    h2d_ms: float
    compute_ms: float
    d2h_ms: float
    budget: float | None
    route: dict[str, int]
    cut: tuple[str, ...]

    @property
    def device_latency_ms(self) -> float:
        return self.h2d_ms + self.compute_ms + self.d2h_ms

    @property
    def ended_ns(self) -> int:
        return self.arrived_ns + round(self.latency_ms * 1e6)


class FrameTimer:
    """Observes the runtime's frames from now on."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, device = runtime, runtime.workspace.device
        with device.active():
            self._uploaded, self._computed = device.new_timestamp(), device.new_timestamp()
        self._parts_ms = (0.0, 0.0, 0.0)
        self.routes_seen: Counter[tuple[int, ...]] = Counter()  # route words -> frames
        runtime.frames.observer = self

    def run(self, inputs: Mapping[str, Any], budget: float | None, arrived_ns: int) -> FrameTimes:
        began_ns = time.monotonic_ns()
        self._runtime.launch(inputs, budget=budget, arrived_ns=arrived_ns)
        launched_ns = time.monotonic_ns()
        frame = self._runtime.wait()
        ended_ns = time.monotonic_ns()
        host_ms = (began_ns - arrived_ns) / 1e6, (ended_ns - arrived_ns) / 1e6, (launched_ns - began_ns) / 1e6
        return FrameTimes(arrived_ns, *host_ms, *self._parts_ms, frame.budget, frame.route, frame.cut)

    def inputs_queued(self) -> None:
        self._uploaded.record()

    def compute_queued(self) -> None:
        self._computed.record()

    def frame_ended(self, latency_ms: float, words: list[int]) -> None:
        uploaded_ms, computed_ms = self._uploaded.since_begin_ms(), self._computed.since_begin_ms()
        self._parts_ms = (uploaded_ms, computed_ms - uploaded_ms, latency_ms - computed_ms)
        self.routes_seen[tuple(words)] += 1
