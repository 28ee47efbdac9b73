"""Several vehicles' frames of one moment, and simulated streets seen that way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from scipy.spatial.distance import cdist

from edgerun.models.data import street as streets
from edgerun.models.data.sample import Sample, move_boxes
from edgerun.models.data.simulation import Rig, observe
from edgerun.plan import Array

# No two vehicles' centres are this close, and a LiDAR is nearer than this to its own vehicle's.
SAME_VEHICLE_M = 1.5
# Keeps these streets apart from those of `SimulatedStreets` with the same seed.
_STREAM = 1

Scene = Sequence[Sample]  # the ego first; each vehicle's boxes are the other vehicles that it sees itself


class Scenes(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Scene: ...


def lidar2ego(scene: Scene) -> Array:
    """(vehicles, 4, 4): from each vehicle's LiDAR frame to the first's."""
    poses = np.stack([view.lidar2global for view in scene])
    return np.asarray(np.linalg.inv(poses[0]) @ poses, np.float32)


def shared_boxes(scene: Scene) -> Array:
    """Every vehicle that one of the scene's sees, once, in the ego's frame. The ego is not among them."""
    boxes = np.concatenate([move_boxes(view.boxes, move) for view, move in zip(scene, lidar2ego(scene), strict=True)])
    repeated = np.triu(cdist(boxes[:, :2], boxes[:, :2]) < SAME_VEHICLE_M, 1).any(0)
    shared: Array = boxes[~repeated & (np.hypot(boxes[:, 0], boxes[:, 1]) >= SAME_VEHICLE_M)]
    return shared


class SimulatedFleets:
    """`count` streets, each seen from up to `vehicles` of its cars, which hide things from one another.

    The collaborators are drawn from the cars within the ego's LiDAR reach. Cars and trucks are one class. No seed gives
    a validation street that training sees.
    """

    def __init__(self, rig: Rig, vehicles: int, count: int, seed: int, *, training: bool) -> None:
        self.rig, self.vehicles, self.count, self.seed, self.training = rig, vehicles, count, seed, training

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Scene:
        rng = np.random.default_rng([self.training, self.seed, range(self.count)[index], _STREAM])
        street = streets.make_street(rng, 2 * self.rig.lidar_reach_m)
        observers = choose_observers(street, self.vehicles, self.rig.lidar_reach_m, rng)
        return observe_together(street, self.rig, observers, rng, token=f"fleet-{self.seed}-{index}")


def choose_observers(street: streets.Street, count: int, reach_m: float, rng: np.random.Generator) -> list[int]:
    """Object 0, then other cars within `reach_m` of it along the road."""
    cars = np.flatnonzero((street.kinds == streets.CAR) & (np.abs(street.stations_m) < reach_m))
    return [0, *rng.permutation(cars[1:])[: count - 1].tolist()]


def observe_together(
    street: streets.Street,
    rig: Rig,
    observers: Sequence[int],
    rng: np.random.Generator,
    *,
    time_s: float = 0.0,
    token: str = "",
) -> Scene:
    def vehicles_only(view: Sample) -> Sample:
        boxes = view.boxes[view.labels <= streets.TRUCK]
        return replace(view, boxes=boxes, labels=np.zeros(len(boxes), np.int64))

    return [vehicles_only(observe(street, rig, rng, observer=each, time_s=time_s, token=token)) for each in observers]
