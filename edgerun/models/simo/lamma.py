"""Fusing one vehicle's sensors: LAMMA, and the concatenation that it is compared with.

Both turn each sensor's map into a part, take zeros for the part of an absent sensor, and give one map.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.layers import attend, mlp, normed
from edgerun.models.simo.blocks import convolution
from edgerun.models.simo.config import SimoConfig
from edgerun.nn import gated


def _prepared(maps: Tensor) -> Tensor:
    return functional.relu(functional.instance_norm(maps))


class Lamma(nn.Module):
    """Both sensors' tokens attend to each sensor's in turn, through one shared block, and the results are added."""

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        width, inner = config.token_width, config.attention_width
        self.heads, self.token_grid = config.attention_heads, (config.map_size[0] // 2, config.map_size[1] // 2)
        self.part_shape = (self.token_grid[0] * self.token_grid[1], width)
        self.position = nn.Parameter(0.02 * torch.randn(config.map_width, *config.map_size))
        self.project = nn.Conv2d(config.map_width, width, 2, 2, bias=False)
        self.query, self.key, self.value = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner, bias=False)) for _ in range(3)
        )
        self.output, self.mlp = nn.Linear(inner, width), mlp(width, 2 * width, width, nn.GELU)
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.restore = nn.ConvTranspose2d(width, config.map_width, 2, 2, bias=False)

    def part(self, maps: Tensor) -> Tensor:
        tokens: Tensor = self.project(_prepared(maps + self.position))
        return tokens.flatten(2).transpose(1, 2)

    def forward(self, camera: Tensor, lidar: Tensor, has_both: Tensor | bool) -> Tensor:
        # Two gates and not a switch, so that the route counts the vehicles that took each.
        has_one = ~has_both if isinstance(has_both, Tensor) else not has_both
        tokens = gated(has_one, self.mix_one, camera, lidar, name="lamma_one", otherwise=lidar)
        tokens = gated(has_both, self.mix_both, camera, lidar, name="lamma_both", otherwise=tokens)
        maps: Tensor = self.restore(_prepared(tokens.transpose(1, 2).unflatten(2, self.token_grid)))
        return maps

    def mix_both(self, camera: Tensor, lidar: Tensor) -> Tensor:
        tokens = torch.cat([camera, lidar], 1)
        queries = self.query(tokens)
        keys, values = self.key(tokens).chunk(2, 1), self.value(tokens).chunk(2, 1)
        attended = [attend(queries, key, value, self.heads) for key, value in zip(keys, values, strict=True)]
        first, second = self._finish(tokens, self.output(torch.stack(attended))).chunk(2, 1)
        return first + second

    def mix_one(self, camera: Tensor, lidar: Tensor) -> Tensor:
        """What `mix_both` gives when either is all zeros, for a quarter of the attention.

        The absent sensor's tokens are all alike, so one stands for them as a query, and attending to them gives their
        value whatever the query.
        """
        present = camera + lidar
        tokens = functional.pad(present, (0, 0, 0, 1))
        values = self.value(tokens)
        attended = self.output(attend(self.query(tokens), self.key(present), values[:, :-1], self.heads))
        mixed = self._finish(tokens, torch.stack([attended, self.output(values[:, -1:]).expand_as(attended)]))
        return mixed[:, :-1] + mixed[:, -1:]

    def _finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        """The rest of the block for each sensor's `attended` (2, batch, N, width), added up."""
        hidden = self.first_norm(attended + tokens)
        first, second = self.last_norm(hidden + self.mlp(hidden)).unbind()
        mixed: Tensor = first + second
        return mixed


class Concatenation(nn.Module):
    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        self.part_shape = (config.map_width, *config.map_size)
        self.layers = nn.Sequential(*normed(convolution(2 * config.map_width, config.map_width, 3)))

    def part(self, maps: Tensor) -> Tensor:
        return maps

    def forward(self, camera: Tensor, lidar: Tensor, has_both: Tensor | bool) -> Tensor:
        maps: Tensor = self.layers(torch.cat([camera, lidar], 1))
        return maps
