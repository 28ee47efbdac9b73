"""Choosing tokens and layers without a shape that depends on the data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from edgerun import markers
from edgerun.errors import InputError
from edgerun.nn import tracing
from edgerun.nn.control import along_first_axes, choose


def top_mask(scores: Tensor, k: Tensor | int) -> Tensor:
    """True at the `k` highest scores of the last axis. The lower index wins a tie, and NaN ranks last.

    It compares all pairs, so it suits layers and experts, not thousands of tokens.
    """
    if scores.is_floating_point():
        scores = torch.where(scores.isnan(), -torch.inf, scores)
    position = torch.arange(scores.shape[-1], device=scores.device)
    mine, other = scores.unsqueeze(-1), scores.unsqueeze(-2)
    ahead = (other > mine) | ((other == mine) & (position < position.unsqueeze(-1)))
    return ahead.sum(-1) < k


def pruned(
    fn: Callable[[Any, Tensor], Any],
    tokens: Any,
    keep: Tensor,
    *,
    buckets: Sequence[int],
    name: str,
    scatter: bool = False,
) -> Any:
    """`fn(kept, valid)` on the rows of `tokens` where `keep` holds, padded with zeros to the smallest bucket that fits.

    `tokens` is an (N, ...) tensor or a tuple of them, and `fn` must ignore rows that are not `valid`. N is always
    the last bucket. The result's shape must not depend on the bucket, unless `scatter` puts its rows back in their
    places: a dropped row then keeps its token if the result is shaped like the tokens, and is zero otherwise.
    For training, a float `keep` scales the rows and drops none.
    """
    row_count = keep.numel()
    if keep.dim() != 1 or any(leaf.shape[:1] != keep.shape for leaf in tree_leaves(tokens)):
        shapes = [list(leaf.shape) for leaf in tree_leaves(tokens)]
        raise InputError(f"pruning '{name}' needs tokens (N, ...) and keep (N,), but got {shapes} and {[*keep.shape]}")
    if any(size < 1 for size in buckets):
        raise InputError(f"pruning '{name}' has buckets {list(buckets)}; each must hold at least one token")
    if keep.is_floating_point():
        if tracing.exporting():
            raise InputError(f"pruning '{name}' needs a bool `keep` under export; compare it with a threshold")
        scaled = tree_map(lambda leaf: leaf * along_first_axes(keep, leaf), tokens)
        result = fn(scaled, torch.ones_like(keep, dtype=torch.bool))
        if not scatter:
            return result
        return tree_map(
            lambda new, old: torch.lerp(old, new, along_first_axes(keep, new)), result, _dropped_rows(result, tokens)
        )

    keep = keep.bool()
    sizes = [*sorted({size for size in buckets if size < row_count}), row_count]
    order, slot, count = _compact(keep)

    def at_size(size: int) -> Any:
        valid = torch.arange(size, device=keep.device) < count
        result = fn(tree_map(lambda leaf: _select(valid, leaf.index_select(0, order[:size])), tokens), valid)
        if not scatter:
            return result
        spread = tree_map(lambda leaf: leaf.index_select(0, slot.clamp(0, size - 1)), result)
        return tree_map(partial(_select, keep), spread, _dropped_rows(spread, tokens))

    bucket = (count > torch.tensor(sizes, device=keep.device)).sum()
    return choose(bucket, [partial(at_size, size) for size in sizes], (), name, sizes)


def _compact(keep: Tensor) -> Sequence[Tensor]:
    """The kept rows' indices then zeros, the number of kept rows before each row, and their count."""
    order = torch.zeros_like(keep, dtype=torch.int64)
    if tracing.exporting():
        return tracing.mark(markers.COMPACT, [keep], [order, order, order[0]])
    kept = keep.nonzero().flatten()
    order[: len(kept)] = kept
    return order, keep.cumsum(0) - keep.long(), keep.sum()


def _select(rows: Tensor, taken: Tensor, other: Tensor | None = None) -> Tensor:
    return torch.where(along_first_axes(rows, taken), taken, taken.new_zeros(()) if other is None else other)


def _dropped_rows(result: Any, tokens: Any) -> Any:
    def signature(tree: Any) -> Any:
        return tree_map(lambda leaf: f"{leaf.dtype}{leaf.shape}", tree)

    return tokens if signature(result) == signature(tokens) else tree_map(lambda leaf: leaf.new_zeros(()), result)
