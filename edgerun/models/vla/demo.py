"""The demo: the exported tiny model drives one simulated course, and explains every frame."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from edgerun import Runtime
from edgerun.models.vla.config import VlaConfig
from edgerun.models.vla.driver import SITUATIONS, Driver
from edgerun.models.vla.evaluate import layers_run
from edgerun.models.vla.exporting import switches
from edgerun.models.vla.trip import Trip, camera_rig
from edgerun.models.vla.vehicle import controls
from edgerun.plan import Array


@dataclass(frozen=True)
class Moment:
    inputs: dict[str, Array]
    route_m: Array
    sentence: str
    ran: Array  # a bool a layer
    situation: str
    latency_ms: float


def demo_drive(runtime: Runtime, config: VlaConfig, seed: int) -> tuple[list[Moment], Trip]:
    trip, rig, moments = Trip(seed, 0, training=False), camera_rig(config.camera_size), []
    driver = Driver(trip, config)
    while not trip.ended:
        inputs = trip.inputs(rig, config.target_spacing_m)
        frame = runtime.run(inputs | switches(explain=True))
        route_m, sentence = frame.outputs["route_m"], config.vocabulary.decode(frame.outputs["explanation"])
        ran, situation = layers_run(frame, config), driver.advise().situation
        moments.append(Moment(inputs, route_m, sentence, ran, situation, frame.latency_ms))
        trip.move(*controls(route_m, frame.outputs["speed_m"]))
    return moments, trip


def situation_rows(moments: Sequence[Moment]) -> list[dict[str, Any]]:
    return [
        {
            "situation": situation,
            "frames": len(own),
            "layers": statistics.fmean(moment.ran.sum() for moment in own),
            "latency_ms": statistics.median(moment.latency_ms for moment in own),
        }
        for situation in SITUATIONS
        if (own := [moment for moment in moments if moment.situation == situation])
    ]
