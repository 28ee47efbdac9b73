"""Gates, switches, loops and checks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from edgerun import markers
from edgerun.errors import CheckError, ExportError, InputError
from edgerun.nn import tracing

Carry = TypeVar("Carry")


def gated(
    when: Tensor | bool, fn: Callable[..., Any], *args: Any, name: str, otherwise: Any = None, optional: bool = False
) -> Any:
    """`fn(*args)` if `when`, else `otherwise`, which defaults to the arguments unchanged.

    One bool decides. For training, a float `when` mixes the two sides, and a `when` with one entry a sample
    applies along the first axis. `optional` marks a layer that the frame can do without.
    """
    if otherwise is None:
        if not args:
            raise InputError(f"gate '{name}' has no arguments to pass on when it is closed; give it `otherwise`")
        otherwise = args[0] if len(args) == 1 else args
    if isinstance(when, Tensor):
        if tracing.exporting():
            predicate = _one_bool(when, f"gate '{name}'")
            return tracing.trace_gate(predicate, fn, args, otherwise, name, optional)
        if when.is_floating_point() or when.numel() > 1:
            return tree_map(lambda taken, skipped: _mix(when, taken, skipped), fn(*_copies(args)), otherwise)
    return fn(*args) if when else otherwise


def switch(index: Tensor | int, branches: Sequence[Callable[..., Any]], *args: Any, name: str) -> Any:
    """`branches[index](*args)`. An index out of range fails the frame.

    For training, a float `index` holds one weight a branch in its last axis, and the results are summed by it.
    """
    index = torch.as_tensor(index)
    if index.is_floating_point() and index.shape[-1:] == (len(branches),) and not tracing.exporting():
        weights, results = index.unbind(-1), [branch(*_copies(args)) for branch in branches]
        return tree_map(
            lambda *sides: sum(along_first_axes(weights[i], side) * side for i, side in enumerate(sides)), *results
        )
    if index.is_floating_point() or index.numel() != 1:
        raise InputError(f"switch '{name}' needs one integer, but got {index.dtype} of shape {list(index.shape)}")
    index = index.reshape(()).long()
    last = len(branches) - 1
    check((index >= 0) & (index <= last), f"the index of switch '{name}' is outside 0..{last}")
    return choose(index.clamp(0, last), branches, args, name, range(len(branches)))


def choose(
    index: Tensor, branches: Sequence[Callable[..., Any]], args: Sequence[Any], name: str, labels: Sequence[int]
) -> Any:
    """Run one branch by an index known to be in range. The route reports that branch's label."""
    if tracing.exporting():
        return tracing.trace_switch(index, dict(zip(labels, branches, strict=True)), args, name)
    return branches[int(index)](*args)


def repeat(step: Callable[[Carry], tuple[Carry, Tensor | bool]], carry: Carry, *, max_steps: int, name: str) -> Carry:
    """Apply `step(carry) -> (carry, go_on)` once, then while `go_on` holds, `max_steps` times at most."""
    if max_steps < 1:
        raise InputError(f"loop '{name}' has max_steps={max_steps}; it must be at least 1")
    if tracing.exporting():

        def traced_step(carry: Carry) -> tuple[Carry, Tensor]:
            carry, go_on = step(carry)
            return carry, _one_bool(torch.as_tensor(go_on), f"loop '{name}'")

        carry = tracing.trace_loop(traced_step, carry, max_steps, name)
        return carry
    for _ in range(max_steps):
        carry, go_on = step(carry)
        if not go_on:
            break
    return carry


def check(ok: Tensor | bool, message: str) -> None:
    """Fail this frame with `message` unless all of `ok` holds. Inside a closed gate it has no effect."""
    ok = torch.as_tensor(ok).bool()
    ok = ok.reshape(()) if ok.numel() == 1 else ok.all()
    if tracing.exporting():
        tracing.mark(markers.CHECK, [ok], [], message=message)
    elif not ok:
        raise CheckError(message)


def along_first_axes(weight: Tensor, like: Tensor) -> Tensor:
    """`weight`, shaped to broadcast against `like` from the left."""
    if weight.numel() == 1:
        return weight.reshape(())
    return weight.reshape(*weight.shape, *[1] * (like.dim() - weight.dim()))


def _mix(when: Tensor, taken: Tensor, skipped: Tensor) -> Tensor:
    weight = along_first_axes(when, taken)
    if weight.is_floating_point() and taken.is_floating_point():
        return weight * taken + (1 - weight) * skipped
    return torch.where(weight > 0.5, taken, skipped)


def _copies(args: Sequence[Any]) -> Any:
    # Every side of a soft decision runs, so one that works in place must not reach the others.
    return tree_map_only(Tensor, Tensor.clone, args)


def _one_bool(value: Tensor, owner: str) -> Tensor:
    if value.is_floating_point() or value.numel() != 1:
        raise ExportError(
            f"{owner} needs one bool under export, but got {value.dtype} of shape {list(value.shape)}; "
            "compare it with a threshold, or reduce it with any() or all()"
        )
    return value.reshape(()).bool()
