"""SWAN, on simulated streets."""

import copy

import numpy as np
import torch
from torch import Tensor

from benchmarks.race.terms import Arrays, Workload, relative_error
from edgerun.models.loading import RANDOM
from edgerun.models.settings import changed_config
from edgerun.models.swan.exporting import export_arguments
from edgerun.models.swan.frame import SwanFrame
from edgerun.models.swan.head import Tokens
from edgerun.models.swan.loading import load_swan
from edgerun.models.swan.model import Swan
from edgerun.models.swan.sources import frame_inputs, open_frames

_BUDGETS: list[float] = [4, 8, 16]
_BOXES_COMPARED = 10


def workload(name: str) -> Workload:
    tiny = name == "swan-tiny"
    model = load_swan(name, None if tiny else RANDOM)
    samples = open_frames(model.config, None, count=16 if tiny else 2, seed=0, training=False)
    frames = [frame_inputs(samples[position]) for position in range(len(samples))]
    arguments = export_arguments(model, frames[:1])
    note = "Trained weights" if tiny else "Random weights, set to skip and prune at the paper's rates"
    note = f"{note}; {len(frames)} simulated frames"
    unpadded = SwanFrame(_UnpaddedSwan.like(model))
    return Workload(name, note, arguments, frames, _BUDGETS, _detections_difference, unpadded, needs_autocast=True)


class _UnpaddedSwan(Swan):
    """SWAN as eager PyTorch would have it: the head sees only the kept tokens, and the layers only real pillars."""

    @classmethod
    def like(cls, model: Swan) -> Swan:
        unpadded, config = copy.deepcopy(model), model.config
        unpadded.__class__ = cls
        # FlatFormer attends within whole groups, so this is the least that it can run.
        whole_groups = tuple(range(config.lidar_group, config.grid.capacity + 1, config.lidar_group))
        unpadded.flatformer.config = changed_config(config, {"pillar_buckets": whole_groups}, "the race")
        return unpadded

    def decode(self, tokens: Tokens, keep: Tensor, projections: Tensor) -> tuple[Tensor, Tensor]:
        rows = keep[0].nonzero()[:, 0]
        kept = Tokens(*(part.index_select(1, rows) for part in tokens))
        logits, codes = self.head(self.head.queries(projections), kept, torch.ones_like(keep[:, : len(rows)]))
        return logits, codes


def _detections_difference(found: Arrays, expected: Arrays) -> float:
    """The worst of the layers chosen, the tokens kept, the scores and the best boxes' centres and sizes."""
    # Boxes whose scores tie may swap places, so each is looked up.
    best = expected["boxes"][:_BOXES_COMPARED, None, :6]
    gaps = (np.abs(found["boxes"][:, :6] - best) / (1 + np.abs(best))).max(2).min(1)
    differences = [
        (found["selected"] != expected["selected"]).any(),
        (found["kept"] != expected["kept"]).mean(),
        relative_error(found["scores"], expected["scores"]),
        np.median(gaps),
    ]
    return float(np.max(differences))
