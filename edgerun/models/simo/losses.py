"""The anchor loss, and the two that supervise single vehicles: occupancy and depth."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from edgerun.models.detection_loss import focal_terms
from edgerun.models.simo.head import Head, Predictions, spans_m

POSITIVE_WEIGHT = 2.0
BOX_WEIGHT = 2.0
SMOOTH_L1_BETA = 1 / 3**2
DIRECTION_WEIGHT = 0.2
FINEST_OCCUPANCY_WEIGHT = 0.4  # halved at each coarser level
DEPTH_WEIGHT = 0.5


def _upright_iou(first: Tensor, second: Tensor) -> Tensor:
    """(N, M), of the rectangles along x and y that hold the boxes."""
    half, other_half = spans_m(first)[:, None] / 2, spans_m(second) / 2
    centre, other_centre = first[:, None, :2], second[:, :2]
    low = torch.maximum(centre - half, other_centre - other_half)
    shared = (torch.minimum(centre + half, other_centre + other_half) - low).clamp(min=0).prod(-1)
    return shared / (4 * half.prod(-1) + 4 * other_half.prod(-1) - shared)


def match_anchors(head: Head, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which anchors are positive and which negative, and the positives' boxes. Every box claims its best anchor."""
    ious = functional.pad(_upright_iou(boxes, head.anchors), (0, 0, 0, 1))
    best, box = ious.max(0)
    claimed = ious[:-1].argmax(1)
    best[claimed], box[claimed] = torch.inf, torch.arange(len(boxes), device=boxes.device)
    positive = best > head.config.match_ious[1]
    return positive, best < head.config.match_ious[0], boxes[box[positive]]


def _focal(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    if_positive, if_negative = focal_terms(logits.float())
    return (POSITIVE_WEIGHT * if_positive * positive + if_negative * negative).sum() / positive.sum().clamp(min=1)


def anchor_losses(head: Head, predictions: Predictions, boxes: Sequence[Tensor]) -> dict[str, Tensor]:
    positives, negatives, matched = zip(*(match_anchors(head, frame) for frame in boxes), strict=True)
    positive = torch.stack(positives)
    offsets, bins = head.encode(torch.cat(matched), head.anchors[positive.nonzero()[:, 1]])
    errors = predictions.offsets[positive].float() - offsets
    # A box turned by half a circle is the same box; the direction head tells the two apart.
    errors = torch.cat([errors[:, :-1], errors[:, -1:].sin()], 1)
    box = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=SMOOTH_L1_BETA)
    direction = functional.cross_entropy(predictions.directions[positive].float(), bins, reduction="sum")
    return {
        "class": _focal(predictions.logits, positive, torch.stack(negatives)),
        "box": BOX_WEIGHT * box / max(len(bins), 1),
        "direction": DIRECTION_WEIGHT * direction / max(len(bins), 1),
    }


def occupancy_loss(levels: Sequence[Tensor], occupied: Tensor) -> Tensor:
    terms = []
    for index, logits in enumerate(levels):
        positive = functional.max_pool2d(occupied.float(), 1 << index) > 0
        terms.append(FINEST_OCCUPANCY_WEIGHT / (1 << index) * _focal(logits, positive, ~positive))
    return torch.stack(terms).sum()


def depth_loss(logits: Tensor, depths_m: Tensor, bins_m: Tensor) -> Tensor:
    """Cross-entropy where a depth is known, with each shared between the two bins around it."""
    known = (depths_m > 0) & (depths_m < bins_m[-1])
    depths_m, log_chances = depths_m[known], logits.permute(0, 2, 3, 1)[known].float().log_softmax(1)
    above = torch.bucketize(depths_m, bins_m).clamp(min=1)
    share = ((depths_m - bins_m[above - 1]) / (bins_m[above] - bins_m[above - 1])).clamp(min=0)
    below_term, above_term = log_chances.gather(1, torch.stack([above - 1, above], 1)).unbind(1)
    return -DEPTH_WEIGHT * torch.lerp(below_term, above_term, share).sum() / max(len(depths_m), 1)
