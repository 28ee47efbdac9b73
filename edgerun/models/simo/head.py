"""Anchors, the three heads, and the boxes that they give.

A box is (x, y, z, length, width, height, yaw), with x, y, z at the centre of its bottom face.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgerun.models.data.fleet import SAME_VEHICLE_M
from edgerun.models.overlap import suppress
from edgerun.models.simo.collaboration import cell_centres_m
from edgerun.models.simo.config import SimoConfig

ANCHOR_YAWS = (0.0, math.pi / 2)
DIRECTION_OFFSET = 0.7853
BOX_SIZE = 7
FIRST_SCORE = 0.01
# Keeps the sizes of untrained or rejected boxes finite.
MAX_LOG_SCALE = 4.0


class Predictions(NamedTuple):
    logits: Tensor  # (batch, anchors)
    offsets: Tensor  # (batch, anchors, 7)
    directions: Tensor  # (batch, anchors, 2)


def wrapped(angles: Tensor, start: float, period: float) -> Tensor:
    return angles - ((angles - start) / period).floor() * period


def spans_m(boxes: Tensor) -> Tensor:
    """(N, 2): how far each box reaches in x and in y."""
    cos, sin = boxes[:, 6:7].cos().abs(), boxes[:, 6:7].sin().abs()
    return boxes[:, 3:4] * torch.cat([cos, sin], 1) + boxes[:, 4:5] * torch.cat([sin, cos], 1)


class Head(nn.Module):
    anchors: Tensor  # (anchors, 7), with z at the middle

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        self.config = config
        # The class, box and direction heads of every anchor of a cell, as one convolution.
        self.layer = nn.Conv2d(config.head_width, len(ANCHOR_YAWS) * (BOX_SIZE + 3), 1)
        assert self.layer.bias is not None
        self.layer.bias.data.zero_()[:: BOX_SIZE + 3] = math.log(FIRST_SCORE / (1 - FIRST_SCORE))
        centres_m = cell_centres_m(config, config.map_size).reshape(-1, 2)
        shapes = torch.tensor([[config.anchor_z_m, *config.anchor_size_m, yaw] for yaw in ANCHOR_YAWS])
        anchors = torch.cat([centres_m.repeat_interleave(len(shapes), 0), shapes.repeat(len(centres_m), 1)], 1)
        self.register_buffer("anchors", anchors, persistent=False)
        length_m, width_m, height_m = config.anchor_size_m
        self.units_m = (math.hypot(length_m, width_m), math.hypot(length_m, width_m), height_m)

    def forward(self, maps: Tensor) -> Predictions:
        rows = self.layer(maps).permute(0, 2, 3, 1).reshape(len(maps), -1, BOX_SIZE + 3)
        return Predictions(rows[..., 0], rows[..., 1 : 1 + BOX_SIZE], rows[..., 1 + BOX_SIZE :])

    def encode(self, boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets and the direction bin that turn each anchor into its box."""
        middles = torch.cat([boxes[:, :2], boxes[:, 2:3] + boxes[:, 5:6] / 2], 1)
        moves = (middles - anchors[:, :3]) / boxes.new_tensor(self.units_m)
        offsets = torch.cat([moves, (boxes[:, 3:6] / anchors[:, 3:6]).log(), boxes[:, 6:7] - anchors[:, 6:]], 1)
        return offsets, (wrapped(boxes[:, 6], DIRECTION_OFFSET, 2 * math.pi) >= DIRECTION_OFFSET + math.pi).long()

    def decode(self, offsets: Tensor, directions: Tensor) -> Tensor:
        """Every anchor's box, for one frame."""
        middles = self.anchors[:, :3] + offsets[:, :3] * offsets.new_tensor(self.units_m)
        sizes = self.anchors[:, 3:6] * offsets[:, 3:6].clamp(max=MAX_LOG_SCALE).exp()
        yaw = wrapped(self.anchors[:, 6:] + offsets[:, 6:], DIRECTION_OFFSET, math.pi)
        yaw = wrapped(yaw + math.pi * (directions[:, 1:] > directions[:, :1]).float(), -math.pi, 2 * math.pi)
        return torch.cat([middles[:, :2], middles[:, 2:] - sizes[:, 2:] / 2, sizes, yaw], 1)

    def detect(self, predictions: Predictions, covered: Tensor) -> dict[str, Tensor]:
        """One frame's best boxes first, from the `covered` cells (rows, columns). Rows not `valid` are zeros."""
        config = self.config
        logits, offsets, directions = (part[0].float() for part in predictions)
        boxes = self.decode(offsets, directions)
        scores = torch.where(covered.reshape(-1, 1), logits.sigmoid().reshape(-1, len(ANCHOR_YAWS)), 0.0).flatten()
        low_m, high_m = config.range_low_m, config.range_high_m
        plausible = (spans_m(boxes) <= config.max_span_m).all(1) & (scores > config.min_score)
        plausible = plausible & (boxes[:, 2] >= low_m[2]) & (boxes[:, 2] + boxes[:, 5] <= high_m[2])
        scores, order = torch.where(plausible, scores, 0.0).topk(min(config.max_boxes, len(scores)))
        boxes = boxes.index_select(0, order)
        in_range = (boxes[:, :2] >= boxes.new_tensor(low_m[:2])) & (boxes[:, :2] < boxes.new_tensor(high_m[:2]))
        # Collaborators see the ego, which is no obstacle to itself.
        is_other = boxes[:, :2].square().sum(1) >= SAME_VEHICLE_M**2
        valid = suppress(boxes, scores > 0, config.max_iou) & in_range.all(1) & is_other
        return {
            "boxes": torch.where(valid[:, None], boxes, 0.0),
            "scores": torch.where(valid, scores, 0.0),
            "valid": valid,
        }
