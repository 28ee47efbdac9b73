"""Boxes and the ten numbers that a detector regresses for each.

A box is (x, y, z, length, width, height, yaw, vx, vy), with x, y, z at the centre of its bottom face.
A code is (x, y, log length, log width, z of the middle, log height, sin yaw, cos yaw, vx, vy).
"""

import torch
from torch import Tensor

CODE_SIZE = 10


def encode_boxes(boxes: Tensor) -> Tensor:
    x, y, z, length, width, height, yaw, vx, vy = boxes.unbind(-1)
    return torch.stack(
        [x, y, length.log(), width.log(), z + height / 2, height.log(), yaw.sin(), yaw.cos(), vx, vy], -1
    )


def decode_boxes(codes: Tensor) -> Tensor:
    x, y, log_length, log_width, z, log_height, sin, cos, vx, vy = codes.unbind(-1)
    height = log_height.exp()
    return torch.stack([x, y, z - height / 2, log_length.exp(), log_width.exp(), height, sin.atan2(cos), vx, vy], -1)


def best_boxes(logits: Tensor, codes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, scores and labels of the `count` best pairs of a query and a class, best first."""
    class_count = logits.shape[-1]
    best, index = logits.flatten().topk(min(count, logits.numel()))
    query = index // class_count
    return decode_boxes(codes.index_select(0, query)), best.sigmoid(), index - query * class_count
