"""Training batches: a random ego and a few of its neighbours from each scene, with what they should predict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from edgerun.models.cameras import fit_calibration, project
from edgerun.models.data.fleet import Scenes, lidar2ego, shared_boxes
from edgerun.models.data.sample import Sample
from edgerun.models.simo.collaboration import cell_centres_m
from edgerun.models.simo.config import SimoConfig
from edgerun.models.simo.sources import in_range, model_points

CACHE_BYTES = 3 << 30
# Points this close to a box's outline are on it, unless they are this close to the ground.
SURFACE_M = 0.15


class ViewKey(NamedTuple):
    scene: int
    member: int


class Batch(NamedTuple):
    """A view is one vehicle of one frame. Views are in the order (vehicles, frames), with the egos first."""

    images: Tensor  # (views * cameras, height, width, 3)
    lidar2img: Tensor
    points: Tensor
    point_counts: Tensor
    lidar2ego: Tensor
    present: Tensor  # (vehicles, frames): false where a scene has too few, and its ego is repeated
    depths_m: Tensor  # (views * cameras, *view_size): of the vehicle that each patch shows, or 0
    occupied: Tensor  # (views, 1, *map_size), in each view's own frame
    boxes: list[Tensor]  # of each frame
    keys: list[ViewKey]


class _View(NamedTuple):
    sample: Sample  # with the points that the model takes
    depths_m: Tensor
    occupied: Tensor


def _over_boxes(places_m: Tensor, boxes: Tensor, margin_m: float) -> Tensor:
    """(places, boxes): whether a place is within `margin_m` of a box's footprint."""
    east, north = places_m[:, :1] - boxes[:, 0], places_m[:, 1:2] - boxes[:, 1]
    cos, sin = boxes[:, 6].cos(), boxes[:, 6].sin()
    along, across = (east * cos + north * sin).abs(), (north * cos - east * sin).abs()
    return (along < boxes[:, 3] / 2 + margin_m) & (across < boxes[:, 4] / 2 + margin_m)


def vehicle_depths_m(sample: Sample, config: SimoConfig) -> Tensor:
    """(cameras, *view_size): the depth of the nearest LiDAR point on a vehicle in each patch, or 0."""
    points, boxes = torch.from_numpy(sample.points[:, :3]), torch.from_numpy(sample.boxes)
    points = points[(_over_boxes(points, boxes, SURFACE_M) & (points[:, 2:] > boxes[:, 2] + SURFACE_M)).any(1)]
    projections = fit_calibration(torch.from_numpy(sample.lidar2img), config.camera_size, config.input_size)
    pixels, depths_m = project(projections, points)
    (rows, columns), (height, width) = config.view_size, config.input_size
    column, row = (pixels * torch.tensor([columns / width, rows / height])).floor().long().unbind(-1)
    seen = (depths_m > 0) & (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
    patch = torch.where(seen, row * columns + column, rows * columns)
    nearest_m = torch.zeros(len(patch), rows * columns + 1).scatter_reduce(
        1, patch, depths_m, "amin", include_self=False
    )
    return nearest_m[:, :-1].reshape(-1, rows, columns)


class BatchSource:
    """Scenes are kept once read, as far as they fit the cache."""

    def __init__(self, scenes: Scenes, config: SimoConfig, batch_size: int) -> None:
        self.scenes, self.config, self.batch_size = scenes, config, batch_size
        self.centres_m = cell_centres_m(config, config.map_size).flatten(0, 1)
        self.cache: dict[int, list[_View]] = {}
        self.cached_bytes = 0

    def __call__(self, vehicle_counts: Sequence[int], rng: np.random.Generator) -> Batch:
        """All frames have the same number of vehicles, one of `vehicle_counts`, if their scenes do."""
        indices = rng.integers(len(self.scenes), size=self.batch_size).tolist()
        scenes, count = [self._scene(index) for index in indices], rng.choice(vehicle_counts)
        teams = [self._team(scene, count, rng) for scene in scenes]
        frames = [[scene[member].sample for member in team] for scene, team in zip(scenes, teams, strict=True)]
        moves = [lidar2ego(frame) for frame in frames]
        present = np.arange(max(map(len, teams)))[:, None] < [len(team) for team in teams]
        places = [(frame, slot * is_there) for (slot, frame), is_there in np.ndenumerate(present)]
        views = [scenes[frame][teams[frame][slot]] for frame, slot in places]
        clouds = [torch.from_numpy(view.sample.points) for view in views]
        return Batch(
            images=torch.from_numpy(np.concatenate([view.sample.images for view in views])),
            lidar2img=torch.from_numpy(np.stack([view.sample.lidar2img for view in views])),
            points=pad_sequence(clouds, batch_first=True),
            point_counts=torch.tensor([len(cloud) for cloud in clouds]),
            lidar2ego=torch.from_numpy(np.stack([moves[frame][slot] for frame, slot in places])),
            present=torch.from_numpy(present),
            depths_m=torch.cat([view.depths_m for view in views]),
            occupied=torch.stack([view.occupied for view in views]),
            boxes=[torch.from_numpy(in_range(shared_boxes(frame), self.config)) for frame in frames],
            keys=[ViewKey(indices[frame], teams[frame][slot]) for frame, slot in places],
        )

    def _team(self, scene: list[_View], count: int, rng: np.random.Generator) -> list[int]:
        """Any vehicle as the ego, then others in its radio's range, the nearer ones more often."""
        ego = int(rng.integers(len(scene)))
        places_m = np.array([view.sample.lidar2global[:2, 3] for view in scene])
        distances_m = np.linalg.norm(places_m - places_m[ego], axis=1)
        order = (distances_m * rng.uniform(0.5, 1.5, len(scene))).argsort().tolist()
        others = [other for other in order if other != ego and distances_m[other] <= self.config.radio_range_m]
        return [ego, *others][: min(count, self.config.vehicles)]

    def _scene(self, index: int) -> list[_View]:
        if index in self.cache:
            return self.cache[index]
        views = [self._view(sample) for sample in self.scenes[index]]
        if self.cached_bytes < CACHE_BYTES:
            self.cache[index] = views
            self.cached_bytes += sum(view.sample.images.nbytes + view.sample.points.nbytes for view in views)
        return views

    def _view(self, sample: Sample) -> _View:
        config = self.config
        occupied = _over_boxes(self.centres_m, torch.from_numpy(sample.boxes), 0.0).any(1).reshape(1, *config.map_size)
        points = in_range(model_points(sample), config)
        return _View(replace(sample, points=points, rings=None), vehicle_depths_m(sample, config), occupied)
