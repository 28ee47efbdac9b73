"""Spells two common patterns in the form that costs an engine least."""

from edgerun.compiler.program import Op, Value
from edgerun.compiler.substitute import Rewriter


class Simplifier(Rewriter):
    def rewritten(self, op: Op) -> Value | None:
        if op.type == "Transpose":
            return self._as_reshape(op)
        return self._as_division(op) if op.type == "Mul" else None

    def _as_reshape(self, transpose: Op) -> Value | None:
        """Moving axes of length one moves no data. That is every transposition of a single token's heads."""
        source = transpose.operands[0]
        moved = [axis for axis in transpose.permutation if source.shape[axis] > 1]
        if moved != sorted(moved) or source.made_by("DequantizeLinear"):
            return None
        return self.build.reshape(source, transpose.outputs[0].shape)

    def _as_division(self, product: Op) -> Value | None:
        """PyTorch's `x * rsqrt(y)`. ONNX Runtime fuses an RMS normalisation only if it divides."""
        for value, factor in (product.operands, product.operands[::-1]):
            if (reciprocal := factor.made_by("Reciprocal")) and reciprocal.operands[0].made_by("Sqrt"):
                return self.build.op("Div", value, reciprocal.operands[0])
        return None
