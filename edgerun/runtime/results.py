"""Brings a frame's outputs, status and route to the host, or to the caller's device arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgerun.devices.arrays import DeviceArray, is_device_array
from edgerun.errors import InputError
from edgerun.plan import STATUS_CLEAN, Array
from edgerun.runtime.inputs import device_array
from edgerun.runtime.workspace import Workspace


class Results:
    def __init__(self, space: Workspace) -> None:
        self._space, plan = space, space.plan
        start = space.words_address
        self._size_bytes = max(space.address(tensor) + space.size_bytes(tensor) for tensor in plan.results) - start
        self._host = space.device.mirror(start, self._size_bytes)
        self._host_address = self._host.ctypes.data

        def on_host(tensor: str) -> Array:
            return self._host[space.address(tensor) - start :][: space.size_bytes(tensor)].view(
                plan.tensors[tensor].dtype
            )

        self.types = {name: plan.output_type(name) for name in plan.outputs}
        self.header = self._host[: space.words_bytes]
        self._status = on_host(plan.status) if plan.status else np.array([STATUS_CLEAN])
        self._views = {name: on_host(output.tensor).reshape(output.shape) for name, output in plan.outputs.items()}

    @property
    def status(self) -> int:
        return int(self._status[0])

    def checked(self, out: Mapping[str, Any]) -> dict[str, DeviceArray]:
        targets = {}
        for name, value in out.items():
            if name not in self.types or not is_device_array(value):
                raise InputError(
                    f"`out` maps outputs ({', '.join(self.types)}) to device arrays, which '{name}' does not"
                )
            target = targets[name] = device_array(self._space, name, value)
            if (target.shape, target.dtype.name) != (self.types[name].shape, self.types[name].dtype):
                raise InputError(
                    f"output '{name}' is {self.types[name]}, but its array is {target.dtype}{[*target.shape]}"
                )
        return targets

    def download(self, targets: Mapping[str, DeviceArray]) -> None:
        space, copy = self._space, self._space.device.copy
        if not targets:
            copy(self._host_address, space.words_address, self._size_bytes)
            return
        copy(self._host_address, space.words_address, space.words_bytes + self._status.nbytes * bool(space.plan.status))
        for name, view in self._views.items():
            target = targets[name].address if name in targets else view.ctypes.data
            copy(target, space.address(space.plan.outputs[name].tensor), view.nbytes)

    def outputs(self, targets: Mapping[str, DeviceArray], copy: bool) -> dict[str, Any]:
        return {
            name: targets[name].owner if name in targets else view.copy() if copy else view
            for name, view in self._views.items()
        }
