"""The controller, which scores all 20 layers from a glance at both sensors, and the gates that skip some more."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgerun.models.layers import mlp, normed
from edgerun.models.pillars import Pillars, to_map
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.layer_names import CAMERA_LAYERS, LAYER_BUDGETS, LAYER_NAMES
from edgerun.nn import gated

# The corruption classifier's labels, as published. Snow and LiDAR fog are not drawn here.
CORRUPTION_LABELS = ("clean", "beams", "dark", "snow", "fog", "lidar-fog", "camera-blur", "lidar-blur")
SCORE_LIMIT = 3.0


def bounded(scores: Tensor) -> Tensor:
    """Training sees bounded scores. Inference ranks them unbounded, because tanh saturates into ties."""
    return SCORE_LIMIT * scores.tanh()


class Assessment(NamedTuple):
    context: Tensor  # (batch, 4 * control_width): both sensors' quality, and the budget
    scores: Tensor  # (batch, 20): LiDAR's layers, then the camera's


class Controller(nn.Module):
    def __init__(self, config: SwanConfig) -> None:
        super().__init__()
        self.config = config
        width, pool, grid = config.control_width, config.control_pool, config.grid

        def pooled(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, 3, 3), nn.BatchNorm2d(outputs), nn.MaxPool2d(pool), nn.ReLU()]

        self.lidar = nn.Sequential(*pooled(config.lidar_width, width), *pooled(width, 1))
        self.lidar_summary = nn.Linear((grid.rows // (3 * pool) ** 2) * (grid.columns // (3 * pool) ** 2), width)
        rows, columns = (size // 9 for size in config.input_size)
        tile = min(rows, 8), min(columns, 16)
        self.camera = nn.Sequential(
            *normed(nn.Conv2d(3, width, 3, 3)),
            *normed(nn.Conv2d(width, width, 3, 3)),
            *normed(nn.Conv2d(width, 3, tile, tile)),
        )
        self.camera_summary = nn.Linear(config.cameras * 3 * (rows // tile[0]) * (columns // tile[1]), width)
        self.budgets = nn.Parameter(torch.randn(len(LAYER_BUDGETS), 2 * width))
        self.scores = mlp(4 * width, width, len(LAYER_NAMES), bias=False)
        self.corruption = mlp(4 * width, width, len(CORRUPTION_LABELS))

    def forward(
        self,
        pillars: Pillars,
        images: Tensor,
        has_lidar: Tensor | bool,
        has_camera: Tensor | bool,
        budget_index: Tensor,
    ) -> Assessment:
        """`budget_index` (batch,) points into LAYER_BUDGETS."""
        batch = len(budget_index)
        absent = images.new_zeros(batch, self.config.control_width)

        def lidar_quality() -> Tensor:
            seen = self.lidar(to_map(pillars.features, pillars.slots, self.config.grid))
            quality: Tensor = self.lidar_summary(seen.reshape(batch, -1))
            return quality

        def camera_quality() -> Tensor:
            quality: Tensor = self.camera_summary(self.camera(images).reshape(batch, -1))
            return quality

        lidar = gated(has_lidar, lidar_quality, name="lidar_quality", otherwise=absent)
        camera = gated(has_camera, camera_quality, name="camera_quality", otherwise=absent)
        context = torch.cat([lidar, camera, self.budgets.index_select(0, budget_index)], 1)
        return Assessment(context, self.scores(context))


class SkipGate(nn.Module):
    """One sensor's gate, shared by its layers. A layer runs unless its logit is negative."""

    count_codes: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.context = nn.Linear(4 * width, width)
        self.decide = mlp(4 * width, width, 1)
        counts = CAMERA_LAYERS + 1
        angles = torch.arange(counts)[:, None] * counts ** (-torch.arange(width // 4) / (width // 4))
        self.register_buffer("count_codes", torch.cat([angles.sin(), angles.cos()], 1))

    def circumstances(self, context: Tensor, selected: Tensor, other_selected: Tensor) -> Tensor:
        """(batch, layers, 3 * width): all that the gate knows of each layer before any has run."""
        batch, layers = selected.shape
        chosen, index = selected.long(), torch.arange(layers, device=selected.device)
        remaining = (chosen[:, None] * (index >= index[:, None])).sum(2)
        parts = [
            self.count_codes[other_selected.long().sum(1, keepdim=True)],
            self.context(context)[:, None],
            self.count_codes[None, :layers],
            (2.0 * chosen - 1)[..., None].expand(-1, -1, self.count_codes.shape[1]),
            self.count_codes[remaining],
        ]
        return torch.cat([part.expand(batch, layers, -1) for part in parts], 2)

    def forward(self, summary: Tensor, circumstances: Tensor) -> Tensor:
        logits: Tensor = self.decide(torch.cat([summary, circumstances], 1))[:, 0]
        return logits
