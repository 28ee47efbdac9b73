"""Runs a model written with `edgerun.nn` without reading a decision on the host, so that a CUDA graph can hold it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from benchmarks.race.terms import CannotRun
from edgerun import markers
from edgerun.nn import tracing

# (predicate, the taken side, the result otherwise or None for a first arm)
Branch = Callable[[Tensor, Callable[[], Any], Any], Any]


@contextmanager
def deciding_by(branch: Branch) -> Iterator[None]:
    """It takes the exporter's place, which sees every gate and arm. Checks are left out."""

    def gate(predicate: Tensor, function: Callable[..., Any], arguments: Any, otherwise: Any, *naming: Any) -> Any:
        return branch(predicate, partial(function, *arguments), otherwise)

    def switch(index: Tensor, arms: Mapping[int, Callable[..., Any]], arguments: Any, name: str) -> Any:
        # Only a switch has an arm 0. These are buckets, of which the largest serves every frame.
        if branch is masked and 0 not in arms:
            return arms[max(arms)](*arguments)
        result = None
        for position, arm in enumerate(arms.values()):
            result = gate(index == position, arm, arguments, result)
        return result

    def loop(*arguments: Any) -> None:
        raise CannotRun("the model holds a loop")

    with patch.multiple(
        tracing, exporting=lambda: True, trace_gate=gate, trace_switch=switch, trace_loop=loop, mark=_mark
    ):
        yield


def _mark(op: str, inputs: Sequence[Tensor], like: Sequence[Tensor], **attributes: Any) -> list[Tensor]:
    if op != markers.COMPACT:
        return []
    keep, rows = inputs[0], len(inputs[0])
    slot = keep.cumsum(0) - keep.long()
    order = slot.new_zeros(rows + 1).scatter(0, torch.where(keep, slot, rows), torch.arange(rows, device=keep.device))
    return [order[:rows], slot, keep.sum()]


def masked(predicate: Tensor, taken: Callable[[], Any], otherwise: Any) -> Any:
    """Nothing is skipped: a closed gate's result is thrown away."""
    return taken() if otherwise is None else tree_map(partial(torch.where, predicate), taken(), otherwise)


def conditional(predicate: Tensor, taken: Callable[[], Any], otherwise: Any) -> Any:
    """The operator behind `torch.cond`, which torch 2.12 and later capture as conditional nodes."""
    skipped, structure = tree_flatten(() if otherwise is None else otherwise)

    def when_true() -> tuple[Tensor, ...]:
        nonlocal structure
        leaves, structure = tree_flatten(taken())
        # Under capture the other side is copied into these, so none may be a broadcast view.
        return tuple(leaf.contiguous() if 0 in leaf.stride() else leaf for leaf in leaves)

    leaves = torch.ops.higher_order.cond(predicate, when_true, lambda: tuple(skipped), ())
    return tree_unflatten(leaves, structure) if leaves else None


class KeptConstants(TorchFunctionMode):
    """Makes each tensor of Python numbers once, since a capture forbids the copy from the host."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[str, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.tensor, Tensor.new_tensor):
            return func(*args, **kwargs or {})
        key = repr(([(part.dtype, part.device) if isinstance(part, Tensor) else part for part in args], kwargs))
        if key not in self._kept:
            self._kept[key] = func(*args, **kwargs or {})
        return self._kept[key]
