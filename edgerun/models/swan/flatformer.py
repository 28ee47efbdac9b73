"""The LiDAR branch: FlatFormer layers over the pillars, then SECOND and its neck."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.layers import Attention, grid_points, interleaved_waves, mlp, normed, take_rows
from edgerun.models.pillars import PillarGrid, Pillars, to_map
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.layer_names import LIDAR_LAYERS
from edgerun.models.swan.routing import Router, run_layer
from edgerun.nn.control import choose

ORDERS = 4


def cell_ranks(grid: PillarGrid, window: int) -> Tensor:
    """(4, cells): each cell's place in the snake through the windows along x, x shifted, y and y shifted."""
    x, y = grid_points(grid.rows, grid.columns).long().T
    window_span = 2 * (max(grid.rows, grid.columns) // window + 2)

    def ranks(first: Tensor, second: Tensor) -> Tensor:
        def sign(number: Tensor) -> Tensor:
            return 1 - 2 * (number % 2)

        across, along, inner = second // window, first // window, first % window
        between = window_span * across + sign(across) * along
        within = sign(across) * (2 * window * inner + sign(inner) * (second % window))
        return (4 * window**2 * between + within).argsort().argsort()

    shift = window // 2
    return torch.stack([ranks(x, y), ranks(x + shift, y + shift), ranks(y, x), ranks(y + shift, x + shift)]).int()


class Order(NamedTuple):
    sources: Tensor  # (batch, N): the slot that each place of the sorted list reads
    places: Tensor  # (batch, N): each slot's place in that list


class FlatLayer(nn.Module):
    def __init__(self, width: int, heads: int, group: int) -> None:
        super().__init__()
        self.group = group
        self.attention = Attention(width, heads)
        self.feed_forward = mlp(width, 2 * width, width, nn.GELU)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, hidden: Tensor, positions: Tensor, order: Order) -> Tensor:
        groups = take_rows(hidden, order.sources).reshape(-1, self.group, hidden.shape[2])
        located = groups + take_rows(positions, order.sources).reshape(groups.shape)
        groups = self.norm1(groups + self.attention(located, located, groups))
        groups = self.norm2(groups + self.feed_forward(groups))
        return take_rows(groups.reshape(hidden.shape), order.places)


class FlatFormer(nn.Module):
    ranks: Tensor
    waves: Tensor

    def __init__(self, config: SwanConfig) -> None:
        super().__init__()
        self.config = config
        width, grid = config.lidar_width, config.grid
        self.layers = nn.ModuleList(
            FlatLayer(width, config.lidar_heads, config.lidar_group) for _ in range(LIDAR_LAYERS)
        )
        self.register_buffer("ranks", cell_ranks(grid, config.lidar_window), persistent=False)
        angles = torch.arange(max(grid.rows, grid.columns))[:, None] / 10000 ** (torch.arange(width // 4) * 4 / width)
        self.register_buffer("waves", interleaved_waves(angles), persistent=False)

    def forward(self, pillars: Pillars, router: Router) -> Tensor:
        """The pillars' features after the layers that `router` opens, run at the smallest bucket that fits."""
        config, orders, most = self.config, self._orders(pillars), pillars.total.max()
        if len(pillars.total) > 1:
            # A batch is never exported, so it needs no buckets.
            return self._run(
                pillars, orders, router, (int(most - 1) // config.lidar_group + 1 or 1) * config.lidar_group
            )

        def at_size(size: int) -> Tensor:
            return functional.pad(self._run(pillars, orders, router, size), (0, 0, 0, config.grid.capacity - size))

        sizes = config.pillar_buckets
        bucket = (most > most.new_tensor(sizes)).sum()
        features: Tensor = choose(bucket, [partial(at_size, size) for size in sizes], (), "pillars", sizes)
        return features

    def _orders(self, pillars: Pillars) -> list[Order]:
        """Sort keys depend only on the cell, so a prefix sum of occupancy in key order replaces each sort."""
        group, cell_count = self.config.lidar_group, self.config.grid.cell_count
        slot = torch.arange(pillars.cells.shape[1], device=pillars.cells.device)
        total = pillars.total.repeat(ORDERS, 1)
        used = slot < total
        rank = torch.where(used, self.ranks[:, pillars.cells].flatten(0, 1).long(), cell_count)
        occupied = self.ranks.new_zeros(len(rank), cell_count + 1).scatter(1, rank, used.int())
        places = torch.where(used, occupied.cumsum(1, dtype=torch.int32).gather(1, rank).long() - 1, slot)
        sources = torch.zeros_like(places).scatter(1, places, slot.expand_as(places))
        # The last group is filled with copies from the group before it. A lone group repeats its own tokens.
        copied = torch.where(slot >= group, slot - group, slot - slot // total.clamp(min=1) * total.clamp(min=1))
        sources = sources.gather(1, torch.where(used, slot, copied))
        return [Order(*pair) for pair in zip(sources.chunk(ORDERS), places.chunk(ORDERS), strict=True)]

    def _run(self, pillars: Pillars, orders: list[Order], router: Router, size: int) -> Tensor:
        hidden, cells, columns = pillars.features[:, :size], pillars.cells[:, :size], self.config.grid.columns
        row = cells // columns
        positions = torch.cat([self.waves[cells - row * columns], self.waves[row]], -1)
        for slot, layer in enumerate(self.layers):
            order = Order(*(index[:, :size] for index in orders[slot % ORDERS]))
            summarise = partial(self._summarise, order=order, total=pillars.total)
            hidden = run_layer(router, slot, partial(layer, positions=positions, order=order), summarise, hidden)
        return hidden

    def _summarise(self, hidden: Tensor, order: Order, total: Tensor) -> Tensor:
        limit = self.config.gate_tokens
        first = take_rows(hidden[..., : self.config.control_width], order.sources[:, :limit])
        used = torch.arange(first.shape[1], device=first.device) < total
        return (first * used[..., None]).mean(1) * (first.shape[1] / limit)


class BevNeck(nn.Module):
    """SECOND's stages, each at half the size of the one before, joined at the size of the last."""

    def __init__(self, config: SwanConfig) -> None:
        super().__init__()
        self.grid = config.grid
        self.stages, self.joins = nn.ModuleList(), nn.ModuleList()
        kernel, inputs = config.neck_kernel, config.lidar_width
        for index, width in enumerate(config.bev_widths):
            layers = normed(nn.Conv2d(inputs, width, max(kernel, 2), 2, kernel // 2, bias=False), 1e-3)
            for _ in range(config.bev_depth):
                layers += normed(nn.Conv2d(width, width, kernel, 1, kernel // 2, bias=False), 1e-3)
            stride = 1 << (len(config.bev_widths) - 1 - index)
            self.stages.append(nn.Sequential(*layers))
            self.joins.append(
                nn.Sequential(*normed(nn.Conv2d(width, config.head_width, stride, stride, bias=False), 1e-3))
            )
            inputs = width

    def forward(self, features: Tensor, slots: Tensor) -> Tensor:
        hidden, joined = to_map(features, slots, self.grid), []
        for stage, join in zip(self.stages, self.joins, strict=True):
            hidden = stage(hidden)
            joined.append(join(hidden))
        return torch.cat(joined, 1)
