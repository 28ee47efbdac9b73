"""Removes a Copy by giving its two tensors one home, wherever their lives do not overlap."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from edgerun.plan import Copy, If, Run, Step, While, reads, walk, writes

UNDEFINED = ""  # a Copy from here moves nothing; it marks where its target's life begins


def coalesce(
    steps: Sequence[Step], results: Collection[str], read_only: Collection[str], preferred: Sequence[Copy]
) -> tuple[tuple[Step, ...], Callable[[str], str]]:
    """The steps without their needless copies, and each tensor's new name."""
    conflicts: defaultdict[str, set[str]] = defaultdict(set)
    _live_before(steps, set(results), conflicts)
    parents: dict[str, str] = {}

    def home(tensor: str) -> str:
        while tensor in parents:
            tensor = parents[tensor]
        return tensor

    for copy in [*preferred, *(step for step in walk(steps) if isinstance(step, Copy))]:
        source, target = home(copy.source), home(copy.target)
        if source in (UNDEFINED, target) or source in read_only or target in conflicts[source]:
            continue
        parents[target] = source
        for other in conflicts.pop(target, set()):
            conflicts[source].add(other)
            conflicts[other].add(source)
    return _renamed(steps, home), home


def _live_before(steps: Sequence[Step], live: set[str], conflicts: defaultdict[str, set[str]]) -> set[str]:
    for step in reversed(steps):
        if isinstance(step, If):
            live = live | _live_before(step.body, live, conflicts)
        elif isinstance(step, While):
            live = live | {step.predicate}
            while not (at_trip_start := _live_before(step.body, live, conflicts)) <= live:
                live = live | at_trip_start
        else:
            # An engine's inputs and outputs never overlap, but a copy's two ends may be the same.
            others = live | {*step.inputs, *step.outputs} if isinstance(step, Run) else live - {step.source}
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
