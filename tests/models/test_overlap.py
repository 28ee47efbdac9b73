import numpy as np
import pytest
import torch
from scipy.spatial import ConvexHull

from edgerun.models.data.sample import box_corners
from edgerun.models.overlap import rotated_iou, suppress
from edgerun.models.simo.average_precision import Comparison, average_precision


def boxes_of(*rows):
    return np.array([(x, y, 0, length, width, 1, yaw) for x, y, length, width, yaw in rows], np.float32)


def random_boxes(seed, count, reach_m):
    low, high = (50 - reach_m, -reach_m, 1, 1, -4), (50 + reach_m, reach_m, 6, 3, 4)
    return boxes_of(*np.random.default_rng(seed).uniform(low, high, (count, 5)))


def clipped_iou(first, second):
    """By cutting one outline with each edge of the other."""
    outline, other = box_corners(np.stack([first, second]).astype(float))[:, :4, :2]
    for start, end in zip(other, np.roll(other, -1, 0), strict=True):
        sides = (outline - start) @ [start[1] - end[1], end[0] - start[0]]
        pairs = zip(outline, np.roll(outline, -1, 0), sides, np.roll(sides, -1), strict=True)
        cut = [[p] * int(a >= 0) + ([p + (q - p) * a / (a - b)] if a * b < 0 else []) for p, q, a, b in pairs]
        outline = np.array([point for points in cut for point in points]).reshape(-1, 2)
    shared = ConvexHull(outline).volume if len(outline) > 2 else 0.0
    return shared / (first[3] * first[4] + second[3] * second[4] - shared)


def test_overlap_equals_polygon_clipping():
    first, second = random_boxes(0, 20, 3), random_boxes(1, 15, 3)
    expected = np.array([[clipped_iou(a, b) for b in second] for a in first])
    assert 0.3 < (expected > 0).mean() < 0.9
    np.testing.assert_allclose(rotated_iou(torch.tensor(first), torch.tensor(second)), expected, atol=1e-4)


@pytest.mark.parametrize("yaw", [0, 1e-7, 1e-4, 0.7, np.pi / 2, np.pi])
def test_overlap_where_edges_coincide(yaw):
    cos, sin = np.cos(yaw), np.sin(yaw)
    moves = [(0, 0, 0), (0, 0, np.pi), (2, 0, 0), (4, 0, 0), (0, 2, 0), (0, 0, np.pi / 2), (0, 40, 0), (40, 0, 0)]
    others = boxes_of(*[(30 + a * cos - b * sin, a * sin + b * cos, 4, 2, yaw + turn) for a, b, turn in moves])
    found = rotated_iou(torch.tensor(others[:1]), torch.tensor(others))[0]
    np.testing.assert_allclose(found, [1, 1, 1 / 3, 0, 0, 1 / 3, 0, 0], atol=1e-4)


@pytest.mark.parametrize(
    "boxes", [random_boxes(2, 120, 12), boxes_of(*[(2.5 * i, 0, 4, 2, 0) for i in range(40)])], ids=["crowd", "chain"]
)
@pytest.mark.parametrize("valid_share", [0.8, 1.0])
def test_suppression_equals_the_greedy_rule(boxes, valid_share):
    valid, boxes = np.random.default_rng(0).random(len(boxes)) < valid_share, torch.tensor(boxes)
    ious, kept = rotated_iou(boxes, boxes), []
    for index in np.flatnonzero(valid):
        if all(ious[better, index] <= 0.15 for better in kept):
            kept.append(index)
    assert 0 < len(kept) < valid.sum()
    assert suppress(boxes, torch.tensor(valid), 0.15).nonzero().flatten().tolist() == kept


def test_average_precision_ranks_all_frames_together():
    truth = boxes_of((0, 0, 4, 2, 0), (10, 0, 4, 2, 0))
    # Best first: a hit, its duplicate, and in the other frame one that overlaps by 0.6.
    first = Comparison.of(boxes_of((0.1, 0, 4, 2, 0), (0, 0, 4, 2, 0)), np.array([0.8, 0.9]), truth)
    second = Comparison.of(boxes_of((11, 0, 4, 2, 0)), np.array([0.7]), truth)
    assert average_precision([first, second], 0.5) == pytest.approx((1 + 2 / 3) / 4)
    assert average_precision([first, second], 0.7) == pytest.approx(1 / 4)
    assert average_precision([Comparison.of(truth[:0], np.zeros(0), truth)], 0.5) == 0
    assert average_precision([Comparison.of(truth, np.ones(2), truth[:0])], 0.5) == 0
