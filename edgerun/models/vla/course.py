"""Seeded courses: a simulated street with straights and turns, and obstacles that block the lane for a while."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgerun.models.data import street as streets
from edgerun.models.data.street import Road, Street
from edgerun.plan import Array

LENGTH_M = 160.0
STEP_M = 0.25
LANE_OFFSET_M = -streets.LANE_M / 2
_MARGIN_M = 60.0  # of road before the start and after the finish
_MAX_HEADING = 0.7  # a street's road is a function of x
_ASIDE_M = -6.0
_STEPS_OUT_AT_M = 40.0
_NOTICES_AT_M = 15.0
_SIDEWAYS_M_S = 1.5


@dataclass(frozen=True)
class TabledRoad(Road):
    """A centre line through given points, in place of the sine."""

    x_m: Array = field(default_factory=lambda: np.zeros(1))
    y_m: Array = field(default_factory=lambda: np.zeros(1))
    headings: Array = field(default_factory=lambda: np.zeros(1))

    def heading(self, station_m: Any) -> Any:
        return np.interp(station_m, self.x_m, self.headings)

    def _centre(self, station_m: Any) -> Any:
        return np.interp(station_m, self.x_m, self.y_m)


@dataclass(frozen=True)
class Lane:
    """The middle of the ego vehicle's lane, tabled by the distance along it from the start."""

    along_m: Array
    stations_m: Array
    points_m: Array
    headings: Array
    curvatures: Array  # 1/m, positive to the left

    def at(self, along_m: Any) -> Array:
        return np.stack([np.interp(along_m, self.along_m, axis) for axis in self.points_m.T], -1)

    def station(self, along_m: Any) -> Any:
        return np.interp(along_m, self.along_m, self.stations_m)

    def locate(self, x_m: float, y_m: float) -> tuple[float, float]:
        """How far along the lane a place is, and how far to the left of its middle."""
        x_away, y_away = x_m - self.points_m[:, 0], y_m - self.points_m[:, 1]
        nearest = np.argmin(x_away * x_away + y_away * y_away)
        cos, sin = math.cos(self.headings[nearest]), math.sin(self.headings[nearest])
        x, y = x_away[nearest], y_away[nearest]
        return float(self.along_m[nearest] + x * cos + y * sin), float(y * cos - x * sin)


@dataclass
class Obstacle:
    """It blocks the lane until the ego vehicle has been near for `patience_s`, and then moves aside."""

    kind: int
    size_m: Array
    along_m: float
    offset_m: float  # from the road's centre line
    blocking_offset_m: float
    speed_m_s: float
    patience_s: float

    def move(self, ego_along_m: float, period_s: float) -> None:
        ahead_m = self.along_m - self.size_m[0] / 2 - ego_along_m
        if ahead_m > _STEPS_OUT_AT_M:
            return
        if ahead_m < _NOTICES_AT_M:
            self.patience_s -= period_s
        goal_m, reach_m = self.blocking_offset_m if self.patience_s > 0 else _ASIDE_M, _SIDEWAYS_M_S * period_s
        self.offset_m += min(max(goal_m - self.offset_m, -reach_m), reach_m)
        if self.offset_m > _ASIDE_M:
            self.along_m += self.speed_m_s * period_s


@dataclass(frozen=True)
class Course:
    lane: Lane
    street: Street  # object 0 stands for the ego vehicle, and the last ones are the obstacles
    obstacles: list[Obstacle]

    def street_with(self, obstacle_places_m: Array) -> Street:
        """The street with each obstacle at its (distance along the lane, offset)."""
        first = len(self.street.kinds) - len(self.obstacles)
        along_m, offsets_m = obstacle_places_m.T
        return replace(
            self.street,
            stations_m=np.concatenate([self.street.stations_m[:first], self.lane.station(along_m)]),
            offsets_m=np.concatenate([self.street.offsets_m[:first], offsets_m]),
        )

    def obstacle_places_m(self) -> Array:
        return np.array([(obstacle.along_m, obstacle.offset_m) for obstacle in self.obstacles])


def make_course(rng: np.random.Generator) -> Course:
    road, lane = _make_road(rng)
    obstacles = _make_obstacles(rng)
    street = streets.make_street(rng, float(road.x_m[-1]))
    stations_m = lane.station([obstacle.along_m for obstacle in obstacles])
    # Only obstacles use the right half of the road, and nothing is parked where they pull over.
    past_m = street.stations_m[:, None] - stations_m
    in_the_way = (street.offsets_m > -5.5) | ((street.offsets_m > -8) & ((past_m > -8) & (past_m < 30)).any(1))
    kept = ~(in_the_way & (street.offsets_m < 0))
    kept[0] = True
    added = {
        "kinds": [obstacle.kind for obstacle in obstacles],
        "stations_m": stations_m,
        "offsets_m": [obstacle.offset_m for obstacle in obstacles],
        "speeds_m_s": np.zeros(len(obstacles)),
        "turns": rng.normal(0, 0.04, len(obstacles)),
        "sizes_m": [obstacle.size_m for obstacle in obstacles],
        "colours": rng.uniform(0.05, 0.95, (len(obstacles), 3)),
    }
    columns: dict[str, Any] = {name: np.concatenate([getattr(street, name)[kept], new]) for name, new in added.items()}
    return Course(lane, replace(street, road=road, **columns), obstacles)


def _make_road(rng: np.random.Generator) -> tuple[TabledRoad, Lane]:
    count = round((LENGTH_M + 2 * _MARGIN_M) / STEP_M)
    side = rng.choice([-1, 1])
    first_heading = heading = side * rng.uniform(0.3, _MAX_HEADING)
    bends = [0.0] * round(rng.uniform(0, 40) / STEP_M)
    while len(bends) < count:
        side = -side
        turn = side * rng.uniform(0.3, _MAX_HEADING) - heading
        steps = round(abs(turn) * rng.uniform(14, 26) / STEP_M)
        bends += [turn / steps / STEP_M] * steps + [0.0] * round(rng.uniform(35, 75) / STEP_M)
        heading += turn
    curvatures = np.array(bends[:count])
    headings = first_heading + curvatures.cumsum() * STEP_M
    x_m, y_m = np.cos(headings).cumsum() * STEP_M, np.sin(headings).cumsum() * STEP_M
    road = TabledRoad(0.0, 0.0, 0.0, x_m - x_m[-1] / 2, y_m, headings)
    points_m = np.column_stack(road.position(road.x_m, LANE_OFFSET_M))
    along_m = ((1 - curvatures * LANE_OFFSET_M) * STEP_M).cumsum() - _MARGIN_M
    return road, Lane(along_m, road.x_m, points_m, headings, curvatures)


def _make_obstacles(rng: np.random.Generator) -> list[Obstacle]:
    obstacles = []
    for along_m in (rng.uniform(30, 65), rng.uniform(100, 135)):
        kind = int(rng.integers(len(streets.CLASSES)))
        walks = kind == streets.PEDESTRIAN
        blocking_m = LANE_OFFSET_M + rng.uniform(-0.5, 0.5)
        size_m = streets.SIZES_M[kind] * rng.uniform(0.88, 1.12, 3)
        speed_m_s = 0.0 if walks or rng.random() < 0.5 else rng.uniform(1, 2.5)
        start_m = _ASIDE_M if walks else blocking_m
        obstacles.append(Obstacle(kind, size_m, along_m, start_m, blocking_m, speed_m_s, rng.uniform(2.5, 4.5)))
    return obstacles
