"""Where a plan runs: the CPU, or one NVIDIA GPU. Both hand out plain addresses and order their work in one queue."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from edgerun.errors import EngineError
from edgerun.plan import Array

if TYPE_CHECKING:
    from edgerun.devices.cuda import CudaDevice


class Timestamp(NamedTuple):
    """A point in the device's queue, between `begin_frame` and `end_frame`."""

    record: Callable[[], object]
    since_begin_ms: Callable[[], float]  # valid once the frame has ended


class Device(Protocol):
    kind: str  # "cpu" or "cuda"
    name: str

    def active(self) -> AbstractContextManager[object]:
        """Every other call is made inside this."""

    def allocate(self, size_bytes: int) -> int:
        """Zeroed memory, aligned to 512 bytes, that lives until `close`."""

    def mirror(self, address: int, size_bytes: int) -> Array:
        """Host bytes for copies to and from an allocation: pinned for a GPU, the bytes themselves on the CPU."""

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        """Queue a copy between any two addresses."""

    def zero(self, address: int, size_bytes: int) -> None: ...

    def synchronize(self) -> None: ...

    def drain(self) -> None:
        """Wait for the queue before closing. Unlike `synchronize`, it does not raise on a lost context."""

    def begin_frame(self) -> None: ...

    def end_frame(self) -> None: ...

    def wait_frame(self, timeout_s: float | None) -> float | None:
        """Milliseconds from `begin_frame` until the work before `end_frame` was done, or None on a timeout."""

    def new_timestamp(self) -> Timestamp: ...

    def close(self) -> None: ...


def open_gpu(index: int = 0) -> CudaDevice:
    try:
        from edgerun.devices.cuda import CudaDevice
    except ImportError as error:
        raise EngineError(f"the CUDA bindings are missing ({error}); install edgerun[cuda12] or [cuda13]") from error
    return CudaDevice(index)


def upload(device: Device, address: int, array: Array) -> None:
    """Copy a contiguous array to the device and wait. Not for the frame path."""
    device.copy(address, array.ctypes.data, array.nbytes)
    device.synchronize()
