"""The in-frame deadline guard: an optional gate opens only while it and the work that must follow still fit."""

import time
from typing import NamedTuple

import numpy as np

from edgerun.devices import kernels
from edgerun.runtime.workspace import Workspace

_NEVER_NS = 2**63 - 1
_CLOCK_TRUSTED_NS = 1_000_000_000  # two crystals drift some 50 µs apart in this time
_CLOCK_READINGS = 3


class Guard(NamedTuple):
    deadline_ns: int  # on the host's monotonic clock
    needs_ms: tuple[float, ...]  # for each guarded gate, as calibrated; empty where no deadline is set
    slowdown: float

    def latest_ns(self, gate: int) -> int:
        return self.deadline_ns - int(self.needs_ms[gate] * self.slowdown * 1e6)

    def closes(self, gate: int, now_ns: int) -> bool:
        return bool(self.needs_ms) and now_ns > self.latest_ns(gate)


UNGUARDED = Guard(0, (), 1.0)


class DeviceGuard:
    """Gives each gate the latest time at which it may open, as an absolute time on the GPU's own clock."""

    def __init__(self, space: Workspace) -> None:
        self._gpu, self._gate_count = space.engine.gpu, len(space.routes.guarded)
        size_bytes = 8 * max(self._gate_count, 1)
        self.address = self._gpu.allocate(size_bytes)
        self._times_ns = self._gpu.mirror(self.address, size_bytes).view(np.int64)
        self._times_address = self._times_ns.ctypes.data
        self._stamp = self._gpu.launcher(kernels.stamp_clock(self.address))
        self._offset_ns = self._launched_ns = self._followed_ns = 0

    def upload(self, guard: Guard) -> None:
        if not self._followed_ns or time.monotonic_ns() - self._followed_ns > _CLOCK_TRUSTED_NS:
            self._offset_ns = max(self._read_offset_ns() for _ in range(_CLOCK_READINGS))
        times_ns = [guard.latest_ns(gate) + self._offset_ns for gate in range(len(guard.needs_ms))]
        self._times_ns[:] = times_ns or _NEVER_NS
        self._gpu.copy(self.address, self._times_address, self._times_ns.nbytes)
        self._launched_ns = time.monotonic_ns()

    def follow_clock(self, start_stamp_ns: int, end_stamp_ns: int) -> None:
        """A frame began after its launch and ended before now, which bounds the offset between the clocks."""
        self._followed_ns = time.monotonic_ns()
        self._offset_ns = min(
            max(self._offset_ns, end_stamp_ns - self._followed_ns), start_stamp_ns - self._launched_ns
        )

    def _read_offset_ns(self) -> int:
        """Never more than the truth, so that an error brings the deadline forward."""
        self._stamp()
        self._gpu.copy(self._times_address, self.address, 8)
        self._gpu.synchronize()
        return int(self._times_ns[0]) - time.monotonic_ns()
