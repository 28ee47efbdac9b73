"""What a vehicle's sensors see of a street: a ray-cast LiDAR sweep, rendered cameras and the visible boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edgerun.errors import InputError
from edgerun.models.data import street as streets
from edgerun.models.data.point_files import with_time_lag
from edgerun.models.data.sample import Sample, box_corners, move_boxes, move_points, rigid, yaw_rotation
from edgerun.models.data.street import Street
from edgerun.plan import Array

LIDAR_HEIGHT_M = 1.84
CAMERA_HEIGHT_M = 1.6
RING_ELEVATIONS = np.radians(np.linspace(-30.67, 10.67, 32))
RANGE_NOISE_M = 0.02
SWEEP_PERIOD_S = 0.05
MIN_POINTS_TO_LABEL = 3
_SKY = np.array([0.95, 0.8, 0.62], np.float32)
# Centre line, road, pavement and grass, by distance from the centre line.
_GROUND_EDGES_M = np.array([0.12, streets.KERB_M, streets.PAVEMENT_M], np.float32)
_GROUND_COLOURS = np.array([(0.85, 0.85, 0.85), (0.3, 0.29, 0.28), (0.52, 0.55, 0.56), (0.22, 0.45, 0.27)], np.float32)
_GROUND_INTENSITIES = np.array([80, 10, 20, 30], np.float32)


@dataclass(frozen=True)
class Rig:
    """Level cameras spread evenly around the vehicle, the first facing forward, and a 32-ring LiDAR."""

    views: int
    height: int
    width: int
    lidar_columns: int = 240
    lidar_reach_m: float = 25.0
    sweeps: int = 1

    @cached_property
    def lidar2img(self) -> Array:
        focal = self.width / 2 / np.tan(np.pi / max(self.views, 4))
        forward_to_pixel = np.array([[self.width / 2, -focal, 0], [self.height / 2, 0, -focal], [1, 0, 0]])
        to_camera = rigid(np.eye(3), (0, 0, LIDAR_HEIGHT_M - CAMERA_HEIGHT_M))
        turns = [yaw_rotation(-2 * np.pi * view / self.views) for view in range(self.views)]
        return np.array([rigid(forward_to_pixel @ turn, 0) @ to_camera for turn in turns], np.float32)

    @cached_property
    def camera_rays(self) -> Array:
        """(3, views * width, height): all rays of a column share an azimuth."""
        u, v = np.meshgrid(np.arange(self.width) + 0.5, np.arange(self.height) + 0.5, indexing="ij")
        rays = np.einsum("nij,jwh->inwh", np.linalg.inv(self.lidar2img[:, :3, :3]), [u, v, np.ones_like(u)])
        return np.ascontiguousarray(rays.reshape(3, -1, self.height), np.float32)

    @cached_property
    def lidar_rays(self) -> Array:
        azimuths = np.linspace(0, 2 * np.pi, self.lidar_columns, endpoint=False)
        azimuth, up = np.meshgrid(azimuths, RING_ELEVATIONS, indexing="ij")
        return np.array([np.cos(up) * np.cos(azimuth), np.cos(up) * np.sin(azimuth), np.sin(up)], np.float32)


@dataclass(frozen=True)
class _Hits:
    distance: Array  # in ray lengths; infinite for the sky
    target: Array  # the box's index, or -1 for ground and sky
    face: Array  # 0 for a box's ends, 1 for its sides, 2 for its top


def _cast(rays: Array, boxes: Array, height_m: float) -> _Hits:
    """The first hit of each ray from `height_m` above the origin, with boxes that stand on z = 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.where(rays[2] < 0, -height_m / rays[2], np.inf).astype(np.float32)
        hits = _Hits(distance, np.full(distance.shape, -1, np.int16), np.zeros(distance.shape, np.int8))
        # A column can hit a box only if the box has corners on both sides of it.
        corners = box_corners(boxes)[:, :4]
        left = corners[..., 1:2] * rays[0, :, 0] - corners[..., 0:1] * rays[1, :, 0] > 0
        crossed = left.any(1) & ~left.all(1) & (boxes[:, :2] @ rays[:2, :, 0] > 0)
        for index in np.flatnonzero(crossed.any(1)):
            columns, box = np.flatnonzero(crossed[index]), boxes[index].astype(np.float32)
            to_box = yaw_rotation(-box[6])
            origin = to_box @ np.array([-box[0], -box[1], height_m - box[5] / 2], np.float32)
            inverse = 1 / (to_box @ rays[:, columns].reshape(3, -1))
            middle, half = -origin[:, None] * inverse, np.abs(box[3:6, None] / 2 * inverse)
            entries = (middle - half).reshape(3, len(columns), -1)
            entry = entries.max(0)
            leaving = (middle + half).min(0).reshape(entry.shape)
            column, row = np.nonzero((entry > 0) & (entry < leaving) & (entry < distance[columns]))
            hit = columns[column], row
            distance[hit], hits.target[hit] = entry[column, row], index
            hits.face[hit] = entries[:, column, row].argmax(0)
    return hits


def _ground_kind(street: Street, pose: Array, x_m: Array, y_m: Array) -> Array:
    (xx, xy, _, x0), (yx, yy, _, y0) = pose[:2].tolist()
    offset_m = np.abs(street.road.offset(xx * x_m + xy * y_m + x0, yx * x_m + yy * y_m + y0))
    kind: Array = sum((offset_m > edge for edge in _GROUND_EDGES_M), np.zeros(offset_m.shape, np.int8))
    return kind


def _render(street: Street, rig: Rig, pose: Array, boxes: Array, shown: Array, rng: np.random.Generator) -> Array:
    rays = rig.camera_rays
    hits = _cast(rays, boxes, CAMERA_HEIGHT_M)
    reach = np.minimum(hits.distance, 1e3)
    facing = street.sun_azimuth - street.boxes()[shown, 6]
    light = 0.6 + 0.4 * np.stack([np.abs(np.cos(facing)), np.abs(np.sin(facing)), np.ones_like(facing)], 1)
    # A dark band on each object: windows on a vehicle, wheels on a bicycle, legs on a pedestrian.
    kinds = street.kinds[shown]
    band_from = np.where(kinds <= streets.TRUCK, 0.6, 0.0) * boxes[:, 5]
    band_to = np.select([kinds <= streets.TRUCK, kinds <= streets.PEDESTRIAN], [0.88, 0.45]) * boxes[:, 5]
    height_m = CAMERA_HEIGHT_M + reach * rays[2]
    banded = (height_m > band_from[hits.target]) & (height_m < band_to[hits.target])

    faces = street.colours[shown, None, None] * light[..., None, None] * np.array([[1], [0.35]])
    palette = np.vstack([faces.reshape(-1, 3), _GROUND_COLOURS, _SKY]) * street.brightness
    ground = len(boxes) * 6 + _ground_kind(street, pose, reach * rays[0], reach * rays[1]).astype(np.int16)
    paint = np.where(hits.target >= 0, hits.target * 6 + hits.face * 2 + banded, ground)
    paint[np.isinf(hits.distance)] = -1
    paint = paint.reshape(rig.views, rig.width, rig.height).transpose(0, 2, 1)
    images: Array = (palette * 255).clip(0, 247).astype(np.uint8).take(paint, axis=0)
    images += rng.integers(0, 8, images.shape, np.uint8)
    return images


def _surroundings(street: Street, rig: Rig, pose: Array, observer: int, time_s: float) -> tuple[Array, Array]:
    """The indices of the objects near `pose`, and their boxes in its frame."""
    world = street.boxes(time_s)
    near = np.hypot(*(world[:, :2] - pose[:2, 3]).T) < 2 * rig.lidar_reach_m
    shown = np.flatnonzero(near & (np.arange(len(world)) != observer))
    return shown, move_boxes(world[shown], np.linalg.inv(pose))


def _scan(
    street: Street, rig: Rig, pose: Array, boxes: Array, shown: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """One sweep's points, their rings, and the box that each hit."""
    hits = _cast(rig.lidar_rays, boxes, LIDAR_HEIGHT_M)
    returned = hits.distance < rig.lidar_reach_m
    target = hits.target[returned]
    xyz = rig.lidar_rays[:, returned] * (hits.distance[returned] + rng.normal(0, RANGE_NOISE_M, len(target)))
    ground = _GROUND_INTENSITIES[_ground_kind(street, pose, xyz[0], xyz[1])]
    intensity = np.where(target >= 0, 60 * street.colours[shown].mean(1)[target], ground)
    points = np.column_stack([*xyz, intensity * rng.uniform(0.7, 1.3, len(target)), np.zeros(len(target))])
    return points.astype(np.float32), np.nonzero(returned)[1].astype(np.uint8), target


def observe(
    street: Street,
    rig: Rig,
    rng: np.random.Generator,
    *,
    observer: int = 0,
    time_s: float = 0.0,
    path: Callable[[float], Sequence[float]] | None = None,
    token: str = "",
) -> Sample:
    """The frame of the vehicle `observer`. If it is driven, `path` gives its x, y and yaw at a time."""

    def pose_at(time_s: float) -> Array:
        x_m, y_m, yaw = path(time_s) if path else street.boxes(time_s)[observer, [0, 1, 6]]
        return rigid(yaw_rotation(yaw), (x_m, y_m, 0))

    pose = pose_at(time_s)
    shown, boxes = _surroundings(street, rig, pose, observer, time_s)
    images = _render(street, rig, pose, boxes, shown, rng)
    points, rings, target = _scan(street, rig, pose, boxes, shown, rng)
    for lag_s in SWEEP_PERIOD_S * np.arange(1, rig.sweeps):
        earlier = pose_at(time_s - lag_s)
        shown_then, boxes_then = _surroundings(street, rig, earlier, observer, time_s - lag_s)
        sweep, sweep_rings, _ = _scan(street, rig, earlier, boxes_then, shown_then, rng)
        points = np.vstack([points, move_points(with_time_lag(sweep, lag_s), np.linalg.inv(pose) @ earlier)])
        rings = np.concatenate([rings, sweep_rings])

    point_counts = np.bincount(target[target >= 0], minlength=len(boxes))
    labelled = (street.kinds[shown] < len(streets.CLASSES)) & (point_counts >= MIN_POINTS_TO_LABEL)
    lift = rigid(np.eye(3), (0, 0, LIDAR_HEIGHT_M))
    return Sample(
        token=token,
        images=images,
        lidar2img=rig.lidar2img,
        points=points,
        rings=rings,
        boxes=move_boxes(boxes[labelled], np.linalg.inv(lift)).astype(np.float32),
        labels=street.kinds[shown][labelled],
        lidar2global=pose @ lift,
    )


class SimulatedStreets:
    """`count` frames, each from a street of its own. No seed gives a validation street that training sees."""

    def __init__(self, rig: Rig, classes: tuple[str, ...], count: int, seed: int, *, training: bool) -> None:
        if not set(classes) & set(streets.CLASSES):
            raise InputError(f"simulated streets hold {', '.join(streets.CLASSES)}, but none of {', '.join(classes)}")
        self.rig, self.count, self.seed, self.training = rig, count, seed, training
        self.labels = np.array([classes.index(name) if name in classes else -1 for name in streets.CLASSES])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        rng = np.random.default_rng([self.training, self.seed, range(self.count)[index]])
        street = streets.make_street(rng, self.rig.lidar_reach_m + 5)
        sample = observe(street, self.rig, rng, token=f"street-{self.seed}-{index}")
        labels = self.labels[sample.labels]
        return replace(sample, boxes=sample.boxes[labels >= 0], labels=labels[labels >= 0])
