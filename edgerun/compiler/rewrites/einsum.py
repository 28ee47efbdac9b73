"""Einsum as TensorRT takes it: two operands, small letters, a stated result, and no ellipsis, diagonal or broadcast."""

import string
from collections import Counter

import numpy as np

from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.rewrites.table import Call, rewrites

_ELLIPSIS = "..."


@rewrites("Einsum")
def _einsum(build: Builder, call: Call) -> list[Value]:
    terms, result = _named_axes(call.attributes["equation"], [len(value.shape) for value in call.inputs])
    extents: dict[str, int] = {}
    for term, value in zip(terms, call.inputs, strict=True):
        for axis, extent in zip(term, value.shape, strict=True):
            extents[axis] = max(extents.get(axis, 0), extent)
    (value, term), *rest = (_plain(build, *pair, extents) for pair in zip(call.inputs, terms, strict=True))
    for position, (other, other_term) in enumerate(rest, 1):
        needed = result + "".join(later for _, later in rest[position:])
        kept = "".join(axis for axis in dict.fromkeys(needed) if axis in term + other_term)
        if term and other_term:
            value, term = build.op(call.type, value, other, equation=f"{term},{other_term}->{kept}"), kept
        else:
            value, term = build.op("Mul", value, other), term + other_term
    return [value if term == result else build.op(call.type, value, equation=f"{term}->{result}")]


def _named_axes(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Each operand's axes and the result's, one small letter an axis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace(_ELLIPSIS, "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        result = _ELLIPSIS + "".join(sorted(axis for axis, count in counts.items() if count == 1))
    batch = string.digits[: max(hidden)]
    terms = [term.replace(_ELLIPSIS, batch[len(batch) - count :]) for term, count in zip(terms, hidden, strict=True)]
    axes = "".join(dict.fromkeys("".join(terms)))
    letters = str.maketrans(axes, string.ascii_lowercase[: len(axes)])
    return [term.translate(letters) for term in terms], result.replace(_ELLIPSIS, batch).translate(letters)


def _plain(build: Builder, value: Value, term: str, extents: dict[str, int]) -> tuple[Value, str]:
    """The operand without the axes that it would broadcast, and with each diagonal taken."""
    term = "".join(axis for axis, extent in zip(term, value.shape, strict=True) if extent == extents[axis])
    shape, distinct = [extents[axis] for axis in term], "".join(dict.fromkeys(term))
    if distinct == term:
        return build.reshape(value, shape), term
    places = np.einsum(f"{term}->{distinct}", np.arange(value.size).reshape(shape))
    return build.op("Gather", build.reshape(value, (value.size,)), build.constant(places)), distinct
