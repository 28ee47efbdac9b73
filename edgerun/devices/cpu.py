"""The CPU as a device. Its queue is the calling thread."""

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from edgerun.devices import Device, Timestamp
from edgerun.memory import SCRATCH_ALIGNMENT_BYTES, align
from edgerun.plan import Array, Precision, Stage


class CpuDevice:
    kind = "cpu"
    name = "CPU"

    def __init__(self) -> None:
        self._allocations: list[Array] = []
        self._begin_ns = self._end_ns = 0

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def allocate(self, size_bytes: int) -> int:
        self._allocations.append(np.zeros(size_bytes + SCRATCH_ALIGNMENT_BYTES, np.uint8))
        return align(self._allocations[-1].ctypes.data, SCRATCH_ALIGNMENT_BYTES)

    def mirror(self, address: int, size_bytes: int) -> Array:
        owner = next(block for block in self._allocations if 0 <= address - block.ctypes.data < block.size)
        return owner[address - owner.ctypes.data :][:size_bytes]

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        if target != source:
            ctypes.memmove(target, source, size_bytes)

    def zero(self, address: int, size_bytes: int) -> None:
        ctypes.memset(address, 0, size_bytes)

    def synchronize(self) -> None:
        pass

    def drain(self) -> None:
        pass

    def begin_frame(self) -> None:
        self._begin_ns = time.monotonic_ns()

    def end_frame(self) -> None:
        self._end_ns = time.monotonic_ns()

    def wait_frame(self, timeout_s: float | None) -> float | None:
        return (self._end_ns - self._begin_ns) / 1e6

    def new_timestamp(self) -> Timestamp:
        recorded_ns = 0

        def record() -> None:
            nonlocal recorded_ns
            recorded_ns = time.monotonic_ns()

        return Timestamp(record, lambda: (recorded_ns - self._begin_ns) / 1e6)

    def close(self) -> None:
        self._allocations.clear()


def row_writer(
    device: Device, stage: Stage, precision: Precision, inputs: Sequence[int], output: int
) -> Callable[[], None]:
    """The kernel that overwrites rows of a table, in place if `output` is where the table already is."""
    table, rows, updates = (
        device.mirror(address, port.size_bytes(precision)).view(port.numpy_dtype(precision)).reshape(port.shape)
        for address, port in zip([output, *inputs[1:]], stage.inputs, strict=True)
    )
    rows, source = rows[:, 0], inputs[0]

    def write() -> None:
        device.copy(output, source, table.nbytes)
        table[rows] = updates

    return write
