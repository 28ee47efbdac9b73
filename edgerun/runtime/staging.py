"""Copies a frame's inputs in: host arrays through one block of pinned memory, device arrays directly.

The block mirrors the inputs' part of the arena, so neighbours go in one copy. Each copy costs the host microseconds.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgerun import memory
from edgerun.devices.arrays import DeviceArray
from edgerun.plan import Array
from edgerun.runtime.workspace import Workspace

_PIECE_BYTES = 1 << 21  # so much is sent at once, and travels while the host stages what follows


@dataclass(frozen=True, slots=True)
class _Slot:
    name: str
    buffer: Array
    start: int  # bytes into the block
    end: int
    next_start: int


class Staging:
    def __init__(self, space: Workspace) -> None:
        plan, self._device = space.plan, space.device
        tensors = {name: plan.inputs[name] for name in memory.staged_inputs(plan)}
        self._address = min(map(space.address, tensors.values()), default=space.words_address)
        starts = {name: space.address(tensor) - self._address for name, tensor in tensors.items()}
        ends = {name: starts[name] + space.size_bytes(tensor) for name, tensor in tensors.items()}
        block = self._device.mirror(self._address, max(ends.values(), default=0))
        self._host_address, self._owner = block.ctypes.data, block[:].base
        self.buffers = {
            name: block[starts[name] : ends[name]].view(plan.tensors[tensor].dtype).reshape(plan.tensors[tensor].shape)
            for name, tensor in tensors.items()
        }
        self._slots = [
            _Slot(name, buffer, starts[name], ends[name], memory.align(ends[name]))
            for name, buffer in self.buffers.items()
        ]

    def send(self, arrays: Mapping[str, Array | DeviceArray]) -> None:
        """Queue the copies of checked arrays, and zero the rows that they lack. Other inputs stay as they are."""
        device = self._device
        first = last = joins_at = 0  # the bytes that are staged and not yet sent, and where a neighbour would start
        for slot in self._slots:
            if (array := arrays.get(slot.name)) is None:
                continue
            end = slot.start + array.nbytes
            if isinstance(array, DeviceArray):
                device.copy(self._address + slot.start, array.address, array.nbytes)
            else:
                if slot.start != joins_at:
                    self._send(first, last)
                    first = slot.start
                if array is not slot.buffer:
                    first = self._stage(slot, array, first)
                last, joins_at = end, slot.next_start if end == slot.end else -1
            if end < slot.end:  # only now, since on the CPU the array may be later rows of the buffer itself
                device.zero(self._address + end, slot.end - end)
        self._send(first, last)

    def _stage(self, slot: _Slot, array: Array, first: int) -> int:
        """Returns where the bytes that are still not sent begin."""
        if array.nbytes < _PIECE_BYTES or array.base is self._owner or self._device.kind == "cpu":
            # No work if the caller filled the buffer.
            np.copyto(slot.buffer if array.shape == slot.buffer.shape else slot.buffer[: len(array)], array)
            return first
        target = slot.buffer[: len(array)]
        if array.flags.c_contiguous:
            target, array = target.reshape(-1), array.reshape(-1)
        piece_rows = max(_PIECE_BYTES // target.strides[0], 1)
        for row in range(0, len(array), piece_rows):
            np.copyto(target[row : row + piece_rows], array[row : row + piece_rows])
            last = slot.start + target[: row + piece_rows].nbytes
            self._send(first, last)
            first = last
        return first

    def _send(self, first: int, last: int) -> None:
        if last > first:
            self._device.copy(self._address + first, self._host_address + first, last - first)
