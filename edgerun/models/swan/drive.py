"""The demo: a simulated drive through the exported tiny model, while its sensors and its budget change."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import edgerun
from edgerun.models.arithmetic import route_gflops
from edgerun.models.data.corruptions import CONDITIONS
from edgerun.models.data.sample import Sample
from edgerun.models.data.simulation import observe
from edgerun.models.data.street import make_street
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.layer_names import LAYER_NAMES
from edgerun.models.swan.sources import frame_inputs, simulated_rig
from edgerun.plan import Array

FRAME_PERIOD_S = 0.2
FRAMES_A_LEG = 8


class Leg(NamedTuple):
    title: str
    condition: str
    budget: int
    has_camera: bool = True


LEGS = (
    Leg("Clear day", "clean", 16),
    Leg("Fog", "fog", 4),
    Leg("LiDAR down to 4 beams", "beams", 4),
    Leg("Cameras lost", "clean", 8, has_camera=False),
    Leg("Cheapest level", "clean", 1),
)


@dataclass(frozen=True)
class Moment:
    leg: Leg
    sample: Sample
    outputs: dict[str, Array]
    ran: Array  # (20,) bool
    gflops: float
    latency_ms: float


def drive(bundle: Path, config: SwanConfig, seed: int, engine: str) -> Iterator[Moment]:
    rng = np.random.default_rng(seed)
    street, rig = make_street(rng, reach_m=200.0), simulated_rig(config)
    with edgerun.load(bundle, engine=engine) as runtime:
        for index in range(len(LEGS) * FRAMES_A_LEG):
            leg = LEGS[index // FRAMES_A_LEG]
            sample = CONDITIONS[leg.condition](observe(street, rig, rng, time_s=index * FRAME_PERIOD_S), rng)
            inputs = frame_inputs(sample) | {"has_camera": np.array(leg.has_camera)}
            frame = runtime.run(inputs, budget=leg.budget)
            ran = np.array([bool(frame.route.get(name)) for name in LAYER_NAMES])
            yield Moment(
                leg, sample, frame.outputs, ran, route_gflops(runtime.workspace.plan, frame.route), frame.latency_ms
            )
