"""Scoring SiMO and its baselines through their exported bundles."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

import edgerun
from edgerun.errors import InputError
from edgerun.models.arithmetic import route_gflops
from edgerun.models.data.fleet import SAME_VEHICLE_M, Scene, Scenes, lidar2ego, shared_boxes
from edgerun.models.simo.average_precision import Comparison, average_precision
from edgerun.models.simo.config import SimoConfig
from edgerun.models.simo.exporting import export_simo
from edgerun.models.simo.model import Simo
from edgerun.models.simo.names import METHOD_STAGES
from edgerun.models.simo.sources import frame_inputs, in_range
from edgerun.plan import Array
from edgerun.progress import Progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    method: str
    condition: str
    budget: int
    score: float  # AP at an IoU of 0.5
    ap30: float
    ap70: float
    unconnected: float  # the score without the collaborators themselves, which can hardly be missed
    layers: float  # sensor encoders that ran in a frame
    gflops: float


class Tally:
    """One row's frames so far. The true boxes are those that any vehicle of the scene sees, whatever the condition."""

    def __init__(self, config: SimoConfig, method: str, condition: str, budget: int) -> None:
        self.config, self.method, self.condition, self.budget = config, method, condition, budget
        self.frames: list[Comparison] = []
        self.unconnected: list[Comparison] = []
        self.work: list[tuple[int, float]] = []

    def add(self, scene: Scene, outputs: Mapping[str, Array], encoders: int = 0, gflops: float = 0.0) -> None:
        boxes, scores = (outputs[name][outputs["valid"]] for name in ("boxes", "scores"))
        truths, connected_m = in_range(shared_boxes(scene), self.config), lidar2ego(scene)[1:, :2, 3]
        self.frames.append(Comparison.of(boxes, scores, truths))
        found, true = ((cdist(each[:, :2], connected_m) >= SAME_VEHICLE_M).all(1) for each in (boxes, truths))
        self.unconnected.append(Comparison.of(boxes[found], scores[found], truths[true]))
        self.work.append((encoders, gflops))

    def row(self) -> Row:
        score, ap30, ap70 = (average_precision(self.frames, min_iou) for min_iou in (0.5, 0.3, 0.7))
        unconnected, (layers, gflops) = average_precision(self.unconnected, 0.5), np.mean(self.work, 0).tolist()
        return Row(self.method, self.condition, self.budget, score, ap30, ap70, unconnected, layers, gflops)


def trained_methods(model: Simo, methods: Sequence[str]) -> list[str]:
    """Weights with no training at all are scored as they are, with a warning at export."""
    trained = model.trained_stages
    kept = [method for method in methods if not trained or trained.issuperset(METHOD_STAGES[method])]
    if not kept:
        raise InputError(f"nothing to score: these weights lack stages of {' or '.join(methods)}")
    for method in set(methods) - set(kept):
        logger.warning("leaving out '%s': these weights lack some of its stages", method)
    return kept


def score_bundles(
    model: Simo,
    scenes: Scenes,
    methods: Sequence[str],
    conditions: Sequence[str],
    budgets: Sequence[int],
    engine: str,
    progress: Progress,
) -> list[Row]:
    """Export each method, and run the scenes through it."""
    config = model.config
    tallies = [Tally(config, m, condition, b) for m in methods for condition in conditions for b in budgets]
    example = frame_inputs(scenes[0], config)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        runtimes = {}
        for method in methods:
            path = Path(folder) / f"{method}.edgerun"
            export_simo(model, path, [example], method, progress)
            runtimes[method] = stack.enter_context(edgerun.load(path, engine=engine, progress=progress))
        for index in progress(range(len(scenes)), "scoring"):
            scene = scenes[index]
            for tally in tallies:
                runtime = runtimes[tally.method]
                frame = runtime.run(frame_inputs(scene, config, tally.condition), budget=tally.budget)
                encoders = frame.route["lidar"] + frame.route["camera"]
                tally.add(scene, frame.outputs, encoders, route_gflops(runtime.workspace.plan, frame.route))
    return [tally.row() for tally in tallies]
