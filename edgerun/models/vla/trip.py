"""A vehicle on a course: where everything is, what its camera sees, and how it has done so far."""

import math
from dataclasses import dataclass

import numpy as np

from edgerun.models.data import street as streets
from edgerun.models.data.simulation import Rig, observe
from edgerun.models.vla import vehicle as vehicles
from edgerun.models.vla.course import LANE_OFFSET_M, LENGTH_M, Course, make_course
from edgerun.models.vla.vehicle import PERIOD_S, Vehicle, to_ego
from edgerun.plan import Array

TIME_LIMIT_S = 60.0
COLLISION_PENALTY = 0.5
LANE_PENALTY = 0.1
_IN_LANE_M = (streets.LANE_M - vehicles.WIDTH_M) / 2
_LOST_M = 4.0
_NEAREST_TARGET_M = 5.0


def camera_rig(camera_size: tuple[int, int]) -> Rig:
    """One camera with a view of 90 degrees, which sees objects up to 40 m away."""
    return Rig(1, *camera_size, lidar_columns=1, lidar_reach_m=20.0)


def target_distances_m(along_m: float, spacing_m: float) -> Array:
    """Targets stand at fixed places along the way. These are the next two that are not yet close."""
    return (math.ceil((along_m + _NEAREST_TARGET_M) / spacing_m) + np.arange(2)) * spacing_m


@dataclass(frozen=True)
class Snapshot:
    """Enough to draw one moment of a trip later."""

    course: Course
    pose: Array
    time_s: float
    obstacle_places_m: Array
    noise_seed: int

    def image(self, rig: Rig) -> Array:
        street, rng = self.course.street_with(self.obstacle_places_m), np.random.default_rng(self.noise_seed)
        sample = observe(street, rig, rng, time_s=self.time_s, path=lambda _: self.pose.tolist())
        return np.ascontiguousarray(sample.images[0, :, :, ::-1])


class Trip:
    """No seed gives a course for scoring that training sees."""

    def __init__(self, seed: int, index: int, *, training: bool) -> None:
        self.rng = np.random.default_rng([training, seed, index])
        self.course, self._training = make_course(self.rng), training
        lane = self.course.lane
        x_m, y_m = lane.at(0.0).tolist()
        self.vehicle = Vehicle(x_m, y_m, float(np.interp(0.0, lane.along_m, lane.headings)))
        self.frames, self.along_m, self.aside_m = 0, 0.0, 0.0
        self.lane_departures = 0
        self.struck: set[int] = set()

    @property
    def time_s(self) -> float:
        return self.frames * PERIOD_S

    @property
    def ended(self) -> bool:
        return self.along_m >= LENGTH_M or abs(self.aside_m) > _LOST_M or self.time_s >= TIME_LIMIT_S

    @property
    def completion(self) -> float:
        return min(max(self.along_m / LENGTH_M, 0.0), 1.0)

    @property
    def score(self) -> float:
        return max(self.completion - COLLISION_PENALTY * len(self.struck) - LANE_PENALTY * self.lane_departures, 0.0)

    def snapshot(self) -> Snapshot:
        places_m = self.course.obstacle_places_m()
        return Snapshot(self.course, self.vehicle.pose, self.time_s, places_m, int(self.rng.integers(2**32)))

    def readings(self, target_spacing_m: float) -> dict[str, Array]:
        """The model's inputs, less the image."""
        targets_m = self.course.lane.at(target_distances_m(self.along_m, target_spacing_m))
        return {
            "speed_m_s": np.array(self.vehicle.speed_m_s, np.float32),
            "targets_m": to_ego(targets_m, self.vehicle.pose),
            "pose": self.vehicle.pose.astype(np.float32),
            "time_ns": np.array(round(self.time_s * 1e9), np.int64),
        }

    def inputs(self, rig: Rig, target_spacing_m: float) -> dict[str, Array]:
        return {"image": self.snapshot().image(rig), **self.readings(target_spacing_m)}

    def move(self, curvature: float, speed_m_s: float) -> None:
        self.vehicle.move(curvature, speed_m_s)
        self.frames += 1
        was_in_lane = abs(self.aside_m) <= _IN_LANE_M
        self.along_m, self.aside_m = self.course.lane.locate(self.vehicle.x_m, self.vehicle.y_m)
        self.lane_departures += was_in_lane and abs(self.aside_m) > _IN_LANE_M
        for obstacle in self.course.obstacles:
            obstacle.move(self.along_m, PERIOD_S)
        if not self._training:  # nobody scores those, and there are thousands
            self._note_collisions()

    def _note_collisions(self) -> None:
        """Boxes are compared in the road's own coordinates, along it and across it."""
        street = self.course.street_with(self.course.obstacle_places_m())
        station_m = self.course.lane.station(self.along_m)
        ahead_m = (street.stations_m + street.speeds_m_s * self.time_s - station_m) / math.cos(
            street.road.heading(station_m)
        )
        across_m = street.offsets_m - LANE_OFFSET_M - self.aside_m
        reach_m = (street.sizes_m[:, :2] + (vehicles.LENGTH_M, vehicles.WIDTH_M)) / 2
        touching = (np.abs(ahead_m) < reach_m[:, 0]) & (np.abs(across_m) < reach_m[:, 1])
        self.struck.update(np.flatnonzero(touching[1:]).tolist())
