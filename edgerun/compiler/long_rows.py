"""Regroups elementwise work on many short rows, such as points' coordinates, into long rows.

On the CPU a broadcast starts its loop anew for each row, which costs many times the arithmetic on three numbers.
"""

import math

import numpy as np

from edgerun.compiler.program import Op, Value
from edgerun.compiler.substitute import Rewriter

_ELEMENTWISE = frozenset(
    {"Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul"}
    | {"Or", "Sub", "Where"}
)
_LONGEST_SHORT_ROW = 4
_FEWEST_ROWS = 512
_ROWS_JOINED = 128


class LongRows(Rewriter):
    def rewritten(self, op: Op) -> Value | None:
        shape = op.outputs[0].shape
        if op.type not in _ELEMENTWISE or len(shape) < 2 or shape[-1] > _LONGEST_SHORT_ROW:
            return None
        width, rows = shape[-1], math.prod(shape[:-1])
        joined = math.gcd(rows, _ROWS_JOINED)
        repeated = [value for value in op.operands if value.size != rows * width]
        if rows < _FEWEST_ROWS or joined == 1 or not repeated or not all(map(_is_one_row, repeated)):
            return None
        if width > 1 and all(value.size == 1 for value in repeated):
            return None  # already one loop

        def regrouped(value: Value) -> Value:
            if value not in repeated:
                return self.build.reshape(value, (rows // joined, joined * width))
            if value.size == 1 or value.constant is None:
                return self.build.reshape(value, ())
            return self.build.constant(np.tile(value.constant.ravel(), joined))

        return self.build.reshape(self.build.op(op.type, *map(regrouped, op.operands), **op.attributes), shape)


def _is_one_row(value: Value) -> bool:
    return value.size == 1 or (value.constant is not None and value.size == value.shape[-1])
