"""Checks a frame's inputs, and adds the numbers that the runtime fills in."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgerun.devices.arrays import DeviceArray, is_device_array, view
from edgerun.errors import InputError
from edgerun.plan import BUDGET_INPUT, Array, Tensor
from edgerun.runtime.staging import Staging
from edgerun.runtime.workspace import Workspace


def device_array(space: Workspace, name: str, value: Any) -> DeviceArray:
    if space.device.kind != "cuda":
        raise InputError(f"'{name}' is on a GPU, but this runtime is on the CPU; pass a host array")
    return view(space.engine.gpu, name, value)


class Inputs:
    def __init__(self, space: Workspace) -> None:
        self._space, plan = space, space.plan
        self.types = plan.given_inputs
        self._staging = Staging(space)
        self._buffers = {name: self._staging.buffers[name] for name in self.types}
        self._required = {name for name in self.types if space.routes.always_reads(plan.inputs[name])}
        self._persistent = frozenset(plan.persistent)
        self._held: set[str] = set()  # persistent inputs that have been given

    def forget_persistent(self) -> None:
        self._held.clear()

    def buffer(self, name: str) -> Array:
        if name not in self._buffers:
            raise self._unknown(name)
        return self._buffers[name]

    def checked(self, given: Mapping[str, Any]) -> dict[str, Array | DeviceArray]:
        """Nothing is written until every input is known to fit."""
        arrays = self.checked_each(given)
        if missing := self._required.difference(arrays, self._held):
            raise InputError(f"input '{min(missing)}' is missing; the model takes {self._expected()}")
        return arrays

    def checked_each(self, given: Mapping[str, Any]) -> dict[str, Array | DeviceArray]:
        if not isinstance(given, (dict, Mapping)):  # the first is the quicker test
            raise InputError(f"inputs must map names to arrays: {self._expected()}")
        return {name: self._checked(name, value) for name, value in given.items()}

    def write(self, arrays: Mapping[str, Array | DeviceArray], budget: float | None) -> list[str]:
        """Queue the copies. Returns the inputs that were left out, which the frame must not read."""
        absent = [name for name in self.types if name not in arrays and name not in self._held]
        sent, buffers = dict(arrays), self._staging.buffers
        for name, count in self._space.plan.row_counts.items():
            if name in arrays or name in absent:
                buffers[count][()] = arrays[name].shape[0] if name in arrays else 0
                sent[count] = buffers[count]
        if budget is not None:
            buffers[BUDGET_INPUT][()] = budget
            sent[BUDGET_INPUT] = buffers[BUDGET_INPUT]
        self._staging.send(sent)
        self._held.update(self._persistent.intersection(arrays))
        return absent

    def _checked(self, name: str, value: Any) -> Array | DeviceArray:
        if (buffer := self._buffers.get(name)) is None:
            raise self._unknown(name)
        array = value
        if type(value) is not np.ndarray:
            on_device = is_device_array(value)
            array = device_array(self._space, name, value) if on_device else _host_array(name, value, self.types[name])
        if array.dtype != buffer.dtype and array.dtype.name != buffer.dtype.name:
            raise InputError(f"input '{name}' must be {buffer.dtype}, but is {array.dtype}; convert it")
        if (shape := array.shape) != (wanted := buffer.shape):
            if name not in self._space.plan.row_counts or len(shape) != len(wanted) or shape[1:] != wanted[1:]:
                raise InputError(f"input '{name}' must have shape {list(wanted)}, but has {list(shape)}")
            if shape[0] > wanted[0]:
                raise InputError(
                    f"input '{name}' has {shape[0]} rows, over its capacity of {wanted[0]}; "
                    "export with a larger capacity"
                )
        return array  # type: ignore[no-any-return]

    def _unknown(self, name: str) -> InputError:
        plan = self._space.plan
        if name not in plan.inputs:
            return InputError(f"there is no input '{name}'; the model takes {self._expected()}")
        source = "is the keyword `budget`" if plan.budgets and name == BUDGET_INPUT else "is filled by the runtime"
        return InputError(f"input '{name}' {source}; leave it out of the inputs")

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
