"""Drives to learn from, and those of the rule-based driver through simulated courses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from edgerun.models.vla.config import VlaConfig
from edgerun.models.vla.driver import Driver
from edgerun.models.vla.trip import Trip, camera_rig
from edgerun.models.vla.vehicle import controls
from edgerun.plan import Array

# Slowly wandering errors in curvature (1/m) and speed (m/s), so that the labels show how to recover.
_DISTURBANCE = np.array([0.11, 2.5])
_DISTURBANCE_KEPT = 0.85
_NO_PUSH_WITHIN_M = 2.0
_KEPT_IMAGE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Drive:
    """Each array has one entry a frame."""

    readings: dict[str, Array]  # the model's inputs, less the image
    route_m: Array
    speed_m: Array
    explanations: Sequence[str]  # empty for a frame that has none
    image: Callable[[int], Array]

    def __len__(self) -> int:
        return len(self.route_m)

    def inputs(self, frame: int) -> dict[str, Array]:
        return {"image": self.image(frame), **{name: values[frame, ...] for name, values in self.readings.items()}}


def simulated_drive(config: VlaConfig, seed: int, index: int, *, training: bool = True) -> Drive:
    """Images are drawn when they are asked for, and small ones are then kept."""
    trip = Trip(seed, index, training=training)
    driver, rig = Driver(trip, config), camera_rig(config.camera_size)
    spread, disturbance = _DISTURBANCE * trip.rng.uniform(0, 1, 2), np.zeros(2)
    snapshots, readings, advice = [], [], []
    while not trip.ended:
        snapshots.append(trip.snapshot())
        readings.append(trip.readings(config.target_spacing_m))
        advice.append(now := driver.advise())
        disturbance = _DISTURBANCE_KEPT * disturbance + (1 - _DISTURBANCE_KEPT**2) ** 0.5 * trip.rng.normal(0, spread)
        curvature, speed_m_s = controls(now.route_m, now.speed_m)
        push_m_s = disturbance[1] if now.gap_m > _NO_PUSH_WITHIN_M else 0.0
        trip.move(curvature + disturbance[0], max(speed_m_s + push_m_s, 0.0))

    def image(frame: int) -> Array:
        return snapshots[frame].image(rig)

    return Drive(
        readings={name: np.stack([reading[name] for reading in readings]) for name in readings[0]},
        route_m=np.stack([step.route_m for step in advice]),
        speed_m=np.stack([step.speed_m for step in advice]),
        explanations=[step.explanation for step in advice],
        image=cache(image) if 3 * rig.height * rig.width <= _KEPT_IMAGE_BYTES else image,
    )
