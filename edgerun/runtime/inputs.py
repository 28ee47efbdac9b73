"""Checks a frame's inputs and copies them in: host arrays through pinned memory, device arrays directly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgerun.devices.arrays import DeviceArray, is_device_array, view
from edgerun.errors import InputError
from edgerun.plan import BUDGET_INPUT, Array, Tensor
from edgerun.runtime.workspace import Workspace


@dataclass(frozen=True)
class _Slot:
    address: int
    staging: Array
    staging_address: int


def device_array(space: Workspace, name: str, value: Any) -> DeviceArray:
    if space.device.kind != "cuda":
        raise InputError(f"'{name}' is on a GPU, but this runtime is on the CPU; pass a host array")
    return view(space.engine.gpu, name, value)


class Inputs:
    def __init__(self, space: Workspace) -> None:
        self._space, plan = space, space.plan
        self.types = plan.given_inputs
        self._slots = {name: self._slot(tensor) for name, tensor in plan.inputs.items() if name not in plan.state}
        self._required = {name for name in self.types if space.routes.always_reads(plan.inputs[name])}
        self._persistent = frozenset(plan.persistent)
        self._held: set[str] = set()  # persistent inputs that have been given

    def _slot(self, name: str) -> _Slot:
        tensor, address = self._space.plan.tensors[name], self._space.address(name)
        staging = self._space.device.mirror(address, tensor.size_bytes())
        return _Slot(address, staging.view(tensor.dtype).reshape(tensor.shape), staging.ctypes.data)

    def forget_persistent(self) -> None:
        self._held.clear()

    def buffer(self, name: str) -> Array:
        self._refuse_unknown(name)
        return self._slots[name].staging

    def checked(self, given: Mapping[str, Any]) -> dict[str, Array | DeviceArray]:
        """Nothing is written until every input is known to fit."""
        arrays = self.checked_each(given)
        if missing := self._required.difference(arrays, self._held):
            raise InputError(f"input '{min(missing)}' is missing; the model takes {self._expected()}")
        return arrays

    def checked_each(self, given: Mapping[str, Any]) -> dict[str, Array | DeviceArray]:
        if not isinstance(given, Mapping):
            raise InputError(f"inputs must map names to arrays: {self._expected()}")
        return {name: self._checked(name, value) for name, value in given.items()}

    def write(self, arrays: Mapping[str, Array | DeviceArray], budget: float | None) -> list[str]:
        """Queue the copies. Returns the inputs that were left out, which the frame must not read."""
        device, row_counts = self._space.device, self._space.plan.row_counts
        for name, array in arrays.items():
            slot = self._slots[name]
            staging = slot.staging[: array.shape[0]] if name in row_counts else slot.staging
            if isinstance(array, DeviceArray):
                device.copy(slot.address, array.address, staging.nbytes)
            else:
                np.copyto(staging, array)  # nothing to do if the caller filled `buffer(name)`
                device.copy(slot.address, slot.staging_address, staging.nbytes)
            if name in row_counts:
                device.zero(slot.address + staging.nbytes, slot.staging.nbytes - staging.nbytes)
                self._write_number(row_counts[name], len(staging))
        if budget is not None:
            self._write_number(BUDGET_INPUT, budget)
        self._held.update(self._persistent.intersection(arrays))
        absent = [name for name in self.types if name not in arrays and name not in self._held]
        for name in row_counts.keys() & absent:
            self._write_number(row_counts[name], 0)
        return absent

    def _write_number(self, name: str, number: float) -> None:
        slot = self._slots[name]
        slot.staging[...] = number
        self._space.device.copy(slot.address, slot.staging_address, slot.staging.nbytes)

    def _checked(self, name: str, value: Any) -> Array | DeviceArray:
        self._refuse_unknown(name)
        wanted, array = self.types[name], value
        if type(value) is not np.ndarray:
            array = (
                device_array(self._space, name, value) if is_device_array(value) else _host_array(name, value, wanted)
            )
        dtype = self._slots[name].staging.dtype
        if array.dtype != dtype and array.dtype.name != dtype.name:
            raise InputError(f"input '{name}' must be {dtype}, but is {array.dtype}; convert it")
        if array.shape != wanted.shape:
            if (
                name not in self._space.plan.row_counts
                or len(array.shape) != len(wanted.shape)
                or array.shape[1:] != wanted.shape[1:]
            ):
                raise InputError(f"input '{name}' must have shape {list(wanted.shape)}, but has {list(array.shape)}")
            if array.shape[0] > wanted.shape[0]:
                raise InputError(
                    f"input '{name}' has {array.shape[0]} rows, over its capacity of {wanted.shape[0]}; "
                    "export with a larger capacity"
                )
        return array  # type: ignore[no-any-return]

    def _refuse_unknown(self, name: str) -> None:
        if name not in self.types:
            plan = self._space.plan
            if name not in plan.inputs:
                raise InputError(f"there is no input '{name}'; the model takes {self._expected()}")
            source = "is the keyword `budget`" if plan.budgets and name == BUDGET_INPUT else "is filled by the runtime"
            raise InputError(f"input '{name}' {source}; leave it out of the inputs")

    def _expected(self) -> str:
        return ", ".join(f"{name} {tensor}" for name, tensor in self.types.items()) or "no inputs"


def _host_array(name: str, value: Any, wanted: Tensor) -> Array:
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InputError(f"input '{name}' has masked values, and the model would see what they hide; fill them")
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input '{name}' is not an array: {error}") from error
    # Python numbers have no type of their own, so they take the input's where that loses no more than rounding.
    if not hasattr(value, "dtype") and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(wanted.dtype)
        rounds = converted.dtype.kind == "f" and np.array_equal(np.isfinite(converted), np.isfinite(array))
        if rounds or np.array_equal(converted, array):
            return converted
    return array
