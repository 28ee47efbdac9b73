"""Emits a loop: as a Loop item where every trip has the same shapes, and otherwise trip by trip."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgerun.compiler.builder import Builder, Scope
from edgerun.compiler.program import Loop, Value
from edgerun.compiler.rewrites.sequences import stack
from edgerun.compiler.rewrites.table import Call, emit
from edgerun.errors import ExportError
from edgerun.plan import MAX_LOOP_TRIPS, STATUS_CLEAN

MAX_UNROLLED_TRIPS = 1024
_FIXED_BUFFER = "carry a buffer of a fixed size instead"


@dataclass(frozen=True)
class LoopSource:
    """`step(trip, carries)` emits one trip. It returns whether to go on, the carries, and a row for each stack."""

    name: str
    limit: Value | None
    go: Value | None
    initial: Sequence[Any]
    step: Callable[[Value, Sequence[Any]], Sequence[Any]]
    declared_trips: int | None = None  # where the model states the length of its stacks


def emit_loop(build: Builder, source: LoopSource) -> list[Any]:
    """The last carries, and then the stacks."""
    try:
        return _rolled(build, source)
    except ExportError:
        # A shape may depend on the trip's number alone, which is a constant once the trips are written out.
        if (outputs := _unrolled(build, source)) is None:
            raise
        return outputs


def scan(
    build: Builder,
    name: str,
    initial: Sequence[Value],
    scanned: Sequence[Value],
    step: Callable[[list[Value], list[Value]], Sequence[Value]],
    read_backwards: Sequence[int],
    written_backwards: Sequence[int],
) -> list[Value]:
    """A loop over the first axis of `scanned`. `step(carries, rows)` returns the carries and then its own rows."""
    length = scanned[0].shape[0]
    backwards = build.constant(np.arange(length)[::-1])

    def flipped(values: Sequence[Value], flags: Sequence[int]) -> list[Value]:
        pairs = itertools.zip_longest(values, flags)
        return [_gather(build, value, backwards) if flag else value for value, flag in pairs]

    ordered = flipped(scanned, read_backwards)

    def trip_step(trip: Value, carries: Sequence[Value]) -> list[Value]:
        return [build.constant(True), *step(list(carries), [_gather(build, value, trip) for value in ordered])]

    outputs = emit_loop(build, LoopSource(name, build.constant(length, "int64"), None, initial, trip_step))
    return [*outputs[: len(initial)], *flipped(outputs[len(initial) :], written_backwards)]


def _gather(build: Builder, data: Value, indices: Value) -> Value:
    rows: Value = emit(build, Call("Gather", [data, indices]))[0]
    return rows


def _rolled(build: Builder, source: LoopSource) -> list[Value]:
    name, carry_count = source.name, len(source.initial)
    if any(isinstance(start, list) for start in source.initial):
        raise ExportError(f"loop '{name}' carries a sequence over trips that depend on the data; {_FIXED_BUFFER}")
    true, zero = build.constant(True), build.constant(0, "int64")
    go = build.reshape(source.go, ()) if source.go else true
    limit = build.reshape(source.limit, ()) if source.limit else None
    fixed_limit = max(limit.constant.item(), 0) if limit and limit.constant is not None else None
    max_trips = MAX_LOOP_TRIPS if fixed_limit is None else min(fixed_limit, MAX_LOOP_TRIPS)
    if limit and fixed_limit is None:
        go = build.op("And", go, build.op("Less", zero, limit))
    starts = [go, zero, build.constant(STATUS_CLEAN, "int32"), *source.initial]
    carries = [start.like() for start in starts]
    _, trip, status, *carried = carries

    with build.inside(Scope()) as scope:
        trip.bounds = (0, max(max_trips - 1, 0))
        go_on, *results = source.step(trip, carried)
        go_on, following_trip = build.reshape(go_on, ()), build.op("Add", trip, build.constant(1, "int64"))
        if limit and fixed_limit is None:
            go_on = build.op("And", go_on, build.op("Less", following_trip, limit))
        counted = max_trips == fixed_limit and go is true and go_on is true
        rows = fixed_limit if counted else source.declared_trips
        for position, row in enumerate(results[carry_count:], carry_count):
            if not rows or rows > MAX_LOOP_TRIPS:
                raise ExportError(
                    f"loop '{name}' stacks an output over a number of trips that depends on the data; {_FIXED_BUFFER}"
                )
            starts.append(build.expand(build.constant(0, row.dtype), (rows, *row.shape)))
            carries.append(starts[-1].like())
            where = build.op("Equal", build.constant(np.arange(rows).reshape(-1, *[1] * len(row.shape))), trip)
            results[position] = emit(build, Call("Where", [where, row, carries[-1]]))[0]
        checked = bool(scope.statuses)
        scope.statuses.append(status)
        scope.block.results = [go_on, following_trip, build.status(), *results]

    for start, result in zip(starts, scope.block.results, strict=True):
        if start.tensor != result.tensor:
            raise ExportError(
                f"a carry of loop '{name}' changes from {start.tensor} to {result.tensor}; {_FIXED_BUFFER}"
            )
    outputs = [start.like() for start in starts]
    build.scope.block.items.append(Loop(name, max_trips, starts, carries, scope.block, outputs))
    if checked:
        build.scope.statuses.append(outputs[2])
    if max_trips != fixed_limit:
        build.check(build.op("Not", outputs[0]), f"loop '{name}' passed the limit of {MAX_LOOP_TRIPS} trips")
    if len(results) > carry_count and not counted:
        filled = build.op("Equal", outputs[1], build.constant(rows, "int64"))
        build.check(filled, f"loop '{name}' did not make the {rows} trips that its stacked output declares")
    return outputs[3:]


def _unrolled(build: Builder, source: LoopSource) -> list[Any] | None:
    """None where the data decides the number of trips, or there are too many."""
    go, carries, rows = source.go or build.constant(True), list(source.initial), []
    if source.limit and source.limit.constant is None:
        return None
    limit = source.limit.constant.item() if source.limit and source.limit.constant is not None else np.inf
    for trip in itertools.count():
        if trip >= limit or (go.constant is not None and not go.constant.item()):
            break
        if go.constant is None or trip == MAX_UNROLLED_TRIPS:
            return None
        go, *results = source.step(build.constant(trip, "int64"), carries)
        carries = results[: len(carries)]
        rows.append(results[len(carries) :])
    if not rows:
        return None
    return [*carries, *(stack(build, column) for column in zip(*rows, strict=True))]
