"""nuScenes' detection scores (Caesar et al., 2020): centre-distance mAP and NDS, and its submission format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from edgerun.models.data.nuscenes_classes import likely_attribute
from edgerun.plan import Array

MATCH_DISTANCES_M = (0.5, 1.0, 2.0, 4.0)
ERROR_DISTANCE_M = 2.0
MIN_PRECISION = 0.1
RECALLS = np.linspace(0, 1, 101)[11:]
ERRORS = ("translation", "scale", "orientation", "velocity", "attribute")
_UNDEFINED_ERRORS = {"traffic_cone": ("orientation", "velocity", "attribute"), "barrier": ("velocity", "attribute")}


@dataclass(frozen=True)
class Objects:
    """The true or the detected boxes of one frame."""

    boxes: Array
    labels: Array
    scores: Array
    attributes: Array

    @staticmethod
    def of(
        classes: Sequence[str], boxes: Array, labels: Array, scores: Array | None = None, attributes: Sequence[str] = ()
    ) -> "Objects":
        speeds_m_s = np.hypot(boxes[:, 7], boxes[:, 8]).tolist()
        attributes = attributes or [*map(likely_attribute, (classes[label] for label in labels), speeds_m_s)]
        return Objects(boxes, labels, np.ones(len(labels)) if scores is None else scores, np.array(attributes, object))

    def __getitem__(self, rows: Array) -> "Objects":
        return Objects(self.boxes[rows], self.labels[rows], self.scores[rows], self.attributes[rows])


@dataclass(frozen=True)
class Scores:
    mean_ap: float
    nds: float


def _joined(frames: Sequence[Objects]) -> Objects:
    return Objects(
        *(np.concatenate(column) for column in zip(*(vars(frame).values() for frame in frames), strict=True))
    )


def _candidates(truths: Sequence[Objects], detections: Sequence[Objects], ranks: Array) -> list[tuple[int, float, int]]:
    """(detection's rank, distance, truth's index) of each pair near enough to match, in the order they are tried."""
    pairs: list[tuple[int, float, int]] = []
    first_truth = first_detection = 0
    for truth, detected in zip(truths, detections, strict=True):
        distances_m = cdist(detected.boxes[:, :2], truth.boxes[:, :2])
        row, column = np.nonzero(distances_m < max(MATCH_DISTANCES_M))
        columns = ranks[first_detection + row], distances_m[row, column], first_truth + column
        pairs += zip(*(values.tolist() for values in columns), strict=True)
        first_truth, first_detection = first_truth + len(truth.boxes), first_detection + len(detected.boxes)
    return sorted(pairs)


def _match(candidates: Sequence[tuple[int, float, int]], limit_m: float, count: int) -> Array:
    """The truth that each detection claims, best score first, or -1."""
    claims, taken = [-1] * count, set()
    for rank, distance_m, truth in candidates:
        if distance_m < limit_m and claims[rank] < 0 and truth not in taken:
            claims[rank] = truth
            taken.add(truth)
    return np.array(claims, np.int64)


def _pair_errors(truth: Objects, detected: Objects, name: str) -> list[Array]:
    gap = truth.boxes - detected.boxes
    shared = np.minimum(truth.boxes[:, 3:6], detected.boxes[:, 3:6]).prod(1)
    period = np.pi if name == "barrier" else 2 * np.pi
    return [
        np.hypot(gap[:, 0], gap[:, 1]),
        1 - shared / (truth.boxes[:, 3:6].prod(1) + detected.boxes[:, 3:6].prod(1) - shared),
        np.abs((gap[:, 6] + period / 2) % period - period / 2),
        np.hypot(gap[:, 7], gap[:, 8]),
        np.where(truth.attributes == "", np.nan, truth.attributes != detected.attributes),
    ]


def _mean_error(errors: Array, scores: Array, scores_at_recalls: Array) -> float:
    """The running mean of the matches' errors, averaged over the recalls that were reached."""
    reached, known = scores_at_recalls[scores_at_recalls > 0], ~np.isnan(errors)
    if not len(reached) or not known.any():
        return 1.0
    running = np.nancumsum(errors) / known.cumsum().clip(1)
    return float(np.interp(reached, scores[::-1], running[::-1]).mean())


def _score_class(truths: Sequence[Objects], detections: Sequence[Objects], name: str) -> tuple[float, list[float]]:
    truth, detected = _joined(truths), _joined(detections)
    order = detected.scores.argsort(kind="stable")[::-1]
    detected, candidates = detected[order], _candidates(truths, detections, order.argsort())
    precisions, errors = [], [1.0] * len(ERRORS)
    for limit_m in MATCH_DISTANCES_M:
        claims = _match(candidates, limit_m, len(order))
        hit = claims >= 0
        if not hit.any():
            precisions.append(0.0)
            continue
        recall = hit.cumsum() / len(truth.boxes)
        precision = np.interp(RECALLS, recall, hit.cumsum() / np.arange(1, len(hit) + 1), right=0)
        precisions.append((precision - MIN_PRECISION).clip(0).mean() / (1 - MIN_PRECISION))
        if limit_m == ERROR_DISTANCE_M:
            scores_at_recalls = np.interp(RECALLS, recall, detected.scores, right=0)
            pair_errors = _pair_errors(truth[claims[hit]], detected[hit], name)
            errors = [_mean_error(values, detected.scores[hit], scores_at_recalls) for values in pair_errors]
    undefined = _UNDEFINED_ERRORS.get(name, ())
    return float(np.mean(precisions)), [np.nan if kind in undefined else errors[i] for i, kind in enumerate(ERRORS)]


def score_detections(truths: Sequence[Objects], detections: Sequence[Objects], classes: Sequence[str]) -> Scores:
    """Both lists have one entry a frame. A class with no true box in any frame is left out of the means."""
    results = []
    for label, name in enumerate(classes):
        true, detected = ([frame[frame.labels == label] for frame in frames] for frames in (truths, detections))
        if any(len(frame.boxes) for frame in true):
            results.append(_score_class(true, detected, name))
    if not results:
        return Scores(0.0, 0.0)
    precisions, errors = zip(*results, strict=True)
    mean_ap, mean_errors = float(np.mean(precisions)), np.ma.masked_invalid(errors).mean(0).filled(1.0)
    return Scores(mean_ap, float(5 * mean_ap + (1 - mean_errors).clip(0).sum()) / 10)


def submission_entries(token: str, detected: Objects, lidar2global: Array, classes: Sequence[str]) -> list[Any]:
    """One frame's `results` entry of a nuScenes submission, which is in the global frame."""
    turn, entries = lidar2global[:3, :3], []
    for box, label, score, attribute in zip(*(column.tolist() for column in vars(detected).values()), strict=True):
        x, y, z, length, width, height, yaw, vx, vy = box
        *axis, w = (Rotation.from_matrix(turn) * Rotation.from_euler("z", yaw)).as_quat().tolist()
        entries.append(
            {
                "sample_token": token,
                "translation": (lidar2global @ [x, y, z + height / 2, 1])[:3].tolist(),
                "size": [width, length, height],
                "rotation": [w, *axis],
                "velocity": (turn @ [vx, vy, 0])[:2].tolist(),
                "detection_name": classes[label],
                "detection_score": score,
                "attribute_name": attribute,
            }
        )
    return entries
