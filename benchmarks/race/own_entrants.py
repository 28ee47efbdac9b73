"""edgerun itself, and its own engines driven in two other ways: from the host, and with no decisions left."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import cast

import numpy as np

from benchmarks.race.terms import Arrays, CannotRun, Case, Entrant, Timed, Track
from edgerun import Runtime
from edgerun.backends.base import Call
from edgerun.devices.graph_nodes import Action, Conditional, CopyAndSet, Node, SetCondition
from edgerun.plan import Array, Copy, If, Run, Step, While, walk
from edgerun.runtime.frames import FrameRunner
from edgerun.runtime.graph_executor import GraphExecutor
from edgerun.runtime.guard import Guard
from edgerun.runtime.host_executor import HostExecutor
from edgerun.runtime.lowering import lower
from edgerun.runtime.workspace import Workspace


def staged(runtime: Runtime, frame: Arrays) -> dict[str, Array]:
    """The frame, in the runtime's own input buffers. Each frame starts from the initial state, as the peers' do."""
    runtime.reset()
    buffers = {name: runtime.input_buffer(name) for name in frame}
    views = {name: buffer[: len(frame[name])] if buffer.ndim else buffer for name, buffer in buffers.items()}
    for name, view in views.items():
        np.copyto(view, frame[name])
    return views


def edgerun_entrant(track: Track, runtime: Runtime | None = None) -> Entrant:
    runtime = runtime or track.runtime

    def prepare(case: Case) -> Timed:
        inputs = staged(runtime, track.workload.frames[case.frame])
        return lambda: runtime.run(inputs, budget=case.budget).outputs

    return prepare


def route_words(track: Track, case: Case, frames: FrameRunner | None = None) -> list[int]:
    frames = frames or track.runtime.frames
    frames.reset()
    frames.launch(track.workload.frames[case.frame], case.budget)
    return list(frames.wait().words)


def host_runtime(space: Workspace, calls: Mapping[str, Call]) -> Runtime:
    """Host dispatch over the same arena and engines, with `calls` in place of the stages' own."""
    space = copy.copy(space)
    space.calls = dict(calls)
    with space.device.active():
        return Runtime(FrameRunner(space, HostExecutor(space, guarded=False)), None, [], ExitStack())


def host_dispatch(track: Track) -> Entrant:
    """As written by hand with care: one CUDA graph a stage, and each predicate read on the host."""
    space, executor = track.runtime.workspace, track.runtime.frames.executor
    if executor.name == "host":
        raise CannotRun("edgerun itself dispatches from the host here")
    with space.device.active():
        calls = {run.name: executor.stage_call(run) for run in walk(space.plan.steps) if isinstance(run, Run)}
    return edgerun_entrant(track, host_runtime(space, calls))


class _KnownRoute:
    """An executor that is told the route beforehand."""

    name = "static"
    words: list[int]
    call: Call

    def launch(self, guard: Guard) -> None:
        self.call()

    def route_words(self, header: Array) -> list[int]:
        return self.words


class _Recorder(HostExecutor):
    """Notes how often each body ran on each visit, which a frame's totals do not tell inside a loop."""

    def __init__(self, space: Workspace) -> None:
        self.visits: list[tuple[int, int]] = []  # a body's word, and its runs
        super().__init__(space, guarded=False)

    def _if(self, step: If, previous: Step) -> Call:
        return self._noted(step, super()._if(step, previous))

    def _while(self, step: While) -> Call:
        return self._noted(step, super()._while(step))

    def _noted(self, step: If | While, call: Call) -> Call:
        word = self._workspace.routes.count_word(step)

        def noted() -> None:
            before = self._words[word]
            call()
            self.visits.append((word, self._words[word] - before))

        return noted


class _Turns:
    """Gives back each body's runs, visit by visit."""

    def __init__(self, visits: Sequence[tuple[int, int]]) -> None:
        self._runs: defaultdict[int, deque[int]] = defaultdict(deque)
        for word, runs in visits:
            self._runs[word].append(runs)

    def take(self, word: int) -> range:
        return range(self._runs[word].popleft())


def static_route(track: Track) -> Entrant:
    """The limit of any dispatch: only the steps that the frame takes, as one static graph on a GPU."""
    space, executor, known = track.runtime.workspace, track.runtime.frames.executor, _KnownRoute()
    with space.device.active():
        recorder = _Recorder(space)
    words_of, visits_of, frames = {}, {}, FrameRunner(space, recorder)
    for case in track.workload.cases:
        recorder.visits.clear()
        words_of[case], visits_of[case] = route_words(track, case, frames), tuple(recorder.visits)

    def compiled(visits: Sequence[tuple[int, int]]) -> Call:
        if isinstance(executor, GraphExecutor):
            nodes: list[Node] = []
            _inline(lower(space, None), _Turns(visits), (), nodes)
            with space.device.active():
                return executor._instantiate(nodes)
        calls = list(_calls_taken(space, space.plan.frame_steps, _Turns(visits)))

        def run_all() -> None:
            for call in calls:
                call()

        return run_all

    routes = {visits: compiled(visits) for visits in set(visits_of.values())}
    runtime = Runtime(FrameRunner(space, cast(HostExecutor, known)), None, [], ExitStack())
    entrant = edgerun_entrant(track, runtime)

    def prepare(case: Case) -> Timed:
        known.words, known.call = words_of[case], routes[visits_of[case]]
        return entrant(case)

    return prepare


def _calls_taken(space: Workspace, steps: Sequence[Step], turns: _Turns) -> Iterator[Call]:
    for step in steps:
        if isinstance(step, Run):
            yield space.calls[step.name]
        elif isinstance(step, Copy):
            yield partial(space.device.copy, *space.copy_arguments(step))
        else:
            word = space.routes.count_word(step)
            for _ in turns.take(word):
                yield from _calls_taken(space, step.body, turns)


def without_conditions(action: Action) -> Action | None:
    if isinstance(action, CopyAndSet):
        return CopyAndSet(action.copies) if action.copies else None
    return None if isinstance(action, SetCondition) else action


def _inline(nodes: Sequence[Node], turns: _Turns, before: tuple[int, ...], static: list[Node]) -> tuple[int, ...]:
    """Append the nodes that ran to `static`, with their edges. Returns those that later work must wait for."""
    ends: list[tuple[int, ...]] = []

    def joined(positions: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted({end for position in positions for end in ends[position]})) or before

    for node in nodes:
        after = joined(node.after)
        if isinstance(node.action, Conditional):
            for _ in turns.take(node.action.condition):
                after = _inline(node.action.body, turns, after, static)
        elif action := without_conditions(node.action):
            static.append(Node(action, after))
            after = (len(static) - 1,)
        ends.append(after)
    awaited = {position for node in nodes for position in node.after}
    return joined([position for position in range(len(nodes)) if position not in awaited])
