"""The camera branch: a Swin transformer whose blocks are gated, and its neck."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.layers import Attention, grid_points, mlp
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.layer_names import LIDAR_LAYERS
from edgerun.models.swan.routing import Router, run_layer

PATCH = 4
OTHER_REGION = -100.0


class SwinBlock(nn.Module):
    """Works on (images, tokens, width) of one map size, so padding, shifting and cutting windows are one gather."""

    sources: Tensor
    places: Tensor
    offsets: Tensor
    region_bias: Tensor | None

    def __init__(self, width: int, heads: int, size: tuple[int, int], window: int, shift: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.position_bias = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, heads))
        self.feed_forward = mlp(width, 4 * width, width, nn.GELU)

        def windows(cells: Tensor) -> Tensor:
            return cells.unfold(0, window, window).unfold(1, window, window).reshape(-1, window**2)

        count = size[0] * size[1]
        tokens = torch.arange(count).reshape(size)
        tokens = functional.pad(tokens, (0, -size[1] % window, 0, -size[0] % window), value=count)
        sources = windows(tokens.roll((-shift, -shift), (0, 1))).flatten()
        self.register_buffer("sources", sources, persistent=False)
        self.register_buffer("places", sources.argsort()[:count], persistent=False)
        column, row = grid_points(window, window).long().T
        offsets = (row[:, None] - row + window - 1) * (2 * window - 1) + column[:, None] - column + window - 1
        self.register_buffer("offsets", offsets, persistent=False)
        # The shift brings opposite edges of the map into one window, where they must not see each other.
        wrapped_rows, wrapped_columns = (torch.arange(length) >= length - shift for length in tokens.shape)
        region = windows(2 * wrapped_rows[:, None] + wrapped_columns)
        region_bias = OTHER_REGION * (region[:, None, :, None] != region[:, None, None, :])
        self.register_buffer("region_bias", region_bias if shift else None, persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        images, count, width = hidden.shape
        normalised = self.norm1(hidden)
        if len(self.sources) > count:
            normalised = functional.pad(normalised, (0, 0, 0, 1))
        windows = normalised.index_select(1, self.sources).reshape(-1, len(self.offsets), width)
        bias = self.position_bias[self.offsets].permute(2, 0, 1)[None]
        if self.region_bias is not None:
            bias = (bias + self.region_bias).repeat(images, 1, 1, 1)
        mixed = self.attention(windows, windows, windows, bias)
        hidden = hidden + mixed.reshape(images, -1, width).index_select(1, self.places)
        result: Tensor = hidden + self.feed_forward(self.norm2(hidden))
        return result


class PatchMerge(nn.Module):
    def __init__(self, width: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        images, count, width = hidden.shape
        quads = hidden.reshape(-1, 2, self.size[1] // 2, 2, width).permute(0, 2, 3, 1, 4)
        merged: Tensor = self.reduction(self.norm(quads.reshape(images, count // 4, 4 * width)))
        return merged


class Swin(nn.Module):
    def __init__(self, config: SwanConfig) -> None:
        super().__init__()
        self.config = config
        width, heads, window = config.camera_width, config.camera_heads, config.camera_window
        self.patches, self.patch_norm = nn.Conv2d(3, width, PATCH, PATCH), nn.LayerNorm(width)
        self.blocks, self.merges = nn.ModuleList(), nn.ModuleList()
        size = config.input_size[0] // PATCH, config.input_size[1] // PATCH
        for stage, depth in enumerate(config.camera_depths):
            if stage:
                self.merges.append(PatchMerge(width, size))
                width, heads, size = 2 * width, 2 * heads, (size[0] // 2, size[1] // 2)
            self.blocks.extend(SwinBlock(width, heads, size, window, i % 2 * (window // 2)) for i in range(depth))
        self.fine_norm, self.coarse_norm = nn.LayerNorm(width // 2), nn.LayerNorm(width)

    def forward(self, images: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """The last two stages' maps for fitted images (batch * views, 3, height, width)."""
        config = self.config
        batch = len(images) // config.cameras
        # One row a sample, so that a sample's decision covers all its views.
        hidden = self.patch_norm(self.patches(images).flatten(2).transpose(1, 2)).unflatten(0, (batch, -1))
        outputs, first = [], 0
        for stage, depth in enumerate(config.camera_depths):
            if stage:
                hidden = _over_views(self.merges[stage - 1], hidden)
            for index in range(first, first + depth):
                block = partial(_over_views, self.blocks[index])
                hidden = run_layer(router, LIDAR_LAYERS + index, block, self._summarise, hidden)
            outputs.append(hidden.flatten(0, 1))
            first += depth
        rows, columns = config.view_size
        fine = self.fine_norm(outputs[-2]).transpose(1, 2).unflatten(2, (rows, columns))
        return fine, self.coarse_norm(outputs[-1]).transpose(1, 2).unflatten(2, (rows // 2, columns // 2))

    def _summarise(self, hidden: Tensor) -> Tensor:
        return hidden[..., : self.config.control_width].mean((1, 2))


def _over_views(layer: nn.Module, hidden: Tensor) -> Tensor:
    result: Tensor = layer(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
    return result


class CameraNeck(nn.Module):
    def __init__(self, config: SwanConfig) -> None:
        super().__init__()
        width, fine_width = config.head_width, config.camera_width << (len(config.camera_depths) - 2)
        self.fine, self.coarse = nn.Conv2d(fine_width, width, 1), nn.Conv2d(2 * fine_width, width, 1)
        self.output = nn.Conv2d(width, width, config.neck_kernel, padding=config.neck_kernel // 2)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        joined: Tensor = self.output(self.fine(fine) + functional.interpolate(self.coarse(coarse), scale_factor=2))
        return joined
