"""Scenes for a configuration, from an OPV2V folder or from simulated streets, and as a bundle takes them."""

from pathlib import Path

import numpy as np

from edgerun.models.data.fleet import Scene, Scenes, SimulatedFleets, lidar2ego
from edgerun.models.data.sample import Sample, check_fits, spread_evenly
from edgerun.models.data.simulation import RING_ELEVATIONS, Rig
from edgerun.models.simo.config import SimoConfig
from edgerun.models.simo.names import CONDITIONS
from edgerun.plan import Array

MAX_LIDAR_COLUMNS = 1800


def simulated_rig(config: SimoConfig) -> Rig:
    columns = min(max(config.max_points // len(RING_ELEVATIONS), 1), MAX_LIDAR_COLUMNS)
    reach_m = float(np.abs([config.range_low_m[:2], config.range_high_m[:2]]).max()) + 4
    return Rig(config.cameras, *config.camera_size, columns, reach_m)


class _Checked:
    """At most `count` scenes of `source`, spread evenly over it."""

    def __init__(self, source: Scenes, config: SimoConfig, count: int | None) -> None:
        self.source, self.config, self.indices = source, config, spread_evenly(len(source), count)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Scene:
        scene, config = self.source[self.indices[index]], self.config
        for view in scene:
            check_fits(view, config.cameras, config.camera_size, config.max_points)
        return scene


def open_scenes(config: SimoConfig, data: Path | None, *, count: int | None, seed: int, training: bool) -> Scenes:
    if data is None:
        return SimulatedFleets(simulated_rig(config), config.vehicles, count or 1, seed, training=training)
    from edgerun.models.data.opv2v import Opv2v  # only here, as PyYAML comes with the `train` extra

    return _Checked(Opv2v(data, config.vehicles, config.radio_range_m, training=training), config, count)


def frame_inputs(scene: Scene, config: SimoConfig, condition: str = "both") -> dict[str, Array]:
    """A scene as an exported model takes it. The inputs of absent sensors are left out."""
    ego, others = CONDITIONS[condition]
    present = [ego, *[others] * (len(scene) - 1)]
    has_lidar, has_camera = np.array(present + [(False, False)] * (config.vehicles - len(scene))).T.copy()
    moves = np.zeros((config.vehicles, 4, 4), np.float32)
    moves[: len(scene)] = lidar2ego(scene)
    inputs = {"has_lidar": has_lidar, "has_camera": has_camera, "lidar2ego": moves}
    for slot, view in enumerate(scene):
        if has_lidar[slot]:
            inputs[f"points_{slot}"] = model_points(view)
        if has_camera[slot]:
            inputs |= {f"images_{slot}": view.images, f"lidar2img_{slot}": view.lidar2img}
    return inputs


def model_points(sample: Sample) -> Array:
    return sample.points[:, :4] / np.array([1, 1, 1, 255], np.float32)


def in_range(rows: Array, config: SimoConfig) -> Array:
    """The points or boxes that lie over the model's grid."""
    inside: Array = rows[((rows[:, :2] >= config.range_low_m[:2]) & (rows[:, :2] < config.range_high_m[:2])).all(1)]
    return inside
