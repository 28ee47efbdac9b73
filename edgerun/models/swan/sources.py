"""Frames for a configuration: from a user's folder or from simulated streets, checked against the rig."""

from pathlib import Path

import numpy as np

from edgerun.errors import InputError
from edgerun.models.data.frame_list import INFO_FILE, FrameList
from edgerun.models.data.nuscenes import EARLIER_SWEEPS, NuScenes, version_folder
from edgerun.models.data.sample import Dataset, Sample, check_fits, spread_evenly
from edgerun.models.data.simulation import RING_ELEVATIONS, Rig, SimulatedStreets
from edgerun.models.swan.config import SwanConfig
from edgerun.plan import Array

MAX_LIDAR_COLUMNS = 1080


def simulated_rig(config: SwanConfig) -> Rig:
    """A rig that fills most of the point buffer, with earlier sweeps once a sweep is as dense as a real one."""
    rays_a_ring = config.max_points * 15 // 16 // len(RING_ELEVATIONS)
    columns = min(max(rays_a_ring, 1), MAX_LIDAR_COLUMNS)
    reach_m = float(np.abs([config.range_low_m[:2], config.range_high_m[:2]]).max()) + 9
    sweeps = min(max(rays_a_ring // columns, 1), EARLIER_SWEEPS + 1)
    return Rig(config.cameras, *config.camera_size, columns, reach_m, sweeps)


class Frames:
    """At most `count` frames of `source`, spread evenly over it."""

    def __init__(self, source: Dataset, config: SwanConfig, count: int | None) -> None:
        self.source, self.config = source, config
        self.indices = spread_evenly(len(source), count)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        sample, config = self.source[self.indices[index]], self.config
        check_fits(sample, config.cameras, config.camera_size, config.max_points)
        return sample


def open_frames(config: SwanConfig, data: Path | None, *, count: int | None, seed: int, training: bool) -> Frames:
    source: Dataset
    if data is None:
        source = SimulatedStreets(simulated_rig(config), config.classes, count or 1, seed, training=training)
    elif (data / INFO_FILE).is_file():
        source = FrameList(data, config.classes)
    elif tables := version_folder(data):
        source = NuScenes(tables, config.classes, training=training)
    else:
        raise InputError(f"{data} is not a folder with an {INFO_FILE} or with nuScenes' tables, such as v1.0-mini")
    return Frames(source, config, count)


def frame_inputs(sample: Sample) -> dict[str, Array]:
    """A frame as an exported model takes it."""
    sensors = {"images": sample.images, "lidar2img": sample.lidar2img, "points": sample.points}
    return {**sensors, "has_camera": np.array(True), "has_lidar": np.array(True)}
