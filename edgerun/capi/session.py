"""One `edgerun_runtime`: a loaded bundle, described and driven through the struct that it shares with the shim."""

import os
import time
from collections.abc import Mapping, Sequence
from ctypes import c_double, c_int64
from functools import cache
from types import SimpleNamespace
from typing import Any

from edgerun.capi import abi
from edgerun.errors import ContextLostError, EdgerunError, InputError, WaitTimeoutError
from edgerun.plan import Array, Plan, Tensor
from edgerun.runtime.api import load
from edgerun.runtime.runtime import Frame

_lasting_text = cache(str.encode)  # for the few reasons there are: a caller may keep the pointer


class Session:
    """ctypes keeps alive whatever is assigned to a field of `shared`, for as long as this object lives."""

    def __init__(self, shared: abi.Shared) -> None:
        self.shared, self._launch_options, self._result = shared, shared.launch, shared.frame
        self._runtime = runtime = load(os.fsdecode(shared.bundle), **_load_arguments(shared.options))
        self._frame: Frame | None = None
        self._route: Any = None
        self._context_lost = False
        plan = runtime.workspace.plan
        inputs = {name: runtime.input_buffer(name) for name in runtime.inputs}
        outputs = runtime.frames.results.outputs({}, copy=False)
        shared.inputs, shared.outputs = _ports(inputs), _ports(outputs)
        self._inputs = [(name, shared.inputs[position], inputs[name]) for position, name in enumerate(inputs)]
        self._outputs = [(name, shared.outputs[position], outputs[name]) for position, name in enumerate(outputs)]
        shared.info = abi.Info(
            *(getattr(runtime, choice).encode() for choice in abi.CHOICES),
            _array(abi.Tensor, [_describe_input(plan, *entry) for entry in runtime.inputs.items()]),
            _array(abi.Tensor, [_describe(*entry) for entry in runtime.outputs.items()]),
            _array(c_double, runtime.budgets),
            len(inputs),
            len(outputs),
            len(runtime.budgets),
            runtime.workspace.device.kind == "cuda",
        )
        self._on_gpu = bool(shared.info.on_gpu)

    def launch(self) -> None:
        if self._context_lost:
            self.wait()  # the frame that met the fault never ended, and reports it again
        options, shared = self._launch_options, self.shared
        inputs = {name: _given(port, array) for name, port, array in self._inputs if port.set}
        out = {name: _given(port, array) for name, port, array in self._outputs if port.set} if self._on_gpu else None
        budget, arrived_ns = options.budget, options.arrived_ns or None
        waited_ms = max(time.monotonic_ns() - arrived_ns, 0) / 1e6 if arrived_ns else 0
        phase, shared.phase = shared.phase, abi.NO_RESULT
        try:
            self._runtime.launch(
                inputs, budget=budget[0] if budget else None, arrived_ns=arrived_ns, out=out, stream=options.stream
            )
        except InputError:
            shared.phase = phase  # nothing ran
            raise
        except BaseException:
            self._use_up_ports()
            raise
        self._use_up_ports()
        shared.phase, self._result.waited_ms, self._route = abi.RUNNING, waited_ms, None

    def _use_up_ports(self) -> None:
        """No later frame may run on what was set for this one, even if this one failed."""
        for _, port, _ in self._inputs:
            port.set = False
        for _, port, _ in self._outputs if self._on_gpu else ():
            port.on_host, port.set = not port.set, False

    def wait(self) -> None:
        shared, result = self.shared, self._result
        timeout_ms = shared.timeout_ms
        try:
            frame = self._frame = self._runtime.wait(None if timeout_ms < 0 else timeout_ms / 1000, copy=False)
        except WaitTimeoutError:
            raise
        except EdgerunError as error:
            self._context_lost = isinstance(error, ContextLostError)
            if shared.phase == abi.RUNNING:
                shared.phase = abi.NO_RESULT
            raise
        result.budget, result.latency_ms = frame.budget or 0, frame.latency_ms
        result.reason, result.cut_count = _lasting_text(frame.reason), len(frame.cut)
        result.state_advanced, shared.phase = frame.state_advanced, abi.FINISHED

    def run(self) -> None:
        self.launch()
        self.wait()

    def route(self) -> None:
        frame = self._frame
        assert frame is not None
        if self._route is None:
            decisions = [(name.encode(), value, name in frame.cut) for name, value in frame.route.items()]
            self.shared.route = self._route = _array(abi.Decision, decisions)
            self.shared.route_count = len(decisions)

    def reset(self) -> None:
        self._runtime.reset()

    def close(self) -> None:
        self._runtime.close()


def _load_arguments(options: abi.Options) -> dict[str, Any]:
    texts = {name: os.fsdecode(text) for name in abi.TEXT_OPTIONS if (text := getattr(options, name))}
    numbers = {name: number for name in abi.NUMBER_OPTIONS if (number := getattr(options, name))}
    return {**texts, **numbers, "strict": bool(options.strict)}


def _array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def _ports(arrays: Mapping[str, Array]) -> Any:
    return _array(abi.Port, [abi.Port(host=array.ctypes.data, on_host=True) for array in arrays.values()])


def _describe(name: str, tensor: Tensor) -> abi.Tensor:
    shape = _array(c_int64, tensor.shape)
    return abi.Tensor(name.encode(), tensor.dtype.encode(), shape, len(shape), tensor.size_bytes())


def _describe_input(plan: Plan, name: str, tensor: Tensor) -> abi.Tensor:
    described = _describe(name, tensor)
    described.row_bytes = described.bytes // tensor.shape[0] if name in plan.row_counts else 0
    described.persistent = name in plan.persistent
    return described


def _given(port: abi.Port, host: Array) -> Any:
    """What the caller set: the rows that the shim copied to `host`, or as many in its own device memory."""
    rows = host if port.bytes == host.nbytes else host[: port.bytes // host.strides[0]]
    if not port.device:
        return rows
    interface = {"shape": rows.shape, "typestr": rows.dtype.str, "data": (port.device, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface)
