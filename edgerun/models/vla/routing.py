"""The small networks that choose a frame's layers: deviation tokens, the budget scheduler and the router."""

import math

import torch
from torch import Tensor, nn

from edgerun.models.layers import Attention, mlp
from edgerun.models.vla.config import ACTIONS, VlaConfig
from edgerun.models.vla.history import History

QUERY_SPREAD = 0.3


def learned_tokens(count: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(1, count, width) * QUERY_SPREAD)


class _PlanDeviation(nn.Module):
    def __init__(self, channels: int, config: VlaConfig) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(channels, config.head_width // 4, 3, padding=1)
        self.mlp = mlp(config.head_width // 4, config.head_width, config.width, nn.SiLU)

    def forward(self, deviation: Tensor) -> Tensor:
        token: Tensor = self.mlp(self.convolution(deviation.transpose(1, 2)).mean(2))
        return token


class Deviations(nn.Module):
    def __init__(self, config: VlaConfig) -> None:
        super().__init__()
        self.attention = Attention(config.width, config.scene_heads)
        self.scene = mlp(3 * config.width, 4 * config.head_width, config.width, nn.SiLU)
        self.route, self.speed = _PlanDeviation(2, config), _PlanDeviation(1, config)

    def forward(self, image_tokens: Tensor, history: History) -> tuple[Tensor, Tensor]:
        """The scene, route and speed tokens, and what the history's attention found in the image."""
        mean = image_tokens.mean(1)
        attended = self.attention(history.scene[:, None], image_tokens, image_tokens)[:, 0]
        scene = self.scene(torch.cat([mean, attended, mean - attended], 1))
        tokens = [scene, self.route(history.route_deviation_m), self.speed(history.speed_deviation_m_s)]
        return torch.stack(tokens, 1), attended


class Scheduler(nn.Module):
    """Scores the budgets from the hidden states of the three deviation tokens and its own query."""

    def __init__(self, config: VlaConfig) -> None:
        super().__init__()
        width = config.width
        self.query = learned_tokens(1, width)
        self.mix = nn.Sequential(nn.LayerNorm(4 * width), nn.Linear(4 * width, width), nn.SiLU(), nn.LayerNorm(width))
        self.score = mlp(width, config.head_width, ACTIONS, nn.SiLU)

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.score(self.mix(hidden.flatten(1)))
        return logits


class Router(nn.Module):
    """Scores the layers after the prefix from its query's hidden state and the budget's code."""

    waves: Tensor

    def __init__(self, config: VlaConfig) -> None:
        super().__init__()
        width, frequencies, counts = config.width, config.head_width // 4, config.routed_layers + 1
        self.query = learned_tokens(1, width)
        angles = torch.outer(
            2 * math.pi * torch.arange(counts) / counts, 1e4 ** -(torch.arange(frequencies) / frequencies)
        )
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)
        self.encoder = nn.Sequential(nn.LayerNorm(2 * frequencies), mlp(2 * frequencies, width, width, nn.SiLU))
        self.score = nn.Sequential(
            nn.LayerNorm(2 * width), mlp(2 * width, config.head_width, config.routed_layers, nn.SiLU)
        )

    def budget_code(self, routed_count: Tensor) -> Tensor:
        code: Tensor = self.encoder(self.waves.index_select(0, routed_count))
        return code

    def forward(self, hidden: Tensor, budget_code: Tensor) -> Tensor:
        logits: Tensor = self.score(torch.cat([hidden, budget_code], 1))
        return logits
