"""What a budget buys, and the static-shape choices that keep to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from edgerun.models.swan.layer_names import LAYER_BUDGETS


class Level(NamedTuple):
    layers: int
    token_eighths: int  # the most that each sensor may keep of its tokens
    sensors: int


# Budgets 1 to 3 are edgerun's: below four layers, nearly all the arithmetic is outside the layers.
LEVELS = {1: Level(2, 1, 1), 2: Level(4, 1, 2), 3: Level(4, 2, 2), **{n: Level(n, 8, 2) for n in LAYER_BUDGETS}}

# The paper's even splits: LiDAR's layers, then the camera's.
NAIVE_LAYERS = {
    4: "10000001" + "100000000001",
    6: "10010001" + "100000100001",
    8: "10010101" + "100100010001",
    16: "11111111" + "111010101101",
}

_LOGIT_LIMIT = 32.0
_THRESHOLDS = 32
_ROUNDS = 3


def cap_tokens(logits: Tensor, limit: Tensor) -> Tensor:
    """True at the `limit` highest of `logits` (N,). TensorRT cannot sort that many, so this searches for a threshold.

    Logits closer together than 0.002 count as tied, and the lower index wins.
    """
    logits = logits.float().clamp(1 - _LOGIT_LIMIT, _LOGIT_LIMIT)
    steps = torch.arange(1, _THRESHOLDS + 1, device=logits.device)
    low, step = logits.new_tensor(-_LOGIT_LIMIT), 2 * _LOGIT_LIMIT
    for _ in range(_ROUNDS):
        step /= _THRESHOLDS
        counts = (logits > (low + step * steps)[:, None]).sum(1)
        low = low + step * (counts > limit).sum()
    above = logits > low + step
    tied = (logits > low) & ~above
    return above | (tied & (tied.int().cumsum(0, dtype=torch.int32) <= limit - above.sum()))


def fill_milliseconds(scores: Tensor, costs_ms: Tensor, budget_ms: Tensor) -> Tensor:
    """Going down the scores (N,), take every layer that still fits, passing over those that do not."""
    position = torch.arange(len(scores), device=scores.device)
    ahead = (scores > scores[:, None]) | ((scores == scores[:, None]) & (position < position[:, None]))
    ranks = ahead.sum(1)
    ranked_costs_ms = torch.where(ranks == position[:, None], costs_ms, 0.0).sum(1)
    left_ms, taken = budget_ms, []
    for cost_ms in ranked_costs_ms.unbind():
        taken.append(cost_ms <= left_ms)
        left_ms = torch.where(taken[-1], left_ms - cost_ms, left_ms)
    return torch.stack(taken).index_select(0, ranks)
