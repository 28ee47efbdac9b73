"""The convolutional blocks of SiMO's bird's-eye networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.layers import mlp, normed
from edgerun.models.simo.config import SimoConfig


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


class Residual(nn.Module):
    """ReLU of the sum of `layers`, normalised, and a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers, nn.BatchNorm2d(outputs))
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.shortcut.extend([convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, maps: Tensor) -> Tensor:
        return functional.relu(self.body(maps) + self.shortcut(maps))


def basic_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    layers = *normed(convolution(inputs, outputs, 3, stride)), convolution(outputs, outputs, 3)
    return Residual(inputs, outputs, stride, *layers)


def resnext_block(inputs: int, outputs: int, stride: int, config: SimoConfig) -> nn.Module:
    inner = config.level_expansion * outputs
    grouped = convolution(inner, inner, 3, stride, config.level_groups)
    layers = *normed(convolution(inputs, inner, 1)), *normed(grouped), convolution(inner, outputs, 1)
    return Residual(inputs, outputs, stride, *layers)


class ConvNextBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.mlp = mlp(width, 4 * width, width, nn.GELU)
        self.scale = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = self.scale * self.mlp(self.norm(self.spatial(maps).permute(0, 2, 3, 1)))
        return maps + change.permute(0, 3, 1, 2)


class Levels(nn.ModuleList):
    """Stages in a row, of which every one's output is kept."""

    def forward(self, maps: Tensor) -> list[Tensor]:
        levels = [maps]
        for stage in self:
            levels.append(stage(levels[-1]))
        return levels[1:]


class Neck(nn.Module):
    """Brings all levels to the finest one's size and joins them."""

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        self.ups = nn.ModuleList(
            nn.Sequential(*normed(nn.ConvTranspose2d(width, config.neck_width, 1 << i, 1 << i, bias=False), 1e-3))
            for i, width in enumerate(config.level_widths)
        )
        joined, width = config.neck_width * len(self.ups), config.head_width
        self.shrink = nn.Sequential(
            nn.Conv2d(joined, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU()
        )

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        joined: Tensor = self.shrink(torch.cat([up(level) for up, level in zip(self.ups, levels, strict=True)], 1))
        return joined


def sensor_backbone(inputs: int, blocks: int, config: SimoConfig) -> nn.Module:
    """From a sensor's grid to its map, at half the size. With attention fusion the levels come before the fusion."""
    widths = config.level_widths
    if config.fusion == "pyramid":
        rest = (basic_block(widths[0], widths[0], 1) for _ in range(blocks - 1))
        return nn.Sequential(basic_block(inputs, widths[0], 2), *rest)
    stages = Levels()
    for before, width, count in zip((inputs, *widths), widths, config.level_blocks, strict=False):
        convolutions = [convolution(before, width, 3, 2), *(convolution(width, width, 3) for _ in range(count))]
        stages.append(nn.Sequential(*(layer for each in convolutions for layer in normed(each, 1e-3))))
    return nn.Sequential(stages, Neck(config))
