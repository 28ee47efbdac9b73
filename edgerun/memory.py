"""Lanes and the arena: which steps may run side by side, and where each tensor lives. Pure functions of the plan."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from edgerun.plan import Plan, Precision, Run, Step, While, reads, walk, writes

ALIGNMENT_BYTES = 256  # TensorRT's rule for inputs and outputs
SCRATCH_ALIGNMENT_BYTES = 512
SMALL_COPY_BYTES = 4096  # copies up to this size share a kernel
MAX_LANES = 4  # each costs its own scratch


@dataclass(frozen=True)
class Schedule:
    """For each top-level step, its lane and the steps it waits for. A body runs in order, in its step's lane."""

    lanes: tuple[int, ...]
    waits_for: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Arena:
    offsets: dict[str, int]
    size_bytes: int


def align(size_bytes: int, alignment_bytes: int = ALIGNMENT_BYTES) -> int:
    return -(-size_bytes // alignment_bytes) * alignment_bytes


def schedule(plan: Plan) -> Schedule:
    last_writer: dict[str, int] = {}
    readers: defaultdict[str, set[int]] = defaultdict(set)
    lane_ends: list[int] = []
    lanes: list[int] = []
    waits_for: list[tuple[int, ...]] = []
    ancestors: list[int] = []  # bit masks over the top-level steps

    def ancestors_of(steps: Iterable[int]) -> int:
        mask = 0
        for step in steps:
            mask |= ancestors[step]
        return mask

    for position, step in enumerate(plan.steps):
        read = {tensor for inner in walk([step]) for tensor in reads(inner)}
        written = {tensor for inner in walk([step]) for tensor in writes(inner)}
        earlier = {last_writer[tensor] for tensor in read | written if tensor in last_writer}
        for tensor in written:
            earlier |= readers.pop(tensor, set())
            last_writer[tensor] = position
        for tensor in read - written:
            readers[tensor].add(position)

        behind = ancestors_of(earlier)
        free = [lane for lane, end in enumerate(lane_ends) if end in earlier or behind >> end & 1]
        if not free and len(lane_ends) < MAX_LANES:
            lane = len(lane_ends)
            lane_ends.append(position)
        else:
            lane = max(free, key=lane_ends.__getitem__) if free else lane_ends.index(min(lane_ends))
            earlier.add(lane_ends[lane])
            lane_ends[lane] = position
        implied = ancestors_of(earlier)
        lanes.append(lane)
        waits_for.append(tuple(sorted(other for other in earlier if not implied >> other & 1)))
        ancestors.append(implied | sum(1 << other for other in earlier))
    return Schedule(tuple(lanes), tuple(waits_for))


def lane_scratch_bytes(plan: Plan, order: Schedule, stage_scratch_bytes: Callable[[str], int]) -> list[int]:
    """Engines in one lane run one after another, so they share the largest scratch among them."""
    sizes = [0] * (max(order.lanes, default=0) + 1)
    for step, lane in zip(plan.steps, order.lanes, strict=True):
        for run in walk([step]):
            if isinstance(run, Run):
                sizes[lane] = max(sizes[lane], align(stage_scratch_bytes(run.stage), SCRATCH_ALIGNMENT_BYTES))
    return sizes


def staged_inputs(plan: Plan) -> list[str]:
    """Those that the host writes, in the arena's order. What a frame may leave out or cut short is at the ends."""
    names = [name for name in plan.inputs if name not in plan.state]
    return sorted(names, key=lambda name: (name in plan.row_counts, name not in plan.persistent))


def joined_copies(copies: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Copies of whole tensors, as target, source and bytes. Those that are neighbours at both ends become one."""
    joined: list[tuple[int, int, int]] = []
    for target, source, size_bytes in copies:
        if joined and target - joined[-1][0] == source - joined[-1][1] == (gap_bytes := align(joined[-1][2])):
            joined[-1] = (target - gap_bytes, source - gap_bytes, gap_bytes + size_bytes)
        else:
            joined.append((target, source, size_bytes))
    return joined


def plan_arena(plan: Plan, order: Schedule, precision: Precision) -> Arena:
    """Two tensors share bytes only if the schedule already puts every use of one before every use of the other."""
    sizes = {name: align(tensor.size_bytes(precision)) for name, tensor in plan.tensors.items()}
    offsets: dict[str, int] = {}
    start = 0
    # These outlive a frame. Each kind lies together, for one copy: to the host, from it, and into the state.
    results = [*([plan.status] if plan.status else []), *(copy.source for copy in plan.state_copies), *plan.results]
    inputs = [plan.inputs[name] for name in (*staged_inputs(plan), *plan.state)]
    for name in dict.fromkeys([*results, *inputs, *plan.kept_tensors]):
        offsets[name] = start
        start += sizes[name]

    used, finished_before = _lifetimes(plan, order)
    places: dict[tuple[int, int], _Place] = {}  # by start and end
    for name in sorted((name for name in used if name not in offsets), key=lambda name: -sizes[name]):
        offset, uses, unfinished = start, used[name], ~finished_before[name]
        for first, end in sorted(span for span, place in places.items() if place.is_busy(uses, unfinished)):
            if offset + sizes[name] <= first:
                break
            offset = max(offset, end)
        offsets[name] = offset
        place = places.setdefault((offset, offset + sizes[name]), _Place())
        place.all_uses |= uses
        place.tenants.append((uses, unfinished))
    return Arena(offsets, max([start, *(end for _, end in places)]))


class _Place:
    """The tensors that take turns in the same bytes. A long chain has many tensors and few places."""

    def __init__(self) -> None:
        self.all_uses = 0
        self.tenants: list[tuple[int, int]] = []

    def is_busy(self, uses: int, unfinished: int) -> bool:
        return bool(self.all_uses & unfinished) and any(
            other_uses & unfinished and uses & other_unfinished
            for other_uses, other_unfinished in reversed(self.tenants)
        )


def _lifetimes(plan: Plan, order: Schedule) -> tuple[dict[str, int], dict[str, int]]:
    """For each tensor, bit masks over all steps: those that use it, and those that end before its every use."""
    used: defaultdict[str, int] = defaultdict(int)
    finished_before: dict[str, int] = {}
    finished_after: list[int] = []  # for each top-level step
    count = 0

    def visit(step: Step, finished: int) -> tuple[int, set[str]]:
        nonlocal count
        mask = 1 << count
        count += 1
        touched = {*reads(step), *writes(step)}
        inside = walk([step]) if isinstance(step, While) else ()
        seen_earlier = {tensor for inner in inside for tensor in (*reads(inner), *writes(inner)) if tensor in used}
        for tensor in touched:
            used[tensor] |= mask
            finished_before[tensor] = finished_before.get(tensor, finished) & finished
        for inner in getattr(step, "body", ()):
            inner_mask, inner_touched = visit(inner, finished | mask)
            mask |= inner_mask
            touched |= inner_touched
        # What a loop takes from outside must survive every trip.
        for tensor in seen_earlier:
            used[tensor] |= mask
        return mask, touched

    for step, waits_for in zip(plan.steps, order.waits_for, strict=True):
        finished = reduce(or_, (finished_after[earlier] for earlier in waits_for), 0)
        finished_after.append(finished | visit(step, finished)[0])
    return used, finished_before
