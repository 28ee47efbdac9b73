"""SiMO, on simulated streets, with sensors dropping out from frame to frame."""

from dataclasses import replace
from itertools import cycle

import numpy as np

from benchmarks.race.terms import Arrays, Workload
from edgerun.models.loading import RANDOM
from edgerun.models.simo.exporting import export_arguments, with_every_input
from edgerun.models.simo.model import Simo, load_simo
from edgerun.models.simo.sources import frame_inputs, open_scenes

_CONDITIONS = ("both", "lidar", "camera-ego", "camera")


def timing_model(name: str, vehicles: int = 5) -> Simo:
    """Random weights score every anchor low, so the threshold goes, and suppression gets its full load."""
    tiny = name == "simo-tiny"
    loaded = load_simo(name, None if tiny else RANDOM)
    model = Simo(replace(loaded.config, vehicles=vehicles, min_score=loaded.config.min_score if tiny else 0.0))
    model.load_state_dict(loaded.state_dict())
    model.trained_stages = loaded.trained_stages
    return model.eval()


def workload(name: str) -> Workload:
    tiny, model = name == "simo-tiny", timing_model(name)
    config = model.config
    scenes = open_scenes(config, None, count=16 if tiny else 2, seed=0, training=False)
    frames = []
    for index, condition in zip(range(len(scenes)), cycle(_CONDITIONS)):
        scene = scenes[index]
        flags = {key: frame_inputs(scene, config, condition)[key] for key in ("has_lidar", "has_camera")}
        frames.append(with_every_input(frame_inputs(scene, config), config) | flags)
    note = f"{'Trained' if tiny else 'Random'} weights; {len(frames)} simulated frames, some with a sensor lost"
    difference = _detections_difference if tiny else _best_score_difference
    return Workload(name, note, export_arguments(model, frames[:1]), frames, [0, 2, 4], difference, needs_autocast=True)


def _best_score_difference(found: Arrays, expected: Arrays) -> float:
    """Random weights give thousands of nearly equal scores, so rounding decides which boxes stay."""
    gap = abs(found["scores"].max() - expected["scores"].max()) / max(expected["scores"].max(), 1e-6)
    return float(np.max([gap, (found["used"] != expected["used"]).any()]))


def _detections_difference(found: Arrays, expected: Arrays) -> float:
    """Boxes whose scores tie may swap places, so each is looked up."""
    boxes = expected["boxes"][expected["valid"], None, :6]
    gaps = (np.abs(found["boxes"][:, :6] - boxes) / (1 + np.abs(boxes))).max(2).min(1)
    return float(np.max([_best_score_difference(found, expected), np.median(gaps) if len(gaps) else 0.0]))
