"""Which values are probed on the examples, and whether what they reach fits FP16."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from edgerun.compiler.program import CONTRACTIONS, Op, Value
from edgerun.compiler.stage import StageGraph
from edgerun.plan import Array

LARGEST_PEAK = 2.0**13  # an eighth of FP16's range: real frames exceed the examples
SMALLEST_PEAK = 2.0**-10  # under this, most of a tensor is subnormal in FP16
_LARGEST_MASK = 2.0**15  # added to scores that fit, it stays finite
_LONGEST_SOFTMAX = 1 << 16  # FP16 holds an even share of so many to 0.2%
_VIEWS = frozenset({"Expand", "Identity", "Reshape", "Transpose"})  # they keep their operand's peak


def probes(stage: StageGraph) -> dict[Value, int | None]:
    """The floats to probe. With an axis, only the greatest along that axis counts."""
    computed = [
        value for op in stage.ops if op.type not in _VIEWS and not _is_short_softmax(op) for value in op.outputs
    ]
    axes = masked_scores(stage)
    return {value: axes.get(value) for value in stage.inputs + computed if value.dtype == "float32" and value.size}


def masked_scores(stage: StageGraph) -> dict[Value, int]:
    """The sums that only a softmax reads, and its axis. A score far under its row's greatest need not be exact."""
    reads = Counter([*stage.outputs, *(value for op in stage.ops for value in op.operands)])
    return {
        op.operands[0]: op.attributes.get("axis", -1)
        for op in stage.ops
        if op.type == "Softmax"
        and op.operands[0].made_by("Add")
        and op.operands[0] not in stage.inputs
        and reads[op.operands[0]] == 1
    }


def peak_between(least: float, greatest: float) -> float:
    """Minus infinity is a mask, which FP16 holds too. NaN hides the range, so it counts as too large."""
    return max(0.0 if end == -math.inf else math.inf if math.isnan(end) else abs(end) for end in (least, greatest))


def constant_fits(array: Array) -> bool:
    return _fits(_peak(array))


def out_of_range(stage: StageGraph, peaks: Mapping[Value, float]) -> set[Op]:
    """The operators that read or make a value which FP16 would spoil."""
    scores = masked_scores(stage)

    def spoils(op: Op, position: int, value: Value) -> bool:
        source = value
        while source not in peaks and source.producer and source.producer.type in _VIEWS:
            source = source.producer.operands[0]
        peak = peaks.get(source, 0.0) if source.constant is None else _peak(source.constant)
        if op.outputs[0] in scores or value in scores:
            return peak > (LARGEST_PEAK if value in scores else _LARGEST_MASK)
        # A tiny constant matters as a factor, not as a bias.
        may_be_tiny = value.constant is not None and not (op.type in {"Mul", *CONTRACTIONS} and position < 2)
        return not (_fits(peak) or (may_be_tiny and peak < SMALLEST_PEAK))

    return {op for op in stage.ops if any(spoils(op, *entry) for entry in enumerate([*op.operands, *op.outputs]))}


def _is_short_softmax(op: Op) -> bool:
    """Its values are small only because they are many, and FP32 would split an attention that engines fuse."""
    return op.type == "Softmax" and op.outputs[0].shape[op.attributes.get("axis", -1)] <= _LONGEST_SOFTMAX


def _fits(peak: float) -> bool:
    return peak == 0 or SMALLEST_PEAK <= peak <= LARGEST_PEAK


def _peak(array: Array) -> float:
    """Infinities are left out: FP16 has them too."""
    if array.dtype != "float32":
        return 0.0
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))
