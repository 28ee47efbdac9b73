"""The mechanics of one frame at a given budget: copies in, one launch, copies out, and then the state."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from edgerun import memory
from edgerun.devices import upload
from edgerun.devices.arrays import DeviceArray
from edgerun.errors import CheckError, EdgerunError, InputError, WaitTimeoutError
from edgerun.plan import STATUS_CLEAN
from edgerun.runtime.guard import UNGUARDED, Guard
from edgerun.runtime.inputs import Inputs
from edgerun.runtime.loading import Executor
from edgerun.runtime.results import Results
from edgerun.runtime.uploads import Uploads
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
        self._abandoned = False
        plan = space.plan
        self._state_copies = memory.joined_copies(map(space.copy_arguments, plan.state_copies))
        self._owes_state = False
        # In memory, since an export may replace the bundle's files while this runs.
        self._initial_state = {
            tensor: space.engine.bundle.array(plan.constants[tensor], plan.tensors[tensor])
            for tensor in (copy.target for copy in plan.state_copies)
        }
        with space.device.active():
            self.inputs, self.results, self.uploads = Inputs(space), Results(space), Uploads(space)

    def require_idle(self) -> None:
        if self._abandoned:
            with self.space.device.active():
                self.space.device.synchronize()
            self._launched, self._abandoned = None, False
        if self._launched is not None:
            raise InputError("a frame is already running; wait for it first")

    def abandon(self) -> None:
        """Nobody will wait for the running frame. It leaves the state as it was, and the next launch follows it."""
        self._abandoned = True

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
            if self._owes_state:
                self._advance_state()
            device.begin_frame()
            arrays, targets = self.inputs.checked(inputs), self.results.checked(out) if out else {}
            if stream is not None:
                stream = _stream_handle(space, stream)
                space.engine.gpu.order_streams(stream, space.engine.gpu.stream)
            space.setup.expect(arrays)
            absent = self.inputs.write(arrays, budget)
            self.uploads.inputs_queued()
            if self.observer:
                self.observer.inputs_queued()
            space.setup.refresh(arrays)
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
        if launched is None or self._abandoned:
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
            if advances:
                self._advance_state()
        return Finished(launched.launched_ns, latency_ms, words, launched.targets, advances, error)

    def _advance_state(self) -> None:
        # All of it or none: after an interrupt between two copies, the next launch makes them again.
        self._owes_state = True
        for arguments in self._state_copies:
            self.space.device.copy(*arguments)
        self._owes_state = False

    def reset(self) -> None:
        self.require_idle()
        self._owes_state = False
        with self.space.device.active():
            for tensor, array in self._initial_state.items():
                upload(self.space.device, self.space.address(tensor), array)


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
