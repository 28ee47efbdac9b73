"""What the two detection heads have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgerun.models.layers import MASKED, normed
from edgerun.models.swan.config import SwanConfig

# Every class starts at a chance of 1%, or the background would swamp the first steps.
PRIOR_LOGIT = -4.6

Parts = tuple[Tensor, ...]  # each (batch, N, width)


class Tokens(NamedTuple):
    features: Tensor  # (batch, N, head_width)
    places: Tensor  # (batch, N, width): where each token is, in the head's own terms


class Head(nn.Module, ABC):
    part_widths: tuple[int, ...]  # of what a sensor's data gives each token

    def __init__(self, config: SwanConfig) -> None:
        super().__init__()
        self.config = config
        inputs, kernel = config.head_width * len(config.bev_widths), config.neck_kernel
        self.bev = nn.Sequential(*normed(nn.Conv2d(inputs, config.head_width, kernel, 1, kernel // 2, bias=False)))

    def freeze(self) -> None:
        """Work out once what depends only on the weights, which must not change afterwards."""

    @abstractmethod
    def lidar_parts(self, bev: Tensor) -> Parts:
        """One token a cell of the neck's map, in row-major order."""

    @abstractmethod
    def camera_parts(self, views: Tensor, projections: Tensor) -> Parts:
        """One token a cell of each view's map (batch * views, width, rows, columns)."""

    def tokens(self, parts: Parts, projections: Tensor) -> Tokens:
        """From LiDAR's parts and the cameras', joined."""
        return Tokens(*parts)

    @abstractmethod
    def queries(self, projections: Tensor) -> Tensor:
        """Each query's position code, which does not depend on the tokens."""

    @abstractmethod
    def forward(self, queries: Tensor, tokens: Tokens, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (layers, batch, Q, classes) and box codes: of every decoder layer in training, else of the last."""

    @abstractmethod
    def auxiliary_loss(
        self, tokens: Tokens, valid: Tensor, projections: Tensor, labels: Tensor, codes: Tensor
    ) -> Tensor:
        """A loss that needs no matching, and so teaches from the first step. Labels and codes are the truth."""


def key_bias(valid: Tensor) -> Tensor:
    """What attention adds for each token. In training, a float `valid` weighs the tokens."""
    return valid.clamp(min=1e-20).log() if valid.is_floating_point() else torch.where(valid, 0.0, MASKED)


def as_tokens(maps: Tensor, batch: int) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(batch, -1, maps.shape[1])
