"""The simulated vehicle, and the controller that follows waypoints."""

import math
from dataclasses import dataclass

import numpy as np

from edgerun.models.data import street as streets
from edgerun.plan import Array

PERIOD_S = 0.2
LENGTH_M, WIDTH_M = (float(size) for size in streets.SIZES_M[streets.CAR, :2])
STANDSTILL_M_S = 0.4
_LOOK_AHEAD_M = 4.0
_MAX_CURVATURE = 0.2
_SPEED_GAIN_PER_S = 3.0
_BRAKING_M_S2, _ACCELERATION_M_S2 = 6.0, 2.5


def controls(route_m: Array, speed_m: Array) -> tuple[float, float]:
    """The curvature that meets the route a little ahead, and the speed that the waypoints ask for."""
    x, y = route_m[np.abs(np.hypot(*route_m.T) - _LOOK_AHEAD_M).argmin()]
    speed_m_s = 2 * math.dist(speed_m[0], speed_m[2])
    return float(2 * y / max(x * x + y * y, 1.0)), speed_m_s if speed_m_s >= STANDSTILL_M_S else 0.0


def to_ego(points_m: Array, pose: Array) -> Array:
    cos, sin = math.cos(pose[2]), math.sin(pose[2])
    moved: Array = ((points_m - pose[:2]) @ np.array([[cos, -sin], [sin, cos]])).astype(np.float32)
    return moved


@dataclass
class Vehicle:
    x_m: float
    y_m: float
    yaw: float
    speed_m_s: float = 0.0

    @property
    def pose(self) -> Array:
        return np.array([self.x_m, self.y_m, self.yaw])

    def move(self, curvature: float, wanted_m_s: float) -> None:
        change_m_s2 = min(max(_SPEED_GAIN_PER_S * (wanted_m_s - self.speed_m_s), -_BRAKING_M_S2), _ACCELERATION_M_S2)
        distance_m = (self.speed_m_s + change_m_s2 * PERIOD_S / 2) * PERIOD_S
        turn = distance_m * min(max(curvature, -_MAX_CURVATURE), _MAX_CURVATURE)
        self.x_m += distance_m * math.cos(self.yaw + turn / 2)
        self.y_m += distance_m * math.sin(self.yaw + turn / 2)
        self.yaw += turn
        self.speed_m_s += change_m_s2 * PERIOD_S
