"""Finds a loop's writes of a few rows into a large carry, such as a key/value cache, and gives them to a kernel.

An engine's outputs never overlap its inputs, so inside one the whole table would be copied on every trip.
"""

import math

import numpy as np

from edgerun.compiler.program import Branch, Loop, Op, Value
from edgerun.compiler.substitute import Rewriter

# A copy of less costs less than the two more launches.
_SMALLEST_TABLE_BYTES = 1024
_LARGEST_WRITTEN_SHARE = 0.5
_ITEM_BYTES = (2, 4, 8)


class InPlaceWrites(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._carried: set[Value] = set()

    def visit_control(self, item: Branch | Loop) -> None:
        if isinstance(item, Loop):
            self._carried.update(item.carries)
        super().visit_control(item)
        if isinstance(item, Branch):
            for output, *sides in zip(item.outputs, item.taken.results, item.skipped.results, strict=True):
                if any(side.storage in self._carried for side in sides):
                    self._carried.add(output)

    def rewritten(self, last: Op) -> Value | None:
        """`last` is a scatter, or the transposition that PyTorch puts after one along a later axis."""
        scatter = last.operands[0].producer if last.type == "Transpose" else last
        if scatter is None or scatter.type != "ScatterND" or scatter.attributes:
            return None
        table, indices, updates = scatter.operands
        order = list(range(len(table.shape)))
        if scatter is not last:
            first = table.made_by("Transpose")
            if first is None or last.permutation != np.argsort(first.permutation).tolist():
                return None
            table, order = first.operands[0], first.permutation
        indexed, others = order[: indices.shape[-1]], order[indices.shape[-1] :]
        if not (table.storage in self._carried and _is_worthwhile(table, updates) and others == sorted(others)):
            return None
        written = self._write(table, indexed, indices, updates)
        self._carried.add(written.storage)
        return written

    def _write(self, table: Value, indexed: list[int], indices: Value, updates: Value) -> Value:
        """In the kernel's form, on a matrix whose rows are the axes after the last that is indexed."""
        build, leading = self.build, table.shape[: max(indexed) + 1]
        row_count = math.prod(leading)
        strides = [math.prod(leading[axis + 1 :]) for axis in indexed]
        rows = build.reshape(build.cast(indices, "int64"), (indices.size // len(indexed), len(indexed)))
        if strides != [1]:
            rows = build.op("Mul", rows, build.constant(strides, "int64"))
        if len(indexed) > 1:
            rows = build.op("ReduceSum", rows, build.constant([1], "int64"))
        at_zero = tuple(0 if axis in indexed else slice(None) for axis in range(len(leading)))
        offsets = np.arange(row_count).reshape(leading)[at_zero].reshape(-1)
        if offsets.size > 1:
            rows = build.op("Add", rows, build.constant(offsets, "int64"))
        width = table.size // row_count
        written = build.op(
            "ScatterND",
            build.reshape(table, (row_count, width)),
            build.reshape(rows, (rows.size, 1)),
            build.reshape(updates, (rows.size, width)),
            reduction="none",
        )
        return build.reshape(written, table.shape)


def _is_worthwhile(table: Value, updates: Value) -> bool:
    return (
        table.dtype.itemsize in _ITEM_BYTES
        and table.tensor.size_bytes() >= _SMALLEST_TABLE_BYTES
        and 0 < updates.size <= _LARGEST_WRITTEN_SHARE * table.size
    )
