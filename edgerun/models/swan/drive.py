"""The demo: a simulated drive through the exported tiny model, while its sensors and its budget change."""

import time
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
GOVERNED_FRAMES = 160
_CALIBRATION_RATE_HZ = 50
_DEADLINE_OVER_LARGEST = 2.5
_ROOM_OVER_SMALLEST = 1.35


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


@dataclass(frozen=True)
class Governed:
    """The drive's last stretch, where frames reach the detector later and later, and the governor picks the budget."""

    deadline_ms: float
    delays_ms: list[float]
    frames: list[edgerun.Frame]


def drive(bundle: Path, config: SwanConfig, seed: int, engine: str) -> tuple[list[Moment], Governed]:
    rng = np.random.default_rng(seed)
    street, rig = make_street(rng, reach_m=200.0), simulated_rig(config)
    measured = edgerun.calibrate(bundle, rate_hz=_CALIBRATION_RATE_HZ, seconds_per_budget=0, engine=engine).budgets
    deadline_ms = _DEADLINE_OVER_LARGEST * measured[-1].latency_ms
    moments = []
    with edgerun.load(bundle, engine=engine) as runtime:
        for index in range(len(LEGS) * FRAMES_A_LEG):
            leg = LEGS[index // FRAMES_A_LEG]
            sample = CONDITIONS[leg.condition](observe(street, rig, rng, time_s=index * FRAME_PERIOD_S), rng)
            frame = runtime.run(frame_inputs(sample) | {"has_camera": np.array(leg.has_camera)}, budget=leg.budget)
            ran = np.array([bool(frame.route.get(name)) for name in LAYER_NAMES])
            gflops = route_gflops(runtime.workspace.plan, frame.route)
            moments.append(Moment(leg, sample, frame.outputs, ran, gflops, frame.latency_ms))

    longest_ms = deadline_ms - _ROOM_OVER_SMALLEST * measured[0].latency_ms
    delays_ms = np.interp(
        np.linspace(0, 1, GOVERNED_FRAMES), [0.1, 0.45, 0.55, 0.8], [0, longest_ms, longest_ms, 0]
    ).tolist()
    frames = []
    with edgerun.load(bundle, engine=engine, deadline_ms=deadline_ms) as runtime:
        for index, delay_ms in enumerate(delays_ms):
            inputs = frame_inputs(observe(street, rig, rng, time_s=(len(moments) + index / 4) * FRAME_PERIOD_S))
            frames.append(runtime.run(inputs, arrived_ns=time.monotonic_ns() - int(delay_ms * 1e6)))
    return moments, Governed(deadline_ms, delays_ms, frames)
