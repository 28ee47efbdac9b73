"""The rule-based driver whose waypoints and reasons the model learns. It knows where everything is."""

from dataclasses import dataclass

import numpy as np

from edgerun.models.data import street as streets
from edgerun.models.vla import vehicle as vehicles
from edgerun.models.vla.config import WAYPOINT_PERIOD_S, VlaConfig
from edgerun.models.vla.course import LANE_OFFSET_M
from edgerun.models.vla.trip import Trip
from edgerun.plan import Array

CRUISE_M_S = 7.0
SITUATIONS = STRAIGHT, TURN, OBSTACLE = "straight", "turn", "obstacle"
_SIDEWAYS_M_S2, _SLOWING_M_S2 = 1.2, 1.5
_STOPPING_GAP_M, _CLOSING_PER_S = 3.5, 0.5
_SAFE_CLEARANCE_M, _GAP_A_CLEARANCE = 0.3, 15.0
_WAITING_M_S = 1.5


@dataclass(frozen=True)
class Advice:
    route_m: Array
    speed_m: Array
    explanation: str
    situation: str
    gap_m: float


class Driver:
    """Its speed follows from the scene alone, so a model cannot learn it by copying the speedometer."""

    def __init__(self, trip: Trip, config: VlaConfig) -> None:
        self.trip, self.config = trip, config
        lane = trip.course.lane
        squared = _SIDEWAYS_M_S2 / np.maximum(np.abs(lane.curvatures), 1e-6) + 2 * _SLOWING_M_S2 * lane.along_m
        slowest_ahead = np.minimum.accumulate(squared[::-1])[::-1] - 2 * _SLOWING_M_S2 * lane.along_m
        self._limits_m_s = np.minimum(np.sqrt(slowest_ahead), CRUISE_M_S)

    def advise(self) -> Advice:
        trip, config, lane = self.trip, self.config, self.trip.course.lane
        gap_m, kind = self._nearest_obstacle()

        def limits_m_s(further_m: float) -> tuple[float, float]:
            for_obstacle = max(_CLOSING_PER_S * (gap_m - further_m - _STOPPING_GAP_M), 0.0)
            return float(np.interp(trip.along_m + further_m, lane.along_m, self._limits_m_s)), for_obstacle

        travelled_m = [0.0]
        for _ in range(config.speed_points):
            travelled_m.append(travelled_m[-1] + min(limits_m_s(travelled_m[-1])) * WAYPOINT_PERIOD_S)
        route_m = config.route_spacing_m * np.arange(config.route_points + 1)
        points_m = vehicles.to_ego(
            lane.at(trip.along_m + np.concatenate([route_m, travelled_m[1:]])), trip.vehicle.pose
        )
        # Speed waypoints start from the vehicle, even when it is off the middle of its lane.
        plan = points_m[1 : len(route_m)], points_m[len(route_m) :] - points_m[0]

        for_turn, for_obstacle = limits_m_s(0.0)
        if for_obstacle < for_turn:
            action = "stop" if for_obstacle < _WAITING_M_S else "slow"
            return Advice(*plan, f"{action} for {streets.CLASSES[kind]} ahead", OBSTACLE, gap_m)
        if for_turn < CRUISE_M_S:
            side = "left" if lane.curvatures[np.abs(lane.along_m - trip.along_m - 5) < 7].sum() > 0 else "right"
            return Advice(*plan, f"slow for {side} turn", TURN, gap_m)
        return Advice(*plan, "cruise on clear road", STRAIGHT, gap_m)

    def _nearest_obstacle(self) -> tuple[float, int]:
        """The gap between bumpers, and the kind. An obstacle counts as further away as it clears the lane."""
        gaps = [(np.inf, 0)]
        for obstacle in self.trip.course.obstacles:
            if (ahead_m := obstacle.along_m - self.trip.along_m) > 0:
                clearance_m = abs(obstacle.offset_m - LANE_OFFSET_M) - (obstacle.size_m[1] + vehicles.WIDTH_M) / 2
                gap_m = ahead_m - (obstacle.size_m[0] + vehicles.LENGTH_M) / 2
                gaps.append((gap_m + _GAP_A_CLEARANCE * max(clearance_m - _SAFE_CLEARANCE_M, 0.0), obstacle.kind))
        return min(gaps)
