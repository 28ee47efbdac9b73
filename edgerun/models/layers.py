"""Small pieces that several models use."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Finite even in FP16, so that a query with no valid key still has a defined result.
MASKED = -1e4


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Multi-head attention over (batch, tokens, width). `bias` broadcasts to (batch, heads, queries, keys)."""
    query, key, value = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        mixed: Tensor = self.output(attend(self.query(query), self.key(key), self.value(value), self.heads, bias))
        return mixed


def mlp(inputs: int, hidden: int, outputs: int, activation: type[nn.Module] = nn.ReLU, bias: bool = True) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden, bias), activation(), nn.Linear(hidden, outputs, bias))


def normed(convolution: nn.Conv2d | nn.ConvTranspose2d, eps: float = 1e-5) -> list[nn.Module]:
    return [convolution, nn.BatchNorm2d(convolution.out_channels, eps), nn.ReLU()]


def flat_rows(index: Tensor, row_count: int) -> Tensor:
    """Indices (batch, M) into each sample's rows, as indices into all the batch's rows."""
    if len(index) > 1:
        index = index + torch.arange(len(index), device=index.device)[:, None] * row_count
    return index.flatten()


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[b, index[b]]` for rows (batch, N, width) and index (batch, M)."""
    return rows.flatten(0, 1).index_select(0, flat_rows(index, rows.shape[1])).reshape(*index.shape, -1)


def interleaved_waves(angles: Tensor) -> Tensor:
    """The sine and cosine of each angle in the last axis, side by side."""
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


def grid_points(height: int, width: int) -> Tensor:
    """(column, row) of each cell, in row-major order."""
    return torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).float()
