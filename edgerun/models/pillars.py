"""Points to pillars to a bird's-eye map, with static shapes: prefix sums and scatters instead of `unique`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.data.point_files import MAX_RANGE_M
from edgerun.models.layers import flat_rows, take_rows
from edgerun.nn import check

POINT_COLUMNS = 5
# A raw sweep has ring numbers where merged sweeps have their time lag. No lag is this long, and its own is zero.
MAX_LAG_S = 2.0


@dataclass(frozen=True)
class PillarGrid:
    low_m: tuple[float, float, float]
    high_m: tuple[float, float, float]
    pillar_m: tuple[float, float, float]
    capacity: int

    @property
    def columns(self) -> int:
        return round((self.high_m[0] - self.low_m[0]) / self.pillar_m[0])

    @property
    def rows(self) -> int:
        return round((self.high_m[1] - self.low_m[1]) / self.pillar_m[1])

    @property
    def cell_count(self) -> int:
        return self.rows * self.columns


class Pillars(NamedTuple):
    """The occupied cells of each sample fill the first `count` slots, in row-major order."""

    features: Tensor  # (batch, capacity, width)
    cells: Tensor  # (batch, capacity): each slot's cell; 0 past the count
    slots: Tensor  # (batch, cells): each cell's slot; the capacity where it is empty
    total: Tensor  # (batch, 1): the count


def to_map(features: Tensor, slots: Tensor, grid: PillarGrid) -> Tensor:
    """Slot features (batch, N, width), N at least the count, as a (batch, width, rows, columns) map."""
    padded = functional.pad(features, (0, 0, 0, 1))
    cells = take_rows(padded, slots.clamp(max=features.shape[1]))
    return cells.reshape(len(features), grid.rows, grid.columns, -1).permute(0, 3, 1, 2)


class PlacedPoints(NamedTuple):
    points: Tensor  # (batch, P, columns): zeros where not valid
    valid: Tensor  # (batch, P): given, finite and in range
    cell: Tensor  # (batch, P): row-major; the number of cells where not valid
    off_centre: Tensor  # (batch, P, 3): from the pillar's centre


def place_points(points: Tensor, point_counts: Tensor, grid: PillarGrid) -> PlacedPoints:
    """`points` is (batch, P, columns), of which the first `point_counts` (batch,) rows count."""
    low, high, size = (points.new_tensor(values) for values in (grid.low_m, grid.high_m, grid.pillar_m))
    inside = ((points[..., :3] >= low) & (points[..., :3] < high)).all(-1)
    given = torch.arange(points.shape[1], device=points.device) < point_counts[:, None]
    finite = given & (points.abs() < torch.inf).all(-1)
    far = finite & (points[..., :3].abs() > MAX_RANGE_M).any(-1)
    check(
        4 * far.sum(1) <= finite.sum(1),
        f"many points lie beyond {MAX_RANGE_M:.0f} m; are they {points.shape[-1]} columns of float32?",
    )
    valid = finite & inside
    points = torch.where(valid[..., None], points, 0.0)
    last = points.new_tensor([grid.columns - 1, grid.rows - 1, 0])
    place = torch.minimum(((points[..., :3] - low) / size).floor(), last)
    cell = torch.where(valid, place[..., 1].long() * grid.columns + place[..., 0].long(), grid.cell_count)
    return PlacedPoints(points, valid, cell, points[..., :3] - (low + (place + 0.5) * size))


class PointLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs, eps=1e-3)

    def forward(self, rows: Tensor) -> Tensor:
        return functional.relu(self.norm(self.linear(rows)))


class PillarEncoder(nn.Module):
    """Two point layers, each averaged over the pillar. Points out of range or not finite are left out."""

    def __init__(self, grid: PillarGrid, hidden: int, width: int) -> None:
        super().__init__()
        self.grid, self.width = grid, width
        self.layers = nn.ModuleList([PointLayer(POINT_COLUMNS + 6, hidden), PointLayer(2 * hidden, width)])

    def empty(self, batch: int, device: torch.device) -> Pillars:
        grid = self.grid
        return Pillars(
            torch.zeros(batch, grid.capacity, self.width, device=device),
            torch.zeros(batch, grid.capacity, dtype=torch.int64, device=device),
            torch.full((batch, grid.cell_count), grid.capacity, device=device),
            torch.zeros(batch, 1, dtype=torch.int64, device=device),
        )

    def forward(self, points: Tensor, point_counts: Tensor) -> Pillars:
        """`points` is (batch, P, 5), of which the first `point_counts` (batch,) rows count."""
        grid = self.grid
        points, valid, cell, off_centre = place_points(points, point_counts, grid)
        has_rings = (points[..., 4:] > MAX_LAG_S).any(1, keepdim=True)
        points = torch.cat([points[..., :4], torch.where(has_rings, 0.0, points[..., 4:])], -1)
        cells, slots, total = self._assign_slots(cell)

        # Each sample has one spare slot, which collects the points that are left out.
        slot = flat_rows(slots.gather(1, cell), grid.capacity + 1)
        rows = torch.cat([points, off_centre], -1).flatten(0, 1)
        if self.training:
            # Batch statistics must not see the padding.
            rows, slot = rows[valid.flatten()], slot[valid.flatten()]

        def add_up(values: Tensor) -> Tensor:
            sums = torch.zeros(len(points) * (grid.capacity + 1), values.shape[1], device=values.device)
            return sums.index_add(0, slot, values.float())

        members = add_up(torch.ones_like(rows[:, :1])).clamp(min=1)
        # Offsets from the pillar's centre are small, so their mean loses less than that of the coordinates.
        raw, off_centre = rows[:, :POINT_COLUMNS], rows[:, POINT_COLUMNS:]
        off_mean = off_centre - (add_up(off_centre) / members).index_select(0, slot)
        hidden = self.layers[0](torch.cat([raw, off_mean, off_centre], 1))
        hidden = self.layers[1](torch.cat([hidden, (add_up(hidden) / members).index_select(0, slot)], 1))
        features = (add_up(hidden) / members).reshape(len(points), grid.capacity + 1, -1)
        return Pillars(features[:, :-1], cells, slots[:, :-1], total)

    def _assign_slots(self, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grid = self.grid
        hits = torch.zeros(len(cell), grid.cell_count + 1, dtype=torch.int32, device=cell.device)
        occupied = hits.scatter_add(1, cell, torch.ones_like(cell, dtype=torch.int32))[:, :-1] > 0
        running = occupied.int().cumsum(1, dtype=torch.int32).long()
        total = running[:, -1:]
        check(total <= grid.capacity, f"the points fill more than {grid.capacity} pillars; raise pillar_buckets")
        slots = torch.where(occupied, running - 1, grid.capacity).clamp(max=grid.capacity)
        numbers = torch.arange(grid.cell_count, device=cell.device).expand_as(slots)
        cells = slots.new_zeros(len(cell) * (grid.capacity + 1))
        cells = cells.index_put((flat_rows(slots, grid.capacity + 1),), numbers.flatten()).reshape(len(cell), -1)[
            :, :-1
        ]
        return cells, functional.pad(slots, (0, 1), value=grid.capacity), total.clamp(max=grid.capacity)
