"""CMT's head: learned queries that attend to all tokens, located by codes of ground position and camera ray."""

import math

import torch
from torch import Tensor, nn

from edgerun.models.cameras import pixel_rays, project
from edgerun.models.detection_loss import paired_loss
from edgerun.models.layers import MASKED, Attention, grid_points, interleaved_waves, mlp
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.head import PRIOR_LOGIT, Head, Parts, Tokens, as_tokens, key_bias

RAY_DEPTHS = 64
BRANCH_WIDTH = 64
DENOISING_GROUPS = 10
DENOISING_RADIUS = 0.75  # in halves of the box's size
# The published names. Joined, they are read as a box code, so `height` is log length and `dim[1]` is z.
BOX_BRANCHES = {"center": 2, "height": 1, "dim": 3, "rot": 2, "vel": 2}


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = Attention(width, heads), Attention(width, heads)
        self.feed_forward = mlp(width, 4 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def forward(
        self, hidden: Tensor, queries: Tensor, query_bias: Tensor | None, keys: Tensor, values: Tensor, bias: Tensor
    ) -> Tensor:
        located = hidden + queries
        hidden = self.norms[0](hidden + self.self_attention(located, located, hidden, query_bias))
        hidden = self.norms[1](hidden + self.cross_attention(hidden + queries, keys, values, bias))
        result: Tensor = self.norms[2](hidden + self.feed_forward(hidden))
        return result


def _branch(width: int, outputs: int, bias: float = 0.0) -> nn.Module:
    last = nn.Linear(BRANCH_WIDTH, outputs)
    nn.init.constant_(last.bias, bias)
    return nn.Sequential(nn.Linear(width, BRANCH_WIDTH, bias=False), nn.LayerNorm(BRANCH_WIDTH, 1e-6), nn.ReLU(), last)


class CmtHead(Head):
    low_m: Tensor
    span_m: Tensor
    cells: Tensor
    pixels: Tensor
    cell_codes: Tensor | None

    def __init__(self, config: SwanConfig) -> None:
        super().__init__(config)
        width = config.head_width
        self.part_widths = (width,)
        self.references = nn.Parameter(torch.rand(config.queries, 3))
        self.ground_code, self.ray_code = mlp(2 * width, width, width), mlp(3 * RAY_DEPTHS, 4 * width, width)
        self.layers = nn.ModuleList(DecoderLayer(width, config.head_heads) for _ in range(config.decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.branches = nn.ModuleList(
            nn.ModuleDict(
                {name: _branch(width, size) for name, size in BOX_BRANCHES.items()}
                | {"classes": _branch(width, len(config.classes), PRIOR_LOGIT)}
            )
            for _ in self.layers
        )
        low_m, (rows, columns) = torch.tensor(config.range_low_m), config.bev_size
        constants = {
            "low_m": low_m,
            "span_m": torch.tensor(config.range_high_m) - low_m,
            "cells": (grid_points(rows, columns) + 0.5) / torch.tensor([columns, rows]),
            "pixels": grid_points(*config.view_size) * config.camera_stride,
            "cell_codes": None,
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def freeze(self) -> None:
        with torch.no_grad():
            self.cell_codes = self._ground(self.cells)

    def lidar_parts(self, bev: Tensor) -> Parts:
        return (as_tokens(self.bev(bev), len(bev)),)

    def camera_parts(self, views: Tensor, projections: Tensor) -> Parts:
        return (as_tokens(views, len(projections)),)

    def tokens(self, parts: Parts, projections: Tensor) -> Tokens:
        """The places follow from the calibration alone. Outside the sensors' gates, a frame need not touch them."""
        cells = self._ground(self.cells) if self.cell_codes is None or self.training else self.cell_codes
        rays = self._rays(projections, self.pixels).flatten(1, 2)
        return Tokens(parts[0], torch.cat([cells.expand(len(projections), -1, -1), rays], 1))

    def queries(self, projections: Tensor) -> Tensor:
        return self._locate(self.references.clamp(0, 1)[None], projections)

    def forward(self, queries: Tensor, tokens: Tokens, valid: Tensor) -> tuple[Tensor, Tensor]:
        return self._decode(queries, self.references.clamp(0, 1), tokens, valid)

    def auxiliary_loss(
        self, tokens: Tokens, valid: Tensor, projections: Tensor, labels: Tensor, codes: Tensor
    ) -> Tensor:
        """Denoising: a query placed near a true centre should find that box, and one placed far from it nothing."""
        count = labels.shape[1]
        groups = min(max(self.config.queries // count, 1), DENOISING_GROUPS)
        labels, codes = labels.repeat(1, groups), codes.repeat(1, groups, 1)
        jitter = 2 * torch.rand_like(codes[..., :3]) - 1
        centres_m = codes[..., [0, 1, 4]] + jitter * codes[..., [2, 3, 5]].exp() / 2
        references = ((centres_m - self.low_m) / self.span_m).clamp(0, 1)
        real, group = labels >= 0, torch.arange(groups, device=labels.device).repeat_interleave(count)
        same_group = torch.where((group[:, None] == group) & real[:, None, None], 0.0, MASKED)
        results = self._decode(self._locate(references, projections), references, tokens, valid, same_group)
        near = (jitter.norm(dim=2) <= DENOISING_RADIUS)[real].nonzero().flatten()
        losses = [
            paired_loss(logits[real], found[real], near, labels[real][near], codes[real][near])
            for logits, found in zip(*results, strict=True)
        ]
        return torch.stack(losses).sum()

    def _locate(self, references: Tensor, projections: Tensor) -> Tensor:
        pixels, depths = project(projections, self.low_m + references[:, None] * self.span_m)
        size = pixels.new_tensor(self.config.input_size[::-1])
        seen = (((pixels >= 0) & (pixels < size)).all(-1) & (depths > 0))[..., None]
        # A pixel far outside the image would overflow FP16 before the mask removed it.
        rays = self._rays(projections, torch.where(seen, pixels, 0.0))
        return self._ground(references[..., :2]) + (rays * seen).sum(1)

    def _decode(
        self, queries: Tensor, references: Tensor, tokens: Tokens, valid: Tensor, query_bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        keys, bias = tokens.features + tokens.places, key_bias(valid)[:, None, None]
        hidden, results = torch.zeros_like(queries), []
        for layer, branches in zip(self.layers, self.branches, strict=True):
            hidden = layer(hidden, queries, query_bias, keys, tokens.features, bias)
            if self.training or layer is self.layers[-1]:
                results.append(self._predict(self.norm(hidden), references, branches))
        logits, codes = zip(*results, strict=True)
        return torch.stack(logits), torch.stack(codes)

    def _predict(self, hidden: Tensor, references: Tensor, branches: nn.Module) -> tuple[Tensor, Tensor]:
        *parts, logits = (branch(hidden) for branch in branches.children())
        codes = torch.cat(parts, -1).float()
        reference_logits = (references.clamp(min=1e-5) / (1 - references).clamp(min=1e-5)).log()
        anchored = self.low_m + (codes[..., :3] + reference_logits).sigmoid() * self.span_m
        return logits, torch.cat([anchored, codes[..., 3:]], -1)

    def _ground(self, xy: Tensor) -> Tensor:
        # The published divisors grow linearly, unlike a transformer's.
        width = self.config.head_width
        divisors = 1 + 2 * torch.arange(width // 2, device=xy.device) / width
        x, y = interleaved_waves(2 * math.pi * xy[..., None] / divisors).unbind(-2)
        codes: Tensor = self.ground_code(torch.cat([y, x], -1))
        return codes

    def _rays(self, projections: Tensor, pixels: Tensor) -> Tensor:
        origin, directions = pixel_rays(projections, pixels)
        steps = torch.arange(RAY_DEPTHS, device=pixels.device)[:, None]
        depths_m = 1 + steps * ((self.config.range_high_m[0] - 1) / RAY_DEPTHS)
        points = origin.unsqueeze(-2) + directions.unsqueeze(-2) * depths_m
        codes: Tensor = self.ray_code(((points - self.low_m) / self.span_m).flatten(-2))
        return codes
