"""Lowers the plan to the nodes and edges of one CUDA graph, with as few kernels between the stages as it can."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from edgerun.devices import kernels
from edgerun.devices.graph_nodes import (
    Action,
    Conditional,
    CopyAndSet,
    IfSetting,
    Node,
    SetCondition,
    SmallCopy,
    StageGraph,
)
from edgerun.memory import SMALL_COPY_BYTES
from edgerun.plan import Copy, If, Run, Step, While, walk, writes
from edgerun.runtime.workspace import Workspace

After = tuple[int, ...]
_MOST_COPIES = 64  # in one kernel, whose eight warps take them in turns


def lower(space: Workspace, guard_address: int | None) -> tuple[Node, ...]:
    """The frame's graph: the schedule's edges between top-level steps, and a chain inside each."""
    plan, graph = space.plan, _Graph(space, guard_address)
    cleared = graph.add(kernels.fill(space.words_address, space.words_bytes), ())
    if guard_address is not None:
        # One chain: the guard must know what is still to come, which lanes would leave to chance.
        start, end = (kernels.stamp_clock(space.stamps_address + offset) for offset in (0, 8))
        graph.add(end, graph.add_chain(plan.frame_steps, graph.add(start, cleared)))
        return tuple(graph.nodes)
    ends: dict[int, After] = {}
    for position, step in enumerate(plan.frame_steps, plan.setup_step_count):
        after = sorted({node for earlier in space.schedule.waits_for[position] for node in ends.get(earlier, ())})
        previous = plan.steps[position - 1]
        ends[position] = graph.add_step(step, previous, tuple(after) or cleared, space.schedule.lanes[position])
    return tuple(graph.nodes)


class _Graph:
    """The nodes of the frame, or of one body."""

    def __init__(self, space: Workspace, guard_address: int | None) -> None:
        self.nodes: list[Node] = []
        self._space, self._guard_address = space, guard_address
        self._ancestors: list[int] = []  # for each node, a bit mask of itself and all that it waits for
        self._batches: dict[int, int] = {}  # by lane, the last CopyAndSet
        self._last_batch: int | None = None
        self._writers: dict[str | int, int] = {}  # by tensor or by a route word's address, the last node to write it

    def add(self, action: Action, after: After) -> After:
        self._ancestors.append(reduce(or_, (self._ancestors[node] for node in after), 1 << len(self.nodes)))
        self.nodes.append(Node(action, after))
        return (len(self.nodes) - 1,)

    def add_chain(self, steps: Sequence[Step], after: After) -> After:
        for position, step in enumerate(steps):
            after = self.add_step(step, steps[position - 1], after, lane=0)
        return after

    def add_step(self, step: Step, previous: Step, after: After, lane: int) -> After:
        """Returns what later steps wait for."""
        if isinstance(step, Run):
            end = self.add(StageGraph(step.name), after)
        elif isinstance(step, Copy):
            end = self._add_copy(step, after, lane)
        elif isinstance(step, If):
            after = self._add_setting(step, previous, after, lane)
            end = self.add(Conditional(self._space.routes.count_word(step), False, self._body(step)), after)
        else:
            enter = self._set_while(step, entering=True)
            end = self.add(Conditional(enter.condition, True, self._body(step)), self.add(enter, after))
        for inner in walk([step]):
            self._writers.update(dict.fromkeys(writes(inner), end[0]))
            if inner is not step and isinstance(inner, If) and inner.kind == "arm":
                self._writers[self._choice(inner)] = end[0]
        return end

    def _body(self, step: If | While) -> tuple[Node, ...]:
        body = _Graph(self._space, self._guard_address)
        end = body.add_chain(step.body, ())
        if isinstance(step, While):
            body.add(self._set_while(step, entering=False), end)
        elif not end:  # an empty body can hang drivers before 12.8
            body.add(kernels.fill(self._space.words_address, 0), ())
        return tuple(body.nodes)

    def _add_copy(self, step: Copy, after: After, lane: int) -> After:
        copy = SmallCopy(*self._space.copy_arguments(step))
        if copy.size_bytes > SMALL_COPY_BYTES:
            return self.add(kernels.copy(*copy), after)
        return self._add_job(CopyAndSet(copies=(copy,)), after, lane)

    def _add_setting(self, step: If, previous: Step, after: After, lane: int) -> After:
        """Returns what the IF node waits for."""
        space, routes = self._space, self._space.routes
        condition, predicate = routes.count_word(step), space.address(step.predicate) + step.index
        runs, follows_guard = space.word_address(condition), self._guard_address is not None and step.optional
        if self._guard_address is not None and step.guarded:
            cut = space.word_address(routes.extra_word(step))
            latest = self._guard_address + 8 * routes.guard_position(step)
            return self.add(SetCondition(condition, "set_guarded_if", (predicate, runs, cut, latest)), after)
        if follows_guard:
            assert isinstance(previous, If)
            predicate = space.word_address(routes.count_word(previous))  # 0 or 1, little-endian
        choice = self._choice(step) if step.kind == "arm" else 0
        job = CopyAndSet(settings=(IfSetting(condition, predicate, step.kind != "else", runs, choice, step.label),))
        # An earlier kernel of this lane can set it, if the predicate is known by then.
        if (batch := self._batches.get(lane)) is not None and not follows_guard:
            needed = tuple(self._writers[key] for key in (step.predicate, choice) if key in self._writers)
            if self._follows(batch, needed) and self._joins(batch, job):
                return after
        return self._add_job(job, after, lane)

    def _add_job(self, job: CopyAndSet, after: After, lane: int) -> After:
        batch = self._last_batch
        # Joining a kernel that also waits for other work would tie two lanes together.
        beside = batch is not None and (batch in after or after == self.nodes[batch].after)
        if batch is None or not (beside and self._follows(batch, after) and self._joins(batch, job)):
            (batch,) = self.add(job, after)
        self._batches[lane] = self._last_batch = batch
        return (batch,)

    def _joins(self, batch: int, job: CopyAndSet) -> bool:
        """Adds the job to that node, if it fits."""
        node = self.nodes[batch]
        assert isinstance(node.action, CopyAndSet)
        copies, settings = node.action.copies + job.copies, node.action.settings + job.settings
        if len(copies) > _MOST_COPIES or len(settings) > kernels.BLOCK_THREADS:
            return False
        if any(_interfere(new, old) for new in job.copies for old in node.action.copies):
            return False
        self.nodes[batch] = replace(node, action=CopyAndSet(copies, settings))
        return True

    def _follows(self, node: int, others: After) -> bool:
        """Whether each of `others` is `node` or ends before it."""
        return all(self._ancestors[node] >> other & 1 for other in others)

    def _choice(self, arm: If) -> int:
        return self._space.word_address(self._space.routes.extra_word(arm))

    def _set_while(self, step: While, entering: bool) -> SetCondition:
        space, condition = self._space, self._space.routes.count_word(step)
        runs, trips = space.word_address(condition), space.word_address(space.routes.extra_word(step))
        arguments = (space.address(step.predicate), entering, runs, trips, step.max_trips)
        return SetCondition(condition, "set_while", arguments)


def _interfere(first: SmallCopy, second: SmallCopy) -> bool:
    """By address, since tensors whose lives do not overlap share bytes."""
    pairs = ((first.target, second.target), (first.target, second.source), (first.source, second.target))
    return any(one < other + second.size_bytes and other < one + first.size_bytes for one, other in pairs)
