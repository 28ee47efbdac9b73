"""The mechanics of one frame at a given budget: copies in, one launch, copies out, and then the state."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from edgerun.devices.arrays import DeviceArray
from edgerun.errors import CheckError, EdgerunError, InputError, WaitTimeoutError
from edgerun.plan import STATUS_CLEAN
from edgerun.runtime.guard import UNGUARDED, Guard
from edgerun.runtime.inputs import Inputs
from edgerun.runtime.loading import Executor
from edgerun.runtime.results import Results
from edgerun.runtime.workspace import Workspace


class Finished(NamedTuple):
    launched_ns: int
    latency_ms: float  # from then until the outputs were ready
    words: list[int]
    targets: dict[str, DeviceArray]
    state_advanced: bool
    error: EdgerunError | None


class Observer(Protocol):
    """Follows each frame, for a benchmark. It is called with the device active."""

    def inputs_queued(self) -> None: ...

    def compute_queued(self) -> None: ...

    def frame_ended(self, latency_ms: float, words: list[int]) -> None: ...


class _Launched(NamedTuple):
    launched_ns: int
    absent: list[str]
    targets: dict[str, DeviceArray]
    held: object  # the caller's arrays, which the device may still be reading


class FrameRunner:
    def __init__(self, space: Workspace, executor: Executor) -> None:
        self.space, self.executor = space, executor
        self.observer: Observer | None = None
        self._launched: _Launched | None = None
        with space.device.active():
            self.inputs, self.results = Inputs(space), Results(space)

    def require_idle(self) -> None:
        if self._launched is not None:
            raise InputError("a frame is already running; wait for it first")

    def launch(
        self,
        inputs: Mapping[str, Any],
        budget: float | None,
        guard: Guard = UNGUARDED,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> None:
        space, device = self.space, self.space.device
        with device.active():
            launched_ns = time.monotonic_ns()
            device.begin_frame()
            arrays, targets = self.inputs.checked(inputs), self.results.checked(out) if out else {}
            if stream is not None:
                stream = _stream_handle(space, stream)
                space.engine.gpu.order_streams(stream, space.engine.gpu.stream)
            absent = self.inputs.write(arrays, budget)
            if self.observer:
                self.observer.inputs_queued()
            self.executor.launch(guard)
            if self.observer:
                self.observer.compute_queued()
            self.results.download(targets)
            device.end_frame()
            if stream is not None:
                space.engine.gpu.order_streams(space.engine.gpu.stream, stream)
        self._launched = _Launched(launched_ns, absent, targets, arrays)

    def wait(self, timeout_s: float | None = None) -> Finished:
        space, launched, plan = self.space, self._launched, self.space.plan
        if launched is None:
            raise InputError("no frame is running; call launch first")
        with space.device.active():
            latency_ms = space.device.wait_frame(timeout_s)
            if latency_ms is None:
                raise WaitTimeoutError(f"the frame did not end within {timeout_s} s")
            self._launched = None
            words, status = self.executor.route_words(self.results.header), self.results.status
            if self.observer:
                self.observer.frame_ended(latency_ms, words)
            failure = plan.failure(status)
            error: EdgerunError | None = None if failure is None else CheckError(failure)
            for name in launched.absent:
                if space.routes.did_read(plan.inputs[name], words):
                    error = InputError(f"input '{name}' was left out, but a gate that reads it opened")
            # Queued now, when the frame is known to be good, and done before the next one starts.
            advances = error is None and status == STATUS_CLEAN
            for name, source in plan.state.items() if advances else ():
                space.copy(plan.inputs[name], plan.outputs[source].tensor)
        return Finished(launched.launched_ns, latency_ms, words, launched.targets, advances, error)

    def reset(self) -> None:
        self.require_idle()
        plan = self.space.plan
        with self.space.device.active():
            self.space.load_constants([plan.inputs[name] for name in plan.state])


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
