"""Brings each ONNX operator into the form that every engine runs. Most pass through unchanged."""

# Importing a module enters its rewrites in the table.
from edgerun.compiler.rewrites import (  # noqa: F401
    arithmetic,
    bits,
    einsum,
    indexing,
    marked,
    normalisation,
    recurrent,
    sequences,
    shapes,
)
from edgerun.compiler.rewrites.table import Call, emit, has_rewrite

__all__ = ["Call", "emit", "has_rewrite"]
