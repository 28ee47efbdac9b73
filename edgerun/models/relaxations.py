"""Differentiable stand-ins for hard decisions, for training."""

import torch
from torch import Tensor


def gumbel_like(like: Tensor) -> Tensor:
    return -torch.empty_like(like).exponential_().clamp(min=1e-10).log()


def soft_top_mask(scores: Tensor, k: Tensor, temperature: float) -> Tensor:
    """The first `k` (batch,) rows of NeuralSort's soft permutation of `scores` (batch, N), added up."""
    count = scores.shape[1]
    rank = torch.arange(1, count + 1, device=scores.device)[:, None]
    spread = (scores[:, :, None] - scores[:, None]).abs().sum(2)
    permutation = (((count + 1 - 2 * rank) * scores[:, None] - spread[:, None]) / temperature).softmax(2)
    return (permutation * (rank <= k[:, None, None])).sum(1)


def gumbel_sigmoid(logits: Tensor, temperature: float) -> Tensor:
    return ((logits + gumbel_like(logits) - gumbel_like(logits)) / temperature).sigmoid()


def straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    """The value of `hard` with the gradient of `soft`."""
    return hard.to(soft.dtype) + (soft - soft.detach())
