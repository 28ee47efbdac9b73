"""Removes a Copy by giving its two tensors one home, wherever their lives do not overlap."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from edgerun.plan import Copy, If, Run, Step, While, reads, walk, writes

UNDEFINED = ""  # a Copy from here moves nothing; it marks where its target's life begins


def coalesce(
    steps: Sequence[Step],
    results: Collection[str],
    read_only: Collection[str],
    preferred: Sequence[Copy],
    in_place: Collection[str],
) -> tuple[tuple[Step, ...], Callable[[str], str]]:
    """The steps without their needless copies, and each tensor's new name.

    A stage of `in_place` starts by copying its first input to its output, which is needless in the same way.
    """
    conflicts: defaultdict[str, set[str]] = defaultdict(set)
    _live_before(steps, set(results), conflicts, in_place)
    parents: dict[str, str] = {}

    def home(tensor: str) -> str:
        while tensor in parents:
            tensor = parents[tensor]
        return tensor

    runs = [step for step in walk(steps) if isinstance(step, Run) and step.stage in in_place]
    tables = [Copy(run.inputs[0], run.outputs[0]) for run in runs]
    for copy in [*tables, *preferred, *(step for step in walk(steps) if isinstance(step, Copy))]:
        source, target = home(copy.source), home(copy.target)
        if source in (UNDEFINED, target) or source in read_only or target in conflicts[source]:
            continue
        parents[target] = source
        for other in conflicts.pop(target, set()):
            conflicts[source].add(other)
            conflicts[other].add(source)
    return _renamed(steps, home), home


def _live_before(
    steps: Sequence[Step], live: set[str], conflicts: defaultdict[str, set[str]], in_place: Collection[str]
) -> set[str]:
    for step in reversed(steps):
        if isinstance(step, If):
            live = live | _live_before(step.body, live, conflicts, in_place)
        elif isinstance(step, While):
            live = live | {step.predicate}
            while not (at_trip_start := _live_before(step.body, live, conflicts, in_place)) <= live:
                live = live | at_trip_start
        else:
            # An engine's inputs and outputs never overlap, but a copy's two ends may be the same.
            if isinstance(step, Copy):
                others = live - {step.source}
            else:
                others = live | {*step.inputs[step.stage in in_place :], *step.outputs}
            for written in writes(step):
                for other in others - {written}:
                    conflicts[written].add(other)
                    conflicts[other].add(written)
            live = live - set(writes(step))
        live = live | set(reads(step))
    return live


def _renamed(steps: Sequence[Step], home: Callable[[str], str]) -> tuple[Step, ...]:
    renamed: list[Step] = []
    for step in steps:
        if isinstance(step, Run):
            renamed.append(replace(step, inputs=tuple(map(home, step.inputs)), outputs=tuple(map(home, step.outputs))))
        elif not isinstance(step, Copy):
            renamed.append(replace(step, predicate=home(step.predicate), body=_renamed(step.body, home)))
        elif home(step.source) not in (UNDEFINED, home(step.target)):
            renamed.append(Copy(home(step.source), home(step.target)))
    return tuple(renamed)
