"""Scoring SWAN through its exported bundle, or from the outputs that a device saved."""

import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import edgerun
from edgerun.errors import InputError
from edgerun.files import replacing, write_atomically
from edgerun.models.arithmetic import route_gflops
from edgerun.models.data.corruptions import CONDITIONS
from edgerun.models.data.nuscenes_classes import RANGES_M
from edgerun.models.data.sample import Dataset, Sample
from edgerun.models.metrics import Objects, score_detections, submission_entries
from edgerun.models.settings import among
from edgerun.models.swan.batches import in_range
from edgerun.models.swan.budgets import LEVELS, NAIVE_LAYERS
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.exporting import export_methods, method_inputs
from edgerun.models.swan.layer_names import LAYER_BUDGETS, LAYER_NAMES, LIDAR_LAYERS
from edgerun.models.swan.methods import FIXED_LAYERS, LAST_STAGES, METHODS
from edgerun.models.swan.model import Swan
from edgerun.models.swan.sources import frame_inputs
from edgerun.plan import Array
from edgerun.progress import Progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """Means over the frames. What saved outputs cannot tell is None."""

    method: str
    condition: str
    budget: int | None
    score: float  # mAP
    nds: float
    layers: float | None
    lidar_layers: float | None
    kept_tokens: float  # a share of all tokens
    gflops: float | None


class Tally:
    """One row's frames so far."""

    def __init__(self, config: SwanConfig, method: str, condition: str, budget: int | None) -> None:
        self.config, self.key = config, (method, condition, budget)
        self.truths: list[Objects] = []
        self.detections: list[Objects] = []
        self.kept: list[float] = []
        self.work: list[tuple[int, int, float]] = []
        self.frames: list[tuple[str, Objects, Array]] = []

    def add(self, sample: Sample, outputs: Mapping[str, Array]) -> None:
        classes, valid = self.config.classes, outputs["valid"]
        detected = Objects.of(classes, outputs["boxes"][valid], outputs["labels"][valid], outputs["scores"][valid])
        truth = Objects.of(classes, sample.boxes, sample.labels, attributes=sample.attributes)
        self.truths.append(self._scored(truth, sample))
        self.detections.append(self._scored(detected, sample))
        self.kept.append(outputs["kept"].mean())
        self.frames.append((sample.token, detected, sample.lidar2global))

    def add_route(self, route: Mapping[str, int], gflops: float) -> None:
        ran = [route.get(name, 0) for name in LAYER_NAMES]
        self.work.append((sum(ran), sum(ran[:LIDAR_LAYERS]), gflops))

    def row(self) -> Row:
        scores = score_detections(self.truths, self.detections, self.config.classes)
        layers, lidar_layers, gflops = np.mean(self.work, 0).tolist() if self.work else (None, None, None)
        return Row(*self.key, scores.mean_ap, scores.nds, layers, lidar_layers, float(np.mean(self.kept)), gflops)

    def write_submission(self, folder: Path) -> None:
        meta = {"use_camera": True, "use_lidar": True, "use_radar": False, "use_map": False, "use_external": False}
        results = {frame[0]: submission_entries(*frame, self.config.classes) for frame in self.frames}
        name = "_".join(str(part) for part in self.key if part is not None)
        write_atomically(folder / f"{name}.json", json.dumps({"meta": meta, "results": results}).encode())

    def _scored(self, objects: Objects, sample: Sample) -> Objects:
        """Those within the model's range, and within nuScenes' range for their class."""
        ranges_m = np.array([RANGES_M.get(name, np.inf) for name in self.config.classes])
        near = np.hypot(*(objects.boxes[:, :2] - sample.ego_xy_m).T) < ranges_m[objects.labels]
        return objects[near & in_range(objects.boxes, self.config)]


def under_condition(frames: Dataset, condition: str, seed: int, progress: Progress) -> Iterator[Sample]:
    for index in progress(range(len(frames)), condition):
        yield CONDITIONS[condition](frames[index], np.random.default_rng([seed, index]))


def plan_runs(model: Swan, methods: Sequence[str], budgets: Sequence[int]) -> list[tuple[str, int]]:
    """The pairs of method and budget that exist. Only `swan` has the levels below 4, and `naive` the paper's."""
    runs = []
    for method in methods:
        offered = {"naive": tuple(NAIVE_LAYERS), "swan": tuple(LEVELS)}.get(method, LAYER_BUDGETS)
        if model.trained_stages and LAST_STAGES[method] not in model.trained_stages:
            logger.warning("leaving out '%s': these weights lack the stage '%s'", method, LAST_STAGES[method])
        elif method in FIXED_LAYERS:
            runs.append((method, LAYER_BUDGETS[-1]))
        else:
            runs += [(method, budget) for budget in budgets if budget in offered]
    if not runs:
        raise InputError(f"nothing to score: {', '.join(methods)} cannot run at budgets {list(budgets)}")
    return runs


def check_choices(methods: Sequence[str], conditions: Sequence[str], budgets: Sequence[str]) -> None:
    among("method", methods, METHODS)
    among("condition", conditions, CONDITIONS)
    among("budget", budgets, [str(budget) for budget in LEVELS])


def score_bundle(
    model: Swan,
    frames: Dataset,
    runs: Sequence[tuple[str, int]],
    conditions: Sequence[str],
    seed: int,
    engine: str,
    progress: Progress,
) -> Iterator[Tally]:
    """Export one bundle that holds every method, and run the frames through it."""
    if not model.trained_stages:
        logger.warning("the weights are untrained, so the scores mean nothing")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "methods.edgerun"
        export_methods(model, path, frame_inputs(frames[0]), progress)
        with edgerun.load(path, engine=engine, progress=progress) as runtime:
            for condition in conditions:
                tallies = [Tally(model.config, m, condition, FIXED_LAYERS.get(m, budget)) for m, budget in runs]
                for sample in under_condition(frames, condition, seed, progress):
                    for tally, (method, budget) in zip(tallies, runs, strict=True):
                        frame = runtime.run(method_inputs(frame_inputs(sample), method), budget=budget)
                        tally.add(sample, frame.outputs)
                        tally.add_route(frame.route, route_gflops(runtime.workspace.plan, frame.route))
                yield from tallies


def save_frames(samples: Iterable[Sample], folder: Path) -> None:
    """One .npz a frame, for `edgerun run` on a device."""
    if any(folder.glob("*.npz")):
        raise InputError(f"{folder} already holds frames, which would mix with these; choose an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(samples):
        with replacing(folder / f"{index:06}.npz") as file:
            np.savez(file, **frame_inputs(sample))  # type: ignore[arg-type, unused-ignore]


def score_saved(config: SwanConfig, frames: Dataset, saved: Mapping[str, Array], condition: str) -> Tally:
    """`saved` holds the outputs of all the frames, stacked as `edgerun run` stacks a folder's."""
    for name in ("boxes", "scores", "labels", "valid", "kept"):
        if name not in saved:
            raise InputError(f"the predictions have no '{name}'; save them with `edgerun run` on a SWAN bundle")
    if saved["boxes"].ndim == 2:
        saved = {name: array[None] for name, array in saved.items()}
    if len(saved["boxes"]) != len(frames):
        raise InputError(f"the predictions are of {len(saved['boxes'])} frames, not {len(frames)}; repeat --scenes")
    if saved["kept"].shape[1] != config.lidar_tokens + config.camera_tokens or saved["labels"].max() >= len(
        config.classes
    ):
        raise InputError("the predictions are of a model with other settings; repeat its --weights and --config")
    tally = Tally(config, "swan", condition, None)
    for index in range(len(frames)):
        tally.add(frames[index], {name: array[index] for name, array in saved.items()})
    return tally
