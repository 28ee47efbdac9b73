"""Seeded streets: a winding road, its traffic and its surroundings, at any time and for any observer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgerun.plan import Array

CLASSES = ("car", "truck", "bicycle", "pedestrian")
CAR, TRUCK, BICYCLE, PEDESTRIAN, POLE, BUSH, BUILDING = range(7)
SIZES_M = np.array(
    [(4.5, 1.9, 1.6), (6.5, 2.4, 2.7), (1.8, 0.7, 1.6), (0.7, 0.7, 1.75), (0.3, 0.3, 4), (1.6, 1.4, 1.1), (12, 6, 7)]
)
LANE_M = 3.5
KERB_M = 8.5
PAVEMENT_M = 12.5


@dataclass(frozen=True)
class Road:
    """The centre line is y = amplitude * sin(wavenumber * x + phase). A station is a value of x."""

    amplitude_m: float
    wavenumber: float
    phase: float

    def heading(self, station_m: Any) -> Any:
        return np.arctan(self.amplitude_m * self.wavenumber * np.cos(self.wavenumber * station_m + self.phase))

    def position(self, station_m: Any, offset_m: Any) -> tuple[Any, Any]:
        """The world's x and y at `offset_m` to the left of the centre line."""
        heading = self.heading(station_m)
        return station_m - offset_m * np.sin(heading), self._centre(station_m) + offset_m * np.cos(heading)

    def offset(self, x_m: Any, y_m: Any) -> Any:
        """About how far to the left of the centre line a place is."""
        return (y_m - self._centre(x_m)) * np.cos(self.heading(x_m))

    def _centre(self, station_m: Any) -> Any:
        return self.amplitude_m * np.sin(self.wavenumber * station_m + self.phase)


@dataclass(frozen=True)
class Street:
    """One entry an object in each array. Object 0 is a car at station 0; any vehicle can carry the sensors."""

    road: Road
    kinds: Array
    stations_m: Array
    offsets_m: Array
    speeds_m_s: Array
    turns: Array  # yaw against the road
    sizes_m: Array
    colours: Array  # BGR, 0 to 1
    sun_azimuth: float
    brightness: float

    def boxes(self, time_s: float = 0.0) -> Array:
        """Every object in the world's frame, whose ground is z = 0."""
        stations_m = self.stations_m + self.speeds_m_s * time_s
        heading = self.road.heading(stations_m)
        x, y = self.road.position(stations_m, self.offsets_m)
        velocity = self.speeds_m_s, self.speeds_m_s * np.tan(heading)
        return np.column_stack([x, y, np.zeros_like(x), self.sizes_m, heading + self.turns, *velocity])


@dataclass(frozen=True)
class _Row:
    """Objects along one side of the road. They share a speed, so they never run into each other."""

    offset_m: float
    sway_m: float
    top_speed_m_s: float
    gap_m: float
    kinds: tuple[int, ...]


_TRAFFIC = (CAR, CAR, CAR, TRUCK)
_ROWS = (
    _Row(LANE_M / 2, 0.25, 9.0, 22.0, _TRAFFIC),
    _Row(4.4, 0.3, 5.0, 36.0, (BICYCLE,)),
    _Row(6.9, 0.3, 0.0, 22.0, _TRAFFIC),
    _Row(KERB_M + 0.4, 0.1, 0.0, 30.0, (POLE,)),
    _Row(10.7, 1.1, 1.5, 20.0, (PEDESTRIAN, PEDESTRIAN, PEDESTRIAN, BICYCLE)),
    _Row(13.8, 0.5, 0.0, 24.0, (BUSH, BUSH, PEDESTRIAN)),
    _Row(19.5, 1.0, 0.0, 10.0, (BUILDING,)),
)


def make_street(rng: np.random.Generator, reach_m: float = 30.0) -> Street:
    """A street with objects from station -`reach_m` to `reach_m`. Traffic keeps to the right."""
    objects: list[tuple[float, ...]] = []
    for row in _ROWS:
        for side in (-1, 1):
            speed_m_s = -side * row.top_speed_m_s * rng.uniform(0.4, 1)
            centre_m = rng.uniform(-1, 1) * row.gap_m if objects else 0.0
            for direction in (1, -1):
                edge_m = centre_m
                if direction == 1 and not objects:
                    objects.append((CAR, 0.0, side * row.offset_m, speed_m_s, 0.0, *SIZES_M[CAR]))
                while direction * edge_m < reach_m:
                    kind = row.kinds[rng.integers(len(row.kinds))]
                    size_m = SIZES_M[kind] * rng.uniform(0.88, 1.12, 3)
                    # The first gap also clears object 0, which stands where the row starts.
                    gap_m = 1 + rng.uniform(0, row.gap_m) if edge_m != centre_m else 3 + rng.uniform(0, row.gap_m / 2)
                    station_m = edge_m + direction * (gap_m + size_m[0] / 2)
                    edge_m = station_m + direction * size_m[0] / 2
                    turn = (side > 0) * np.pi + rng.normal(0, 0.5 if kind in (PEDESTRIAN, BUSH) else 0.04)
                    offset_m = side * row.offset_m + rng.uniform(-1, 1) * row.sway_m
                    objects.append((kind, station_m, offset_m, speed_m_s, turn, *size_m))
    table = np.array(objects)
    kinds = table[:, 0].astype(np.int64)
    colours = rng.uniform(0.05, 0.95, (len(table), 3))
    colours[kinds == BUSH] = colours[kinds == BUSH] * 0.2 + (0.1, 0.35, 0.1)
    colours[kinds == BUILDING] = colours[kinds == BUILDING] * 0.25 + 0.45
    colours[kinds == POLE] = 0.55
    return Street(
        road=Road(rng.uniform(0, 12), rng.uniform(0.02, 0.04), rng.uniform(0, 2 * np.pi)),
        kinds=kinds,
        stations_m=table[:, 1],
        offsets_m=table[:, 2],
        speeds_m_s=table[:, 3],
        turns=table[:, 4],
        sizes_m=table[:, 5:],
        colours=colours,
        sun_azimuth=rng.uniform(0, 2 * np.pi),
        brightness=rng.uniform(0.8, 1.1),
    )
