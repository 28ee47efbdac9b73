"""Sends the next frame's inputs to the GPU, in a stream of their own, while the current frame runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgerun.devices.arrays import DeviceArray
from edgerun.errors import InputError
from edgerun.plan import Array
from edgerun.runtime.workspace import Workspace

_SMALLEST_SENT_BYTES = 1 << 16  # less is sent as quickly as it is copied on the device


@dataclass
class _Spare:
    address: int
    staging: Array
    holds: "Uploaded | None" = None


@dataclass(frozen=True, eq=False)
class Uploaded:
    """An input on its way to the GPU. It is a device array until that input is uploaded again."""

    _name: str
    _spares: Mapping[str, _Spare]
    _interface: dict[str, Any]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._name not in self._spares or self._spares[self._name].holds is not self:
            raise InputError(
                f"this upload of '{self._name}' has been replaced by a later one, or its runtime is closed"
            )
        return self._interface


class Uploads:
    """The stream and the spare buffers are made when they are first needed."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._spares: dict[str, _Spare] = {}
        self._stream: int | None = None

    def send(self, arrays: Mapping[str, Array | DeviceArray]) -> dict[str, Any]:
        if self._stream:
            self._space.engine.gpu.synchronize(self._stream)  # the last upload may still read the pinned memory
        return {name: self._sent(name, array) for name, array in arrays.items()}

    def inputs_queued(self) -> None:
        """The next upload waits for the frame's copies out of the spare buffers, and not for the frame."""
        if self._stream:
            gpu = self._space.engine.gpu
            gpu.order_streams(gpu.stream, self._stream)

    def close(self) -> None:
        self._spares.clear()

    def _sent(self, name: str, array: Array | DeviceArray) -> Any:
        space = self._space
        if isinstance(array, DeviceArray):
            return array.owner
        # A persistent input stays on the host, where it can be seen not to have changed.
        if space.device.kind != "cuda" or array.nbytes < _SMALLEST_SENT_BYTES or name in space.plan.persistent:
            return array.copy()
        gpu = space.engine.gpu
        self._stream = self._stream or gpu.new_stream()
        if name not in self._spares:
            size_bytes = space.size_bytes(space.plan.inputs[name])
            address = gpu.allocate(size_bytes)
            gpu.synchronize()  # the frame's stream zeroes it
            self._spares[name] = _Spare(address, gpu.mirror(address, size_bytes))
        spare = self._spares[name]
        spare.holds = None
        staging = spare.staging[: array.nbytes].view(array.dtype.name).reshape(array.shape)
        np.copyto(staging, array)
        gpu.copy(spare.address, staging.ctypes.data, array.nbytes, self._stream)
        described = {"shape": array.shape, "typestr": staging.dtype.str, "data": (spare.address, False), "version": 3}
        spare.holds = Uploaded(name, self._spares, {**described, "stream": self._stream})
        return spare.holds
