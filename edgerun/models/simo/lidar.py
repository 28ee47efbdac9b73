"""The LiDAR encoder: PointPillars on a dense grid."""

import torch
from torch import Tensor, nn

from edgerun.models.layers import flat_rows
from edgerun.models.pillars import PointLayer, place_points
from edgerun.models.simo.blocks import sensor_backbone
from edgerun.models.simo.config import SimoConfig

POINT_COLUMNS = 4


class LidarEncoder(nn.Module):
    """Each pillar is the maximum over all its points, so their order does not matter."""

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        self.grid = config.grid
        self.point_layer = PointLayer(POINT_COLUMNS + 6, config.point_width)
        self.backbone = sensor_backbone(config.point_width, config.lidar_blocks, config)

    def forward(self, points: Tensor, point_counts: Tensor) -> Tensor:
        """Maps of `points` (batch, P, 4), of which the first `point_counts` (batch,) rows count."""
        grid, batch = self.grid, len(points)
        points, valid, cell, off_centre = place_points(points, point_counts, grid)
        # Metres across the range would drown the other columns at the start of training.
        reach_m = max(map(abs, grid.low_m + grid.high_m))
        rows = torch.cat([points * points.new_tensor([1 / reach_m, 1 / reach_m, 1, 1]), off_centre], -1).flatten(0, 1)
        # Each sample has one spare cell, which collects the points that are left out.
        cell, cell_count = flat_rows(cell, grid.cell_count + 1), batch * (grid.cell_count + 1)
        if self.training:
            # Batch statistics must not see the padding.
            rows, cell = rows[valid.flatten()], cell[valid.flatten()]
        off_centre = rows[:, POINT_COLUMNS:]
        counted = torch.cat([off_centre, torch.ones_like(rows[:, :1])], 1)
        sums = rows.new_zeros(cell_count, 4).index_add(0, cell, counted).index_select(0, cell)
        features = self.point_layer(torch.cat([rows, off_centre - sums[:, :3] / sums[:, 3:]], 1))
        pillars = features.new_zeros(cell_count, features.shape[1])
        pillars = pillars.scatter_reduce(0, cell[:, None].expand_as(features), features, "amax")
        maps: Tensor = self.backbone(without_spare_cell(pillars, batch, grid.rows, grid.columns))
        return maps


def without_spare_cell(cells: Tensor, batch: int, rows: int, columns: int) -> Tensor:
    """(batch * (rows * columns + 1), width) as (batch, width, rows, columns)."""
    return cells.reshape(batch, rows * columns + 1, -1)[:, :-1].reshape(batch, rows, columns, -1).permute(0, 3, 1, 2)
