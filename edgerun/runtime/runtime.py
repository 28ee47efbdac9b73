"""A loaded bundle: one frame at a time, launched and then waited for."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgerun.bundle import open_bundle
from edgerun.errors import CheckError, InputError, WaitTimeoutError
from edgerun.plan import STATUS_CLEAN, Array, Tensor
from edgerun.progress import Progress, silently
from edgerun.runtime import loading
from edgerun.runtime.inputs import DeviceArray, Inputs
from edgerun.runtime.results import Results
from edgerun.runtime.workspace import Workspace

_log = logging.getLogger("edgerun")


@dataclass(frozen=True)
class Frame:
    outputs: dict[str, Any]
    route: dict[str, int]  # gate or loop -> times it ran; switch -> index; pruning -> bucket size
    budget: float | None
    latency_ms: float  # from the call of `run` or `launch` until the outputs were ready
    state_advanced: bool  # False where the next state was not finite, so that the old one stays


@dataclass(frozen=True)
class _Launched:
    budget: float | None
    absent: list[str]
    targets: dict[str, DeviceArray]
    held: object  # the caller's arrays, which the device may still be reading


class Runtime:
    """Made by `edgerun.load`. Calls from several threads take turns."""

    def __init__(self, path: str | os.PathLike[str], *options: Any) -> None:
        space, self._executor, self.reasons, cleanup = loading.start(open_bundle(path), *options)
        self._close = weakref.finalize(self, cleanup.close)
        self._space: Workspace | None = space
        self._device, self._plan = space.device, space.plan
        self._lock = threading.RLock()
        self._launched: _Launched | None = None
        with self._device.active():
            self._inputs, self._results = Inputs(space), Results(space)
        self.engine, self.precision = space.engine.name, space.engine.precision
        self.device, self.dispatch = space.device.name, self._executor.name
        self.budgets = space.plan.budgets
        self.inputs: dict[str, Tensor] = self._inputs.types
        self.outputs: dict[str, Tensor] = self._results.types
        _log.info("%s", self)

    def __str__(self) -> str:
        choice = f"{self.engine}, {self.precision}, {self.dispatch} dispatch on {self.device}"
        return f"{choice} ({'; '.join(self.reasons)})" if self.reasons else choice

    @property
    def workspace(self) -> Workspace:
        if self._space is None:
            raise InputError("this runtime is closed")
        return self._space

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        budget: float | None = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        copy: bool = True,
    ) -> Frame:
        """`launch`, then `wait`."""
        with self._lock:
            self.launch(inputs, budget=budget, out=out, stream=stream)
            return self.wait(copy=copy)

    def launch(
        self,
        inputs: Mapping[str, Any],
        *,
        budget: float | None = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> None:
        """Start a frame. Under graph dispatch this returns at once; under host dispatch it does the work.

        `inputs` holds host or device arrays. `out` names device arrays that receive outputs. The frame follows the
        work already in the CUDA `stream`, and later work there follows the frame.
        """
        with self._lock:
            space, device = self._idle_workspace(), self._device
            with device.active():
                device.begin_frame()
                budget = self._checked_budget(budget)
                arrays, targets = self._inputs.checked(inputs), self._results.checked(out) if out else {}
                if stream is not None:
                    stream = _stream_handle(space, stream)
                    space.engine.gpu.order_streams(stream, space.engine.gpu.stream)
                absent = self._inputs.write(arrays, budget)
                self._executor.launch()
                self._results.download(targets)
                device.end_frame()
                if stream is not None:
                    space.engine.gpu.order_streams(space.engine.gpu.stream, stream)
            self._launched = _Launched(budget, absent, targets, arrays)

    def wait(self, timeout_s: float | None = None, *, copy: bool = True) -> Frame:
        """The launched frame. With `copy=False` its outputs are views, which the next launch overwrites."""
        with self._lock:
            space, launched, plan = self.workspace, self._launched, self._plan
            if launched is None:
                raise InputError("no frame is running; call launch first")
            with self._device.active():
                latency_ms = self._device.wait_frame(timeout_s)
                if latency_ms is None:
                    raise WaitTimeoutError(f"the frame did not end within {timeout_s} s")
                self._launched = None
                words, status = self._executor.route_words(self._results.words), self._results.status
                for name in launched.absent:
                    if space.routes.did_read(plan.inputs[name], words):
                        raise InputError(f"input '{name}' was left out, but a gate that reads it opened")
                if (failure := plan.failure(status)) is not None:
                    raise CheckError(failure)
                # Queued now, when the frame is known to be good, and done before the next one starts.
                for name, source in plan.state.items() if status == STATUS_CLEAN else ():
                    space.copy(plan.inputs[name], plan.outputs[source].tensor)
            outputs = self._results.outputs(launched.targets, copy)
            return Frame(outputs, space.routes.route(words), launched.budget, latency_ms, status == STATUS_CLEAN)

    def input_buffer(self, name: str) -> Array:
        """Pinned memory for an input. Fill it between frames and pass it as that input to save a copy."""
        return self._inputs.buffer(name)

    def reset(self) -> None:
        """Put the state back to its initial value."""
        with self._lock:
            space = self._idle_workspace()
            with self._device.active():
                space.load_constants([self._plan.inputs[name] for name in self._plan.state])

    def close(self) -> None:
        with self._lock:
            if self._space is not None:
                self._space.calls.clear()
                self._space = None
                del self._executor
                self._close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _idle_workspace(self) -> Workspace:
        if self._space is not None and self._launched is not None:
            raise InputError("a frame is already running; wait for it first")
        return self.workspace

    def _checked_budget(self, budget: float | None) -> float | None:
        if budget is None:
            return self.budgets[-1] if self.budgets else None
        if budget not in self.budgets:
            offered = f"choose {', '.join(map(str, self.budgets))}" if self.budgets else "this model has no budgets"
            raise InputError(f"budget {str(budget).removesuffix('.0')} is not offered; {offered}")
        return self.budgets[self.budgets.index(budget)]


def _stream_handle(space: Workspace, stream: Any) -> int:
    if space.device.kind != "cuda":
        raise InputError("a stream was given, but this runtime is on the CPU")
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    # The names that torch, CuPy and PyCUDA use.
    handle = next((getattr(stream, name) for name in ("cuda_stream", "ptr", "handle") if hasattr(stream, name)), stream)
    if not hasattr(handle, "__int__"):
        raise InputError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    return int(handle)


def load(
    path: str | os.PathLike[str],
    *,
    engine: str = "auto",
    dispatch: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    strict: bool = False,
    progress: Progress = silently,
) -> Runtime:
    """Open a bundle, build any engine that it lacks, and warm every branch.

    `print(runtime)` tells what `auto` chose and why. A choice made by name never falls back. `strict` never builds.
    """
    return Runtime(path, engine, dispatch, device, precision, strict, progress)
