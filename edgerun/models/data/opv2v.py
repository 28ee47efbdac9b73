"""OPV2V's folders (Xu et al., 2022): SPLIT/SCENARIO/VEHICLE/STAMP.yaml, .pcd and _camera0.png onwards.

The files are in CARLA's left-handed frames, with y to the right. Everything is mirrored here, so that y is to the left.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.spatial.transform import Rotation

from edgerun.errors import InputError
from edgerun.files import read_text
from edgerun.models.data.fleet import Scene
from edgerun.models.data.frame_list import boxes_from_middles, fields_of, read_images
from edgerun.models.data.pcd import read_pcd
from edgerun.models.data.point_files import with_time_lag
from edgerun.models.data.sample import Sample, rigid
from edgerun.plan import Array

_MIRROR = np.array([1, -1, 1])
# From forward, left and up to a camera's right, down and forward.
_TO_OPTICAL = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])


def _numbers(values: Iterable[str], count: int) -> Array:
    numbers = np.array([float(value) for value in values])
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise ValueError(f"{numbers.tolist()} is not {count} finite numbers")
    return numbers


def _pose(values: Iterable[str]) -> Array:
    """From x, y, z, roll, yaw and pitch, in degrees."""
    x, y, z, roll, yaw, pitch = _numbers(values, 6)
    return rigid(Rotation.from_euler("ZYX", [-yaw, -pitch, roll], degrees=True).as_matrix(), (x, -y, z))


def _read_notes(path: Path) -> Any:
    try:
        # This loader leaves every value as text and builds no object, whatever a tag asks for.
        return yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"cannot read {path} as YAML: {' '.join(str(error).split())}") from error


def _box(vehicle: Any, world2lidar: Array) -> list[float]:
    pose = world2lidar @ _pose([*vehicle["location"], *vehicle["angle"]])
    middle = pose @ [*_numbers(vehicle["center"], 3) * _MIRROR, 1]
    return [*middle[:3], *2 * _numbers(vehicle["extent"], 3), np.arctan2(pose[1, 0], pose[0, 0]), np.nan, np.nan]


def _read_view(path: Path, notes: Any, pose: Array) -> Sample:
    with fields_of(path):
        names = ["camera0", *itertools.takewhile(notes.__contains__, (f"camera{i}" for i in itertools.count(1)))]
        lidar2img = [
            rigid(np.array([_numbers(row, 3) for row in notes[name]["intrinsic"]]) @ _TO_OPTICAL, 0)
            @ np.linalg.inv(_pose(notes[name]["cords"]))
            @ pose
            for name in names
        ]
        boxes = boxes_from_middles([_box(each, np.linalg.inv(pose)) for each in (notes["vehicles"] or {}).values()])
    return Sample(
        token="/".join(path.with_suffix("").parts[-3:]),
        images=read_images([path.with_name(f"{path.stem}_{name}.png") for name in names]),
        lidar2img=np.array(lidar2img, np.float32),
        points=with_time_lag(read_pcd(path.with_suffix(".pcd")) * np.array([*_MIRROR, 255], np.float32)),
        rings=None,
        boxes=boxes,
        labels=np.zeros(len(boxes), np.int64),
        lidar2global=pose,
    )


class Opv2v:
    """`folder` is one split, or holds `train` and `test`.

    The ego is a scenario's first vehicle by name, and a scene is the ego and its nearest neighbours within `range_m`.
    """

    def __init__(self, folder: Path, vehicles: int, range_m: float, *, training: bool) -> None:
        self.vehicles, self.range_m = vehicles, range_m
        if any((folder / split).is_dir() for split in ("train", "validate", "test")):
            folder = folder / ("train" if training else "test")
        moments: dict[tuple[Path, str], list[Path]] = {}
        # Roadside units have negative names, and are never the ego.
        for path in sorted(folder.glob("*/*/*.yaml"), key=lambda path: (path.parent.name.startswith("-"), path)):
            if path.stem.isdecimal():
                moments.setdefault((path.parents[1], path.stem), []).append(path)
        self.moments = [moments[key] for key in sorted(moments)]
        if not self.moments:
            raise InputError(f"{folder} holds no frames in OPV2V's layout, such as SCENARIO/641/000068.yaml")

    def __len__(self) -> int:
        return len(self.moments)

    def __getitem__(self, index: int) -> Scene:
        found = []
        for path in self.moments[index]:
            notes = _read_notes(path)
            with fields_of(path):
                found.append((path, notes, _pose(notes["lidar_pose"])))
        places_m = np.array([pose[:2, 3] for _, _, pose in found])
        distances_m = np.linalg.norm(places_m - places_m[0], axis=1)
        nearest = distances_m.argsort(kind="stable")[: self.vehicles]
        return [_read_view(*found[each]) for each in nearest if distances_m[each] <= self.range_m]
