"""What the model remembers from frame to frame, and how far its plans have moved."""

from typing import NamedTuple

import torch
from torch import Tensor

from edgerun.models.vla.config import VlaConfig

# The published model's, although its waypoints are 0.25 s apart. It is applied to the route too.
RESAMPLING_PERIOD_S = 0.2
NEW_SCENE_WEIGHT = 0.6


class Observation(NamedTuple):
    """One frame of each route in a batch. The ego frame has x ahead and y to the left."""

    image: Tensor  # (batch, height, width, 3) uint8, RGB
    speed_m_s: Tensor  # (batch,)
    targets_m: Tensor  # (batch, 2, 2), in the ego frame
    pose: Tensor  # (batch, 3): x, y and yaw in a fixed frame
    time_ns: Tensor  # (batch,) int64


class Waypoints(NamedTuple):
    route_m: Tensor  # (batch, route points, 2), evenly spaced along the path
    speed_m: Tensor  # (batch, speed points, 2), evenly spaced in time


class History(NamedTuple):
    scene: Tensor
    route_m: Tensor
    speed_m: Tensor
    pose: Tensor
    time_ns: Tensor
    started: Tensor
    route_deviation_m: Tensor
    speed_deviation_m_s: Tensor


def empty_history(config: VlaConfig, batch: int, device: torch.device | None = None) -> History:
    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(batch, *shape, dtype=dtype, device=device)

    return History(
        scene=zeros(config.width),
        route_m=zeros(config.route_points, 2),
        speed_m=zeros(config.speed_points, 2),
        pose=zeros(3),
        time_ns=zeros(dtype=torch.int64),
        started=zeros(dtype=torch.bool),
        route_deviation_m=zeros(config.route_points, 2),
        speed_deviation_m_s=zeros(config.speed_points - 1, 1),
    )


def advance(history: History, seen: Observation, attended: Tensor, plan: Waypoints) -> History:
    """The history after this frame. Its deviations compare `plan` with the last one, and feed the next frame."""
    steps = (seen.time_ns - history.time_ns).float() * (1e-9 / RESAMPLING_PERIOD_S)
    shift_m = _turned((seen.pose - history.pose)[:, None, :2], -history.pose[:, 2])

    def expected(points_m: Tensor) -> tuple[Tensor, Tensor]:
        points_m, valid = _resampled(_turned(points_m - shift_m, history.pose[:, 2] - seen.pose[:, 2]), steps)
        return points_m, valid & (history.started & (steps >= 0))[:, None, None]

    route_m, route_valid = expected(history.route_m)
    speed_m, speed_valid = expected(history.speed_m)
    faster_m_s = (_segment_lengths(plan.speed_m) - _segment_lengths(speed_m)) / RESAMPLING_PERIOD_S
    return History(
        scene=NEW_SCENE_WEIGHT * attended + (1 - NEW_SCENE_WEIGHT) * history.scene,
        route_m=plan.route_m,
        speed_m=plan.speed_m,
        pose=seen.pose,
        time_ns=seen.time_ns,
        started=history.started | ~history.started,
        route_deviation_m=torch.where(route_valid, plan.route_m - route_m, 0.0),
        speed_deviation_m_s=torch.where(speed_valid[:, 1:], faster_m_s, 0.0),
    )


def _turned(points: Tensor, angle: Tensor) -> Tensor:
    cos, sin = angle.cos()[:, None], angle.sin()[:, None]
    x, y = points.unbind(-1)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def _resampled(points: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """`points` at each index plus `steps`, and whether that lies before the last point."""
    index = torch.arange(points.shape[1], device=points.device).float()
    wanted = (index + steps[:, None])[:, :, None]
    weights = (1 - (wanted - index).abs()).relu()
    # The margin keeps rounding from deciding when frames are a whole number of periods apart.
    return (weights[..., None] * points[:, None]).sum(2), wanted < points.shape[1] - 1.001


def _segment_lengths(points: Tensor) -> Tensor:
    return (points[:, 1:] - points[:, :-1]).square().sum(-1, keepdim=True).sqrt()
