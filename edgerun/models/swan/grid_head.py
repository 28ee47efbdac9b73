"""The tiny model's head. CMT's learned queries take days to find their objects; these take minutes.

Each token points at the centre of the object that it shows. A query a grid cell attends to the tokens that point
near it. An auxiliary heat map teaches the tokens directly.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.boxes import CODE_SIZE
from edgerun.models.cameras import pixel_rays, project
from edgerun.models.layers import MASKED, attend, grid_points, mlp
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.head import PRIOR_LOGIT, Head, Parts, Tokens, as_tokens, key_bias

REACH_CELLS = 0.75
TYPICAL_DEPTH_M = 10.0
# Of each attention head's value: the token's x and y, and a one that measures the weight given to real tokens.
GEOMETRY = 3


class GridHead(Head):
    cells_m: Tensor
    pixels: Tensor

    def __init__(self, config: SwanConfig) -> None:
        super().__init__(config)
        width, heads = config.head_width, config.head_heads
        self.part_widths = (width, 2)
        self.cell_m = config.pillar_m[0] * 2 ** len(config.bev_widths)
        cell_size_m = torch.tensor(config.pillar_m[:2]) * 2 ** len(config.bev_widths)
        cells_m = torch.tensor(config.range_low_m[:2]) + (grid_points(*config.bev_size) + 0.5) * cell_size_m
        self.register_buffer("cells_m", cells_m, persistent=False)
        self.register_buffer("pixels", (grid_points(*config.view_size) + 0.5) * config.camera_stride, persistent=False)
        self.lidar_pointer, self.camera_pointer = nn.Linear(width, 2), nn.Linear(width, 2)
        self.ray_code, self.ground_code = nn.Linear(3, width), mlp(2, width, width)
        self.row_code = nn.Parameter(torch.zeros(len(self.pixels), width))
        self.heat = nn.Linear(width, len(config.classes))
        self.key, self.value = nn.Linear(width, width), nn.Linear(width, width - GEOMETRY * heads)
        self.mix, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.neighbours = nn.Conv2d(width, width, 3, padding=1)
        self.feed_forward = mlp(width, 2 * width, width)
        self.classes, self.codes = nn.Linear(width, len(config.classes)), nn.Linear(width, CODE_SIZE)
        for scorer in (self.heat, self.classes):
            nn.init.constant_(scorer.bias, PRIOR_LOGIT)
        for pointer in (self.lidar_pointer, self.camera_pointer, self.codes):
            nn.init.zeros_(pointer.weight)

    def lidar_parts(self, bev: Tensor) -> Parts:
        features = as_tokens(self.bev(bev), len(bev))
        return features, self.cells_m + self.lidar_pointer(features)

    def camera_parts(self, views: Tensor, projections: Tensor) -> Parts:
        features = as_tokens(views, len(views)).unflatten(0, projections.shape[:2]) + self.row_code
        sideways, log_depth = (0.25 * self.camera_pointer(features)).split(1, -1)
        shift = torch.cat([sideways * self.config.camera_stride, torch.zeros_like(sideways)], -1)
        origin, directions = pixel_rays(projections, self.pixels + shift)
        places_m = origin + directions * TYPICAL_DEPTH_M * log_depth.clamp(-3, 2).exp()
        return (features + self.ray_code(directions)).flatten(1, 2), places_m[..., :2].flatten(1, 2)

    def queries(self, projections: Tensor) -> Tensor:
        codes: Tensor = self.ground_code(self.cells_m / TYPICAL_DEPTH_M).expand(len(projections), -1, -1)
        return codes

    def forward(self, queries: Tensor, tokens: Tokens, valid: Tensor) -> tuple[Tensor, Tensor]:
        heads, cells = self.config.head_heads, self.cells_m / self.cell_m
        places = tokens.places / self.cell_m
        geometry = functional.pad(places, (0, 1), value=1.0)[:, :, None].expand(-1, -1, heads, -1)
        values = torch.cat([self.value(tokens.features).unflatten(2, (heads, -1)), geometry], 3).flatten(2)
        # One token of zeros takes the attention of a query that has nothing near it.
        keys, values = (functional.pad(part, (0, 0, 0, 1)) for part in (self.key(tokens.features), values))
        mixed = attend(queries, keys, values, heads, self._nearness(places.detach(), valid)).unflatten(2, (heads, -1))
        content, place, weight = mixed[..., :-GEOMETRY], mixed[..., -GEOMETRY:-1], mixed[..., -1:]
        offsets = place - weight * cells[:, None]
        hidden = self.norm(queries + self.mix(torch.cat([content, offsets, weight], 3).flatten(2)))
        # Neighbouring queries settle which of them reports an object.
        grid = hidden.transpose(1, 2).unflatten(2, self.config.bev_size)
        hidden = hidden + as_tokens(self.neighbours(grid).relu(), len(hidden))
        hidden = hidden + self.feed_forward(hidden)
        centres_m = (cells + offsets[:, :, 0] / (weight[:, :, 0] + 0.05)) * self.cell_m
        return self.classes(hidden)[None], (self.codes(hidden) + functional.pad(centres_m, (0, CODE_SIZE - 2)))[None]

    def _nearness(self, places: Tensor, valid: Tensor) -> Tensor:
        """The attention bias, built from a term a grid row and a term a grid column."""
        cells = (self.cells_m / self.cell_m).unflatten(0, self.config.bev_size)
        across = (places[:, None, :, 0] - cells[0, :, :1]).square() * (-0.5 / REACH_CELLS**2)
        down = (places[:, None, :, 1] - cells[:, 0, 1:]).square() * (-0.5 / REACH_CELLS**2)
        across = across + key_bias(valid)[:, None]
        across, down = (functional.pad(term.clamp(min=MASKED), (0, 1)) for term in (across, down))
        return (down[:, :, None] + across[:, None]).flatten(1, 2)[:, None]

    def auxiliary_loss(
        self, tokens: Tokens, valid: Tensor, projections: Tensor, labels: Tensor, codes: Tensor
    ) -> Tensor:
        """Teaches each `valid` token the class and centre of the object nearest to it, on the ground or in view."""
        radii_m = codes[..., 2].exp() / 2
        on_ground = torch.cdist(self.cells_m[None], codes[..., :2]) / radii_m.clamp(min=0.6 * self.cell_m)[:, None]
        pixels, depths = project(projections, codes[:, None, :, [0, 1, 4]])
        focal = torch.linalg.cross(projections[..., 0, :3], projections[..., 2, :3]).norm(dim=-1, keepdim=True)
        half_sizes_m = torch.stack([0.7 * radii_m, codes[..., 5].exp() / 2], -1)[:, None]
        radii = (half_sizes_m * (focal / depths.clamp(min=1))[..., None]).clamp(min=0.6 * self.config.camera_stride)
        in_view = ((self.pixels[:, None] - pixels[:, :, None]) / radii[:, :, None]).norm(dim=-1)
        in_view = in_view.masked_fill(depths[:, :, None] < 1, torch.inf).flatten(1, 2)
        distance, nearest = torch.cat([on_ground, in_view], 1).masked_fill(labels[:, None] < 0, torch.inf).min(2)
        heat = torch.exp(-(distance**2)) * valid

        logits = self.heat(tokens.features).float()
        wanted = functional.one_hot(labels.clamp(min=0).gather(1, nearest), logits.shape[2]) * heat[..., None]
        surprise = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        heat_loss = (surprise * (logits.sigmoid() - wanted) ** 2 * valid[..., None]).sum()
        miss_m = (tokens.places - codes[..., :2].gather(1, nearest[..., None].expand(-1, -1, 2))).abs().sum(2)
        loss: Tensor = (2 * heat_loss + 0.5 * (heat * miss_m.log1p()).sum()) / heat.sum().clamp(min=1)
        return loss
