"""Runs a plan's set-up steps, which depend on persistent inputs alone, when one of those inputs has changed."""

from collections.abc import Mapping

from edgerun.backends.base import Call
from edgerun.devices.arrays import DeviceArray
from edgerun.plan import Array, Plan

Arrays = Mapping[str, Array | DeviceArray]


class SetupWork:
    def __init__(self, plan: Plan, calls: Mapping[str, Call]) -> None:
        self._calls = [calls[run.name] for run in plan.setup_steps]
        read = {tensor for run in plan.setup_steps for tensor in run.inputs}
        self._sources = [
            name for name in plan.persistent if {plan.inputs[name], plan.inputs[plan.row_counts.get(name, name)]} & read
        ]
        self._current = False
        self._values: dict[str, tuple[str, bytes]] = {}  # of the host arrays behind the current results

    def forget(self) -> None:
        self._current = False
        self._values.clear()

    def expect(self, arrays: Arrays) -> None:
        """Call before `arrays` are written, so that an interrupt cannot leave old results beside new inputs."""
        for name in self._sources:
            if (array := arrays.get(name)) is not None and (
                isinstance(array, DeviceArray) or self._values.get(name) != _value(array)
            ):
                self._current = False
                self._values.pop(name, None)

    def refresh(self, arrays: Arrays) -> None:
        """Call after `arrays` are written."""
        if not self._current:
            self.run_steps()
            for name in self._sources:
                if (array := arrays.get(name)) is not None and not isinstance(array, DeviceArray):
                    self._values[name] = _value(array)
            self._current = True

    def run_steps(self) -> None:
        for call in self._calls:
            call()


def _value(array: Array) -> tuple[str, bytes]:
    """With the byte order, which a caller may change."""
    return array.dtype.str, array.tobytes()
