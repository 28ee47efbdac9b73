"""Average precision by overlap from above, as OPV2V is scored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from edgerun.models.overlap import rotated_iou
from edgerun.plan import Array


class Comparison(NamedTuple):
    """One frame's detections, best first, against its true boxes."""

    scores: Array
    ious: Array  # (detections, truths)

    @staticmethod
    def of(boxes: Array, scores: Array, truths: Array) -> "Comparison":
        order = np.argsort(-scores, kind="stable")
        return Comparison(scores[order], rotated_iou(torch.tensor(boxes[order]), torch.tensor(truths)).numpy())

    def hits(self, min_iou: float) -> Array:
        """Each detection in turn claims the free true box that it overlaps most."""
        hits, free = np.zeros(len(self.scores), bool), np.ones(self.ious.shape[1], bool)
        for row, ious in enumerate(self.ious):
            if (ious * free).max(initial=0) >= min_iou:
                hits[row], free[(ious * free).argmax()] = True, False
        return hits


def average_precision(frames: Sequence[Comparison], min_iou: float) -> float:
    """The area under the envelope of precision against recall, with all frames' detections ranked together."""
    order = np.argsort(-np.concatenate([frame.scores for frame in frames]), kind="stable")
    hits = np.concatenate([frame.hits(min_iou) for frame in frames])[order]
    envelope = np.maximum.accumulate((hits.cumsum() / np.arange(1, len(hits) + 1))[::-1])[::-1]
    return float(envelope[hits].sum() / max(sum(frame.ious.shape[1] for frame in frames), 1))
