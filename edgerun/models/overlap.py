"""How much turned boxes overlap from above, and suppression by it, with static shapes."""

import torch
from torch import Tensor

from edgerun.nn import repeat

_TINY_M = 1e-6
# The corners anticlockwise, with the first again at the end.
_ALONG, _ACROSS = (1.0, -1.0, -1.0, 1.0, 1.0), (1.0, 1.0, -1.0, -1.0, 1.0)


def _divide(top: Tensor, bottom: Tensor) -> Tensor:
    return top / torch.where(bottom.abs() < _TINY_M, _TINY_M, bottom)


def _within(values: Tensor, limit: Tensor) -> Tensor:
    return torch.maximum(torch.minimum(values, limit), -limit)


def rotated_iou(first: Tensor, second: Tensor) -> Tensor:
    """(N, M) intersection over union of the footprints of boxes (x, y, z, length, width, height, yaw, ...).

    Pressing one outline into the other box leaves an outline of their intersection, whose area is the integral of
    x dy. That needs no list of vertices, and edges that coincide are no special case.
    """
    x, y, _, length, width, _, yaw = first[:, :7].T[:, :, None].unbind()
    other_x, other_y, _, other_length, other_width, _, other_yaw = second[:, :7].T[:, None].unbind()
    cos, sin = yaw.cos(), yaw.sin()
    along, across = (first.new_tensor(signs)[:, None, None] / 2 for signs in (_ALONG, _ACROSS))
    along, across = along * length, across * width
    east, north = x + along * cos - across * sin - other_x, y + along * sin + across * cos - other_y
    cos, sin = other_yaw.cos(), other_yaw.sin()
    u, v = east * cos + north * sin, north * cos - east * sin

    # The part of each edge that lies within the other box's width.
    held_v = _within(v, other_width / 2)
    slope = _divide(u[1:] - u[:-1], v[1:] - v[:-1])
    start, end = u[:-1] + slope * (held_v[:-1] - v[:-1]), u[1:] + slope * (held_v[1:] - v[1:])
    held_start, held_end = _within(start, other_length / 2), _within(end, other_length / 2)
    inside_share = _divide(held_end - held_start, end - start)
    twice_mean_u = held_start + held_end + inside_share * (end - held_end + start - held_start)
    shared = (twice_mean_u * (held_v[1:] - held_v[:-1])).sum(0) / 2
    return shared / (length * width + other_length * other_width - shared).clamp(min=_TINY_M)


def suppress(boxes: Tensor, valid: Tensor, max_iou: float) -> Tensor:
    """Which of the `valid` boxes, given best first, greedy non-maximum suppression keeps.

    A box stays if no better box that stays overlaps it. That rule has one fixed point, and applying it to all boxes at
    once reaches it in as many trips as the longest chain of overlaps, which is a handful.
    """
    rank = torch.arange(len(boxes), device=boxes.device)
    beats = ((rotated_iou(boxes, boxes) > max_iou) & (rank[:, None] < rank)).float()

    def step(kept: Tensor) -> tuple[Tensor, Tensor]:
        staying = valid & ((kept.float()[None] @ beats)[0] < 0.5)
        return staying, (staying ^ kept).any()

    return repeat(step, valid, max_steps=len(boxes), name="suppression")
