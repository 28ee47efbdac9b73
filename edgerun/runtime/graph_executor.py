"""Lowers the plan to one CUDA graph whose conditions are set on the GPU. A frame is one launch."""

from collections.abc import Sequence

import numpy as np

from edgerun.devices import kernels
from edgerun.devices.graph_nodes import Action, Conditional, Node, SetCondition, StageGraph
from edgerun.errors import CaptureError
from edgerun.plan import Array, Copy, If, Run, Step
from edgerun.runtime.workspace import Workspace


class GraphExecutor:
    name = "graph"

    def __init__(self, workspace: Workspace) -> None:
        engine = workspace.engine
        if workspace.device.kind != "cuda":
            raise CaptureError("a CUDA graph needs a GPU")
        if not engine.can_record:
            raise CaptureError(f"{engine.name} cannot be captured")
        from edgerun.devices import cuda_graph

        cuda_graph.require_conditional_nodes(engine.gpu)
        self.launch = cuda_graph.instantiate(engine.gpu, lower(workspace), workspace.warm(record=True))

    def route_words(self, downloaded: Array) -> list[int]:
        words: list[int] = downloaded.view(np.int32).tolist()
        return words


def lower(space: Workspace) -> tuple[Node, ...]:
    """The frame's graph: the schedule's edges between top-level steps, and a chain inside each."""
    nodes = [Node(kernels.fill(space.words_address, space.words_bytes), ())]
    ends: list[int] = []
    for step, waits_for in zip(space.plan.steps, space.schedule.waits_for, strict=True):
        after = tuple(ends[position] for position in waits_for) or (0,)
        for action in _actions(space, step):
            nodes.append(Node(action, after))
            after = (len(nodes) - 1,)
        ends.append(len(nodes) - 1)
    return tuple(nodes)


def _actions(space: Workspace, step: Step) -> list[Action]:
    if isinstance(step, Run):
        return [StageGraph(step.name)]
    if isinstance(step, Copy):
        return [kernels.copy(space.address(step.target), space.address(step.source), space.size_bytes(step.source))]
    routes, predicate = space.routes, space.address(step.predicate)
    condition = routes.count_word(step)
    runs = space.word_address(condition)
    body = [action for inner in step.body for action in _actions(space, inner)]
    if isinstance(step, If):
        choice = space.word_address(routes.extra_word(step)) if step.kind == "arm" else 0
        setter = SetCondition(
            condition, "set_if", (predicate + step.index, step.kind != "else", runs, choice, step.label)
        )
        # An empty body can hang drivers before 12.8.
        return [setter, Conditional(condition, False, _chain(body or [kernels.fill(runs, 0)]))]
    trips = space.word_address(routes.extra_word(step))
    enter, again = (
        SetCondition(condition, "set_while", (predicate, entering, runs, trips, step.max_trips)) for entering in (1, 0)
    )
    return [enter, Conditional(condition, True, _chain([*body, again]))]


def _chain(actions: Sequence[Action]) -> tuple[Node, ...]:
    return tuple(Node(action, (position - 1,) if position else ()) for position, action in enumerate(actions))
