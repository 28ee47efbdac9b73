"""A loaded bundle: one frame at a time, launched and then waited for."""

from __future__ import annotations

import numbers
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from edgerun.errors import EdgerunError, InputError
from edgerun.plan import Array, Tensor
from edgerun.runtime.frames import FrameRunner
from edgerun.runtime.guard import UNGUARDED
from edgerun.runtime.workspace import Workspace

if TYPE_CHECKING:
    from edgerun.power import Decision
    from edgerun.runtime.steering import Steering

_CLOCK_MISMATCH_NS = 60 * 10**9


@dataclass(frozen=True)
class Frame:
    outputs: dict[str, Any]
    route: dict[str, int]  # gate or loop -> times it ran; switch -> index; pruning -> bucket size
    budget: float | None
    latency_ms: float  # from the frame's arrival until its outputs were ready
    reason: str  # why the budget was no larger
    cut: tuple[str, ...]  # the gates that the deadline guard closed
    state_advanced: bool  # False where the next state was not finite, so that the old one stays


class Runtime:
    """Made by `edgerun.load`. Calls from several threads take turns."""

    def __init__(self, frames: FrameRunner, steering: Steering | None, reasons: list[str], cleanup: ExitStack) -> None:
        self._frames: FrameRunner | None = frames
        self._steering = steering
        cleanup.callback(frames.uploads.close)
        self._close = weakref.finalize(self, cleanup.close)
        self._lock = threading.RLock()
        self._running: tuple[float | None, str, Decision | None, int] = (None, "", None, 0)
        space = frames.space
        self.engine, self.precision = space.engine.name, space.engine.precision
        self.device, self.dispatch, self.reasons = space.device.name, frames.executor.name, reasons
        self.budgets = space.plan.budgets
        self.inputs: dict[str, Tensor] = frames.inputs.types
        self.outputs: dict[str, Tensor] = frames.results.types

    def __str__(self) -> str:
        choice = f"{self.engine}, {self.precision}, {self.dispatch} dispatch on {self.device}"
        return f"{choice} ({'; '.join(self.reasons)})" if self.reasons else choice

    @property
    def frames(self) -> FrameRunner:
        if self._frames is None:
            raise InputError("this runtime is closed")
        return self._frames

    @property
    def workspace(self) -> Workspace:
        return self.frames.space

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        budget: float | None = None,
        arrived_ns: int | None = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        copy: bool = True,
    ) -> Frame:
        """`launch`, then `wait`."""
        with self._lock:
            try:
                self.launch(inputs, budget=budget, arrived_ns=arrived_ns, out=out, stream=stream)
                return self.wait(copy=copy)
            except BaseException as error:
                # Such as Ctrl-C: the caller has no launch to wait for, so it must not stand in the next frame's way.
                if self._frames and not isinstance(error, EdgerunError):
                    self._frames.abandon()
                raise

    def launch(
        self,
        inputs: Mapping[str, Any],
        *,
        budget: float | None = None,
        arrived_ns: int | None = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> None:
        """Start a frame. Under graph dispatch this returns at once; under host dispatch it does the work.

        `inputs` holds host or device arrays. Without a `budget` the governor chooses, or the largest is used where
        no limit is set. `arrived_ns` is when the deadline began, on `time.monotonic_ns`; now by default. `out` names
        device arrays that receive outputs. The frame follows the work already in the CUDA `stream`, and later work
        there follows the frame.
        """
        with self._lock:
            frames, now_ns = self.frames, time.monotonic_ns()
            frames.require_idle()
            position = None if budget is None else budget_position(self.budgets, budget)
            arrived_ns = now_ns if arrived_ns is None else _checked_arrival(arrived_ns, now_ns)
            if self._steering:
                decision, guard = self._steering.decide(now_ns, arrived_ns, position)
                position, reason = decision.budget, str(decision.reason)
            else:
                decision, guard, reason = None, UNGUARDED, "largest" if position is None else "manual"
            budget = self.budgets[-1 if position is None else position] if self.budgets else None
            frames.launch(inputs, budget, guard, out, stream)
            self._running = (budget, reason, decision, arrived_ns)

    def wait(self, timeout_s: float | None = None, *, copy: bool = True) -> Frame:
        """The launched frame. With `copy=False` its outputs are views, which the next launch overwrites."""
        with self._lock:
            frames = self.frames
            finished, routes = frames.wait(timeout_s), frames.space.routes
            budget, reason, decision, arrived_ns = self._running
            route, cut = routes.route(finished.words), routes.cut(finished.words)
            waited_ms = (finished.launched_ns - arrived_ns) / 1e6
            if self._steering and decision:
                self._steering.observe(decision, finished, waited_ms, budget, route, cut)
            if finished.error:
                raise finished.error
            outputs = frames.results.outputs(finished.targets, copy)
            return Frame(outputs, route, budget, waited_ms + finished.latency_ms, reason, cut, finished.state_advanced)

    def upload(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Start sending a later frame's inputs to the GPU, even while a frame runs. Pass the result as its inputs.

        Your host arrays are free at once. Each value stands until that input is uploaded again.
        """
        with self._lock:
            frames = self.frames
            with frames.space.device.active():
                return frames.uploads.send(frames.inputs.checked_each(inputs))

    def input_buffer(self, name: str) -> Array:
        """Pinned memory for an input. Fill it between frames and pass it as that input to save a copy."""
        return self.frames.inputs.buffer(name)

    def reset(self) -> None:
        """Put the state back to its initial value."""
        with self._lock:
            self.frames.reset()

    def close(self) -> None:
        with self._lock:
            self._frames = self._steering = None
            self._close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def budget_position(budgets: tuple[float, ...], budget: float) -> int:
    if not isinstance(budget, numbers.Real) and not (hasattr(budget, "item") and getattr(budget, "ndim", 1) == 0):
        raise InputError(f"a budget is a number, not {budget!r}")
    if budget not in budgets:
        offered = f"choose {', '.join(map(str, budgets))}" if budgets else "this model has no budgets"
        raise InputError(f"budget {str(budget).removesuffix('.0')} is not offered; {offered}")
    return budgets.index(budget)


def _checked_arrival(arrived_ns: int, now_ns: int) -> int:
    if not isinstance(arrived_ns, numbers.Integral) or arrived_ns > now_ns + _CLOCK_MISMATCH_NS:
        raise InputError(
            f"arrived_ns must be an integer from time.monotonic_ns(), which is now {now_ns}, not {arrived_ns}"
        )
    return min(int(arrived_ns), now_ns)
