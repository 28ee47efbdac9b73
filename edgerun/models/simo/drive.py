"""The demo: a simulated drive through the exported tiny model, while sensors and vehicles drop out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import edgerun
from edgerun.models.arithmetic import route_gflops
from edgerun.models.data.fleet import Scene, choose_observers, observe_together
from edgerun.models.data.street import make_street
from edgerun.models.simo.config import SimoConfig
from edgerun.models.simo.sources import frame_inputs, simulated_rig
from edgerun.plan import Array

FRAME_PERIOD_S = 0.1
FRAMES_A_LEG = 8
# Slow traffic keeps oncoming collaborators near for the whole drive.
_SPEED_SHARE = 0.4


class Leg(NamedTuple):
    title: str
    condition: str
    budget: int


LEGS = (
    Leg("All sensors", "both", 4),
    Leg("Cameras lost", "lidar", 4),
    Leg("LiDARs lost", "camera", 4),
    Leg("Nearest collaborator only", "both", 1),
    Leg("Radio lost", "alone", 4),
)


@dataclass(frozen=True)
class Moment:
    leg: Leg
    scene: Scene
    outputs: dict[str, Array]
    ran: Array  # (2, vehicles) bool: the LiDAR encoder, then the camera encoder
    gflops: float
    latency_ms: float


def drive(bundle: Path, config: SimoConfig, seed: int, engine: str) -> list[Moment]:
    rng, rig = np.random.default_rng(seed), simulated_rig(config)
    street = make_street(rng, reach_m=100.0)
    street = replace(street, speeds_m_s=_SPEED_SHARE * street.speeds_m_s)
    observers = choose_observers(street, config.vehicles, rig.lidar_reach_m, rng)
    count, moments = len(LEGS) * FRAMES_A_LEG, []
    with edgerun.load(bundle, engine=engine) as runtime:
        for index in range(count):
            leg = LEGS[index // FRAMES_A_LEG]
            scene = observe_together(street, rig, observers, rng, time_s=(index - count / 2) * FRAME_PERIOD_S)
            inputs = frame_inputs(scene, config, leg.condition)
            frame = runtime.run(inputs, budget=leg.budget)
            ran = np.stack([inputs["has_lidar"], inputs["has_camera"]]) & frame.outputs["used"]
            gflops = route_gflops(runtime.workspace.plan, frame.route)
            moments.append(Moment(leg, scene, frame.outputs, ran, gflops, frame.latency_ms))
    return moments
