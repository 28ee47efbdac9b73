"""Finds where to split a stage, so that its result lands on its own input with no copy.

An engine's outputs may not overlap its inputs, so `h = layer(h)` in a gate or a loop writes a temporary and copies it
back. But a transformer's layer has stopped reading `h` before its last products, which as a second stage can write it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from edgerun.compiler.dead_code import sources
from edgerun.compiler.program import Op, Value
from edgerun.compiler.stage import StageGraph
from edgerun.plan import Copy, If, Run, Step, While, reads, walk

SMALLEST_SPARED_BYTES = 1 << 19  # a smaller copy costs less than one more engine
_MOST_PASSED_RESULTS = 2.25  # room for a residual, its normalised form and a few masks


def tail_ops(steps: Sequence[Step], graphs: Mapping[str, StageGraph]) -> set[Op]:
    """The operators to move into a second stage. `graphs` holds each Run's own stage, by the Run's name."""
    tails: set[Op] = set()
    for run, copy in _copies_back(steps):
        stage = graphs[run.name]
        result = stage.outputs[run.outputs.index(copy.source)]
        if result.tensor.size_bytes() >= SMALLEST_SPARED_BYTES:
            old = {value for value, tensor in zip(stage.inputs, run.inputs, strict=False) if tensor == copy.target}
            tails |= _cheapest_tail(stage, old, result)
    return tails


def _copies_back(steps: Sequence[Step]) -> Iterator[tuple[Run, Copy]]:
    """Each copy of a stage's output over a tensor that this stage was the last to read."""
    last_user: dict[str, Step] = {}
    for step in steps:
        if isinstance(step, Copy) and isinstance(run := last_user.get(step.target), Run) and step.source in run.outputs:
            yield run, step
        elif isinstance(step, If | While):
            yield from _copies_back(step.body)
        last_user.update({tensor: step for inner in walk([step]) for tensor in reads(inner)})


def _cheapest_tail(stage: StageGraph, old: set[Value], result: Value) -> set[Op]:
    """A product by a weight and all that follows from it, or nothing.

    Engines store such a product's operand anyway, so no fusion is lost. A convolution's is stored in the engine's own
    layout, and changing that would cost as much as the copy.
    """
    ops = [op for op in stage.ops if not op.floating]
    worked = _following([op for op in ops if op.multiply_adds], ops).made
    # To pass on `h` merely moved or scaled would be the same copy.
    barred = old | {value for op in ops for value in op.outputs if value not in worked and value.size >= result.size}
    best: set[Op] = set()
    least_bytes = _MOST_PASSED_RESULTS * result.tensor.size_bytes()
    for first in ops:
        if first.type in ("Gemm", "MatMul") and first.operands[1].constant is not None:
            tail = _following([first], ops)
            passed_bytes = sum(value.tensor.size_bytes() for value in tail.read.difference(tail.made, stage.inputs))
            if result in tail.made and tail.read.isdisjoint(barred) and passed_bytes <= least_bytes:
                best, least_bytes = tail.ops, passed_bytes
    return best


class _Part(NamedTuple):
    ops: set[Op]
    made: set[Value]
    read: set[Value]


def _following(starts: Sequence[Op], ops: Sequence[Op]) -> _Part:
    """`starts`, and those of `ops` that depend on them."""
    part = _Part(set(starts), set(), set())
    for op in ops:
        operands = sources(op.operands)
        if op in part.ops or not part.made.isdisjoint(operands):
            part.ops.add(op)
            part.made.update(op.outputs)
            part.read.update(operands)
    return part
