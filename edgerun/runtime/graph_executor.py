"""Lowers the plan to one CUDA graph whose conditions are set on the GPU. A frame is one launch."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from edgerun.backends.base import Call
from edgerun.devices import kernels
from edgerun.devices.graph_nodes import Action, Conditional, Node, SetCondition, StageGraph
from edgerun.errors import CaptureError
from edgerun.plan import Array, Copy, If, Run, Step, While
from edgerun.runtime.guard import DeviceGuard, Guard
from edgerun.runtime.workspace import STAMPS_BYTES, WORD_BYTES, Workspace


class GraphExecutor:
    name = "graph"

    def __init__(self, workspace: Workspace, guarded: bool) -> None:
        engine = workspace.engine
        if workspace.device.kind != "cuda":
            raise CaptureError("a CUDA graph needs a GPU")
        if not engine.can_record:
            raise CaptureError(f"{engine.name} cannot be captured")
        from edgerun.devices import cuda_graph

        cuda_graph.require_conditional_nodes(engine.gpu)
        self._instantiate = partial(cuda_graph.instantiate, engine.gpu, stage_graphs=workspace.record_stages())
        self._guard = DeviceGuard(workspace) if guarded else None
        self._launch = self._instantiate(lower(workspace, self._guard.address if self._guard else None))
        self._words_bytes = workspace.routes.word_count * WORD_BYTES

    def stage_call(self, run: Run) -> Call:
        """One stage as the frame's graph runs it, for timing."""
        return self._instantiate([Node(StageGraph(run.name), ())])

    def launch(self, guard: Guard) -> None:
        if self._guard:
            self._guard.upload(guard)
        self._launch()

    def route_words(self, header: Array) -> list[int]:
        """`header` is the frame's words and clock stamps, as downloaded."""
        if self._guard:
            self._guard.follow_clock(*header[-STAMPS_BYTES:].view(np.int64).tolist())
        words: list[int] = header[: self._words_bytes].view(np.int32).tolist()
        return words


def lower(space: Workspace, guard_address: int | None) -> tuple[Node, ...]:
    """The frame's graph: the schedule's edges between top-level steps, and a chain inside each."""
    clear, steps = kernels.fill(space.words_address, space.words_bytes), space.plan.steps
    if guard_address is not None:
        # One chain: the guard must know what is still to come, which lanes would leave to chance.
        start, end = (kernels.stamp_clock(space.stamps_address + offset) for offset in (0, 8))
        return chain([clear, start, *_actions(space, steps, guard_address), end])
    nodes = [Node(clear, ())]
    ends: list[int] = []
    for step, waits_for in zip(steps, space.schedule.waits_for, strict=True):
        after = tuple(ends[position] for position in waits_for) or (0,)
        for action in _actions(space, [step], None):
            nodes.append(Node(action, after))
            after = (len(nodes) - 1,)
        ends.append(len(nodes) - 1)
    return tuple(nodes)


def _actions(space: Workspace, steps: Sequence[Step], guard_address: int | None) -> list[Action]:
    actions: list[Action] = []
    for position, step in enumerate(steps):
        if isinstance(step, Run):
            actions.append(StageGraph(step.name))
        elif isinstance(step, Copy):
            actions.append(
                kernels.copy(space.address(step.target), space.address(step.source), space.size_bytes(step.source))
            )
        elif isinstance(step, If):
            setter = _set_if(space, step, steps[position - 1], guard_address)
            # An empty body can hang drivers before 12.8.
            body = _actions(space, step.body, guard_address) or [kernels.fill(space.words_address, 0)]
            actions += [setter, Conditional(setter.condition, False, chain(body))]
        else:
            enter, again = _set_while(space, step, entering=True), _set_while(space, step, entering=False)
            actions += [
                enter,
                Conditional(enter.condition, True, chain([*_actions(space, step.body, guard_address), again])),
            ]
    return actions


def _set_if(space: Workspace, step: If, previous: Step, guard_address: int | None) -> SetCondition:
    routes, predicate = space.routes, space.address(step.predicate) + step.index
    condition = routes.count_word(step)
    runs = space.word_address(condition)
    if guard_address is not None and step.guarded:
        cut = space.word_address(routes.extra_word(step))
        return SetCondition(
            condition, "set_guarded_if", (predicate, runs, cut, guard_address + 8 * routes.guard_position(step))
        )
    if guard_address is not None and step.optional:
        assert isinstance(previous, If)
        predicate = space.word_address(routes.count_word(previous))  # 0 or 1, little-endian
    choice = space.word_address(routes.extra_word(step)) if step.kind == "arm" else 0
    return SetCondition(condition, "set_if", (predicate, step.kind != "else", runs, choice, step.label))


def _set_while(space: Workspace, step: While, entering: bool) -> SetCondition:
    condition = space.routes.count_word(step)
    runs, trips = space.word_address(condition), space.word_address(space.routes.extra_word(step))
    return SetCondition(condition, "set_while", (space.address(step.predicate), entering, runs, trips, step.max_trips))


def chain(actions: Sequence[Action]) -> tuple[Node, ...]:
    return tuple(Node(action, (position - 1,) if position else ()) for position, action in enumerate(actions))
