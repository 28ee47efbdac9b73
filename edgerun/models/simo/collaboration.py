"""Fusing vehicles in the ego's frame, by pyramid or by attention.

Each is a softmax over vehicles in every cell. It is kept as a running mean that takes one vehicle at a time, so
a vehicle that is absent costs nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.layers import MASKED, grid_points
from edgerun.models.simo.blocks import Levels, Neck, resnext_block
from edgerun.models.simo.config import SimoConfig

LEAST_SCORE = 1e-4


class Pool(NamedTuple):
    """One level's softmax-weighted mean so far."""

    mean: Tensor  # (batch, width, rows, columns)
    peak: Tensor  # (batch, 1, rows, columns): the greatest logit
    total: Tensor  # (batch, 1, rows, columns): the sum of exp(logit - peak)

    def including(self, maps: Tensor, logits: Tensor, counts: Tensor) -> "Pool":
        """Cells where `counts` is false stay as they are."""
        logits = torch.where(counts, logits, MASKED)
        peak = torch.maximum(self.peak, logits).detach()
        weight = torch.where(counts, (logits - peak).exp(), 0.0)
        total = self.total * (self.peak - peak).exp() + weight
        # A total is 0, or at least the peak's own 1.
        share = weight / torch.where(total > 0, total, 1.0)
        return Pool(self.mean + share * (maps - self.mean), peak, total)


def empty_pool(like: Tensor, batch: int, width: int, size: Sequence[int]) -> Pool:
    cells = (batch, 1, *size)
    return Pool(like.new_zeros(batch, width, *size), like.new_full(cells, MASKED), like.new_zeros(cells))


def cell_centres_m(config: SimoConfig, size: Sequence[int]) -> Tensor:
    """(rows, columns, 2): x and y of the cells of a map of `size` over the range."""
    low, high = torch.tensor(config.range_low_m[:2]), torch.tensor(config.range_high_m[:2])
    shares = (grid_points(*size) + 0.5) / torch.tensor([size[1], size[0]])
    return (low + shares * (high - low)).reshape(*size, 2)


class Warp(nn.Module):
    """Resamples a vehicle's maps at the ego's cells, with zeros beyond them. Only x, y and yaw count."""

    centres_m: Tensor

    def __init__(self, config: SimoConfig, size: Sequence[int]) -> None:
        super().__init__()
        self.size = tuple(size)
        corners = list(zip(config.range_low_m[:2], config.range_high_m[:2], strict=True))
        self.middle_m, self.half_m = [(a + b) / 2 for a, b in corners], [(b - a) / 2 for a, b in corners]
        self.register_buffer("centres_m", cell_centres_m(config, size), persistent=False)

    def forward(self, maps: Tensor, lidar2ego: Tensor) -> Tensor:
        return functional.grid_sample(maps, self._places(lidar2ego), align_corners=False)

    def covers(self, lidar2ego: Tensor) -> Tensor:
        """(vehicles, rows, columns): which of the ego's cells lie within each vehicle's range."""
        return (self._places(lidar2ego).abs() < 1).all(-1)

    def _places(self, lidar2ego: Tensor) -> Tensor:
        """Where the ego's cells are in each vehicle's range, which spans -1 to 1."""
        moves = lidar2ego[:, None, None, :2]
        offsets_m = self.centres_m - moves[..., 3]
        places_m = offsets_m[..., :1] * moves[..., 0, :2] + offsets_m[..., 1:] * moves[..., 1, :2]
        return (places_m - places_m.new_tensor(self.middle_m)) / places_m.new_tensor(self.half_m)


class PyramidFusion(nn.Module):
    """Each vehicle scores its own cells at every level, and the scores themselves are the logits."""

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        self.widths, self.levels = config.level_widths, Levels()
        for index, (width, count) in enumerate(zip(self.widths, config.level_blocks, strict=True)):
            first = resnext_block(self.widths[max(index - 1, 0)], width, 2 if index else 1, config)
            self.levels.append(nn.Sequential(first, *(resnext_block(width, width, 1, config) for _ in range(1, count))))
        self.scorers = nn.ModuleList(nn.Conv2d(width, 1, 1) for width in self.widths)
        self.sizes = [[side >> index for side in config.map_size] for index in range(len(self.widths))]
        self.warps = nn.ModuleList(Warp(config, size) for size in self.sizes)
        self.neck = Neck(config)

    def start(self, like: Tensor, batch: int) -> list[Pool]:
        return [empty_pool(like, batch, width, size) for width, size in zip(self.widths, self.sizes, strict=True)]

    def share(self, maps: Tensor, lidar2ego: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """What vehicles send, in the ego's frame, and their occupancy logits in their own."""
        levels = self.levels(maps)
        logits = [scorer(level) for scorer, level in zip(self.scorers, levels, strict=True)]
        messages = []
        for warp, level, logit in zip(self.warps, levels, logits, strict=True):
            messages += warp(torch.cat([level, logit.sigmoid() + LEAST_SCORE], 1), lidar2ego).split(level.shape[1], 1)
        return messages, logits

    def add(self, pools: list[Pool], messages: Sequence[Tensor], present: Tensor, is_ego: Tensor) -> list[Pool]:
        pairs = zip(pools, messages[::2], messages[1::2], strict=True)
        return [pool.including(maps, scores, present & (scores > 0)) for pool, maps, scores in pairs]

    def finish(self, pools: list[Pool]) -> Tensor:
        maps: Tensor = self.neck([pool.mean for pool in pools])
        return maps


class AttentionFusion(nn.Module):
    """The ego's cell is the query, so the ego comes first. Without it the query is zero, and the rest count equally."""

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        self.width, self.warp = config.map_width, Warp(config, config.map_size)

    def start(self, like: Tensor, batch: int) -> list[Pool]:
        """The ego's own pool, and everyone's."""
        return [empty_pool(like, batch, self.width, self.warp.size) for _ in range(2)]

    def share(self, maps: Tensor, lidar2ego: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [self.warp(maps, lidar2ego)], []

    def add(self, pools: list[Pool], messages: Sequence[Tensor], present: Tensor, is_ego: Tensor) -> list[Pool]:
        (own, everyone), (maps,) = pools, messages
        query = torch.where(is_ego, maps, own.mean)
        logits = (query * maps).sum(1, keepdim=True) * self.width**-0.5
        return [own._replace(mean=query), everyone.including(maps, logits, present)]

    def finish(self, pools: list[Pool]) -> Tensor:
        return pools[1].mean
