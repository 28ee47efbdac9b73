"""What `edgerun.nn` does under export: run each branch once, between markers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from edgerun import markers
from edgerun.errors import ExportError

_tokens: ContextVar[list[Tensor]] = ContextVar("edgerun_tokens")


@contextmanager
def recording() -> Iterator[list[Tensor]]:
    """Turn markers on. The traced function must return the yielded tokens, or unused markers are dropped."""
    tokens: list[Tensor] = []
    previous = _tokens.set(tokens)
    try:
        yield tokens
    finally:
        _tokens.reset(previous)


def exporting() -> bool:
    return _tokens.get(None) is not None


def mark(op: str, inputs: Sequence[Tensor], like: Sequence[Tensor], **attributes: Any) -> list[Tensor]:
    """Emit a marker whose results have the shapes and types of `like`."""
    token, *results = torch.onnx.ops.symbolic_multi_out(
        f"{markers.DOMAIN}::{op}",
        list(inputs),
        attributes,
        dtypes=[torch.bool, *(tensor.dtype for tensor in like)],
        shapes=[(), *(tensor.shape for tensor in like)],
        version=1,
    )
    # A Stale marker is an error only when something reads it.
    if op != markers.STALE:
        _tokens.get().append(token)
    return results


def paired_leaves(first: Any, second: Any, sides: str) -> tuple[list[Tensor], list[Tensor], Any]:
    """The tensors of two trees that must agree in structure, shapes and types, and that structure."""
    (left, structure), (right, other_structure) = tree_flatten(first), tree_flatten(second)
    if structure != other_structure or _describe(left) != _describe(right):
        raise ExportError(
            f"{sides} must agree in structure, shape and type, but are {_describe(left)} and {_describe(right)}"
        )
    if not all(isinstance(leaf, Tensor) for leaf in left):
        raise ExportError(f"{sides} must be tensors, or tuples, lists or dicts of tensors, but are {_describe(left)}")
    return left, right, structure


def _describe(leaves: Sequence[Any]) -> str:
    return ", ".join(
        f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)
        for leaf in leaves
    )


def _enter(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
    """Call `function` after an Enter marker. Returns its result and the arguments it changed in place."""
    leaves, structure = tree_flatten(tuple(arguments))
    outside = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    # A marker needs an input, and a branch may have no tensor argument.
    inside = mark(markers.ENTER, outside or [torch.zeros(())], outside)
    versions = [tensor._version for tensor in inside]
    replacements = iter(inside)
    result = function(
        *tree_unflatten([next(replacements) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
    )
    changed = [old for old, new, version in zip(outside, inside, versions, strict=True) if new._version != version]
    return result, changed


def _mark_stale(changed: Sequence[Tensor], name: str) -> None:
    # Eager PyTorch would show the change to later readers and the plan would not, so such a read must be found.
    for tensor in changed:
        tensor.copy_(mark(markers.STALE, [tensor], [tensor], name=name)[0])


def _branch(
    predicate: Tensor, function: Callable[..., Any], arguments: Sequence[Any], otherwise: Any, name: str, **route: Any
) -> tuple[Any, list[Tensor]]:
    """`otherwise=None` leaves the result undefined when the branch is not taken, as a switch's first arm does."""
    result, changed = _enter(function, arguments)
    sides = f"the two sides of '{name}'"
    taken, skipped, structure = paired_leaves(result, result if otherwise is None else otherwise, sides)
    inputs = [predicate, *taken, *([] if otherwise is None else skipped)]
    return tree_unflatten(mark(markers.EXIT, inputs, taken, name=name, **route), structure), changed


def trace_gate(
    predicate: Tensor, function: Callable[..., Any], arguments: Sequence[Any], otherwise: Any, name: str, optional: bool
) -> Any:
    result, changed = _branch(predicate, function, arguments, otherwise, name, kind="gate", optional=int(optional))
    _mark_stale(changed, name)
    return result


def trace_switch(index: Tensor, arms: Mapping[int, Callable[..., Any]], arguments: Sequence[Any], name: str) -> Any:
    """A chain of branches, each of which passes on the result so far. `arms` is keyed by label."""
    result, changed = None, []
    for position, (label, arm) in enumerate(arms.items()):
        result, changed_here = _branch(index == position, arm, arguments, result, name, kind="arm", label=label)
        changed += changed_here
    _mark_stale(changed, name)
    return result


def trace_loop(step: Callable[[Any], tuple[Any, Tensor]], carry: Any, max_steps: int, name: str) -> Any:
    # The step may rebind entries of a dict it is given, so compare against a copy of the structure.
    before = tree_unflatten(*tree_flatten(carry))
    (after, go_on), changed = _enter(step, [carry])
    _, leaves, structure = paired_leaves(before, after, f"the carry of '{name}' before and after a step")
    outputs = mark(markers.EXIT_LOOP, [go_on, *leaves], leaves, name=name, max_steps=max_steps)
    _mark_stale(changed, name)
    return tree_unflatten(outputs, structure)
