"""A large weight that several engines use becomes an input of each, so that the device holds it once."""

from collections import defaultdict
from collections.abc import Iterable

from edgerun.compiler.program import Op, Value
from edgerun.compiler.stage import StageGraph

_SMALLEST_SHARED_BYTES = 1 << 17
# The operands that lose little by being inputs. An engine lays a convolution's weights out anew, so they stay inside.
_PORTABLE_OPERANDS = {"Gather": (0,), "Gemm": (0, 1), "MatMul": (0, 1)}

Users = list[tuple[StageGraph, Op]]


def share_weights(stages: Iterable[StageGraph]) -> list[Value]:
    """Fill in each stage's `weights`, and return them all."""
    users: defaultdict[Value, Users] = defaultdict(list)
    fixed: set[Value] = set()
    for stage in stages:
        for op in stage.ops:
            for position, value in enumerate(op.inputs):
                if value and value.constant is not None and value.constant.nbytes >= _SMALLEST_SHARED_BYTES:
                    users[value].append((stage, op))
                    if value.dtype.kind != "f" or position not in _PORTABLE_OPERANDS.get(op.type, ()):
                        fixed.add(value)
    shared = []
    for weight, uses in users.items():
        holders = {stage for stage, _ in uses}
        if len(holders) > 1 and weight not in fixed:
            shared.append(weight)
            for stage in holders:
                stage.weights.append(weight)
    return shared


def settle_precision(stages: Iterable[StageGraph]) -> set[Value]:
    """The shared weights that are stored as FP16. All users of one agree, or each call would cast all of it."""
    users: defaultdict[Value, Users] = defaultdict(list)
    for stage in stages:
        for op in stage.ops:
            for weight in set(op.operands).intersection(stage.weights):
                users[weight].append((stage, op))
    halves = set()
    for weight, uses in users.items():
        # A lookup starts no FP16 by itself, but may follow the products that share its table.
        in_half = [op in stage.half_ops for stage, op in uses if op.type != "Gather"]
        if weight.dtype == "float32" and in_half and all(in_half):
            halves.add(weight)
        for stage, op in uses:
            if weight in halves:
                stage.half_ops.add(op)
                stage.half_ports.add(weight)
            else:
                stage.half_ops.discard(op)
    return halves
