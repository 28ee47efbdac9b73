"""One labelled frame, whatever its source."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from edgerun.errors import InputError
from edgerun.plan import Array


@dataclass(frozen=True)
class Sample:
    """Everything is in the LiDAR's frame, in metres, radians and seconds."""

    token: str
    images: Array  # (views, height, width, 3) uint8, BGR
    lidar2img: Array  # (views, 4, 4) float32: a point to (u * depth, v * depth, depth, 1)
    points: Array  # (P, 5) float32: x, y, z, intensity from 0 to 255, time lag
    rings: Array | None  # (P,) the laser that measured each point, where the source says
    boxes: Array  # (K, 9): x, y, z of the bottom face's centre, length, width, height, yaw, vx, vy
    labels: Array  # (K,) indices into the dataset's classes
    attributes: tuple[str, ...] = ()  # nuScenes' attribute of each box, where the source says
    lidar2global: Array = field(default_factory=lambda: np.eye(4))
    ego_xy_m: tuple[float, float] = (0.0, 0.0)


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


def spread_evenly(available: int, count: int | None) -> list[int]:
    """At most `count` indices, or all."""
    count = min(count or available, available)
    return [index * available // count for index in range(count)]


def check_fits(sample: Sample, cameras: int, camera_size: tuple[int, int], max_points: int) -> None:
    views, height, width, _ = sample.images.shape
    if (views, height, width) != (cameras, *camera_size):
        raise InputError(
            f"frame {sample.token} has cameras = {views} and camera_size = {[height, width]}, but the model has "
            f"{cameras} and {list(camera_size)}; set them in a --config file"
        )
    if len(sample.points) > max_points:
        raise InputError(f"frame {sample.token} has {len(sample.points)} points; max_points is {max_points}")


def yaw_rotation(yaw: float) -> Array:
    cos, sin = np.cos(yaw), np.sin(yaw)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]], np.float32)


def rigid(rotation: Array, translation: Any) -> Array:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation, translation
    return matrix


def move_points(points: Array, matrix: Array) -> Array:
    """A copy with the first three columns transformed by a 4x4 matrix."""
    moved = points.copy()
    moved[:, :3] = points[:, :3] @ matrix[:3, :3].T + matrix[:3, 3]
    return moved


def move_boxes(boxes: Array, matrix: Array) -> Array:
    """Boxes under a 4x4 matrix that turns, mirrors, shifts or scales evenly. They stay upright."""
    moved = move_points(boxes, matrix)
    heading = np.stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])], 1) @ matrix[:2, :2].T
    moved[:, 3:6] *= np.linalg.norm(matrix[:3, 2])
    moved[:, 6] = np.arctan2(heading[:, 1], heading[:, 0])
    moved[:, 7:9] = boxes[:, 7:9] @ matrix[:2, :2].T
    return moved


def box_corners(boxes: Array) -> Array:
    """(K, 8, 3): the bottom face anticlockwise from the front left, then the top face."""
    unit = np.array([(x, y, z) for z in (0, 1) for x, y in ((0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5))])
    along, across, up = np.moveaxis(unit * boxes[:, None, 3:6], 2, 0)
    cos, sin = np.cos(boxes[:, 6:7]), np.sin(boxes[:, 6:7])
    corners: Array = np.stack([along * cos - across * sin, along * sin + across * cos, up], 2) + boxes[:, None, :3]
    return corners
