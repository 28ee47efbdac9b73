"""SiMO on the command line."""

from __future__ import annotations

import logging
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgerun.cli.common import progress_bar
from edgerun.cli.families import EvalRequest, ExportRequest, Report
from edgerun.cli.families.legs import leg_columns, leg_rows
from edgerun.models.data.sample import spread_evenly
from edgerun.models.settings import among
from edgerun.models.simo import exporting
from edgerun.models.simo.alignment import procrustes_distances
from edgerun.models.simo.evaluate import score_bundles, trained_methods
from edgerun.models.simo.model import load_simo
from edgerun.models.simo.names import CONDITIONS, METHODS
from edgerun.models.simo.sources import open_scenes

if TYPE_CHECKING:
    from edgerun.models.training_job import Losses, TrainingJob

SIMULATED_SCENES = 200
PROCRUSTES_VIEWS = 50
_SCORE_COLUMNS = {
    "Method": ("method", ""),
    "Condition": ("condition", ""),
    "Budget": ("budget", ""),
    "AP@30": ("ap30", ".3f"),
    "AP@50": ("score", ".3f"),
    "AP@70": ("ap70", ".3f"),
    "AP@50, unconnected": ("unconnected", ".3f"),
    "Encoders": ("layers", ".1f"),
    "GFLOPs": ("gflops", ".3g"),
}

_log = logging.getLogger("edgerun")


def export_arguments(request: ExportRequest) -> dict[str, Any]:
    return exporting.export_arguments(load_simo(request.name, request.weights, request.config), request.examples)


def train(job: TrainingJob) -> Losses | None:
    from edgerun.models.simo.train import train_simo

    return train_simo(job)


def evaluate(request: EvalRequest) -> Report:
    name, data = request.name, request.data
    model = load_simo(name, request.weights, request.config)
    offered = [str(budget) for budget in range(model.config.vehicles)]
    methods = trained_methods(model, among("method", request.methods or METHODS, METHODS))
    conditions = among("condition", request.conditions or list(CONDITIONS), CONDITIONS)
    budgets = [int(budget) for budget in among("budget", request.budgets or offered[-1:], offered)]
    count = request.scenes or (None if data else SIMULATED_SCENES)
    scenes = open_scenes(model.config, data, count=count, seed=request.seed, training=False)
    rows = [*map(asdict, score_bundles(model, scenes, methods, conditions, budgets, request.engine, progress_bar))]

    egos = [scenes[index][0] for index in spread_evenly(len(scenes), PROCRUSTES_VIEWS)]
    distances = {method: procrustes_distances(model.detector(method), egos) for method in methods}
    footer = [
        f"Procrustes distances of {method} {when} fusion: {', '.join(f'{k} {v:.3f}' for k, v in pairs.items())}"
        for method in methods
        for when, pairs in distances[method].items()
    ]
    source = str(data or "simulated streets")
    result = {"model": name, "data": source, "frames": len(scenes), "seed": request.seed}
    heading = f"{name} on {len(scenes)} frames of {source}"
    return Report(result | {"rows": rows, "procrustes": distances}, heading, _SCORE_COLUMNS, rows, footer)


def demo(animated: bool, seed: int, engine: str) -> tuple[bytes, Report]:
    from edgerun.models.simo.drive import LEGS, drive
    from edgerun.models.simo.picture import draw_animation, draw_picture

    model = load_simo("simo-tiny")
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "simo-tiny.edgerun"
        _log.info("exporting simo-tiny")
        exporting.export_simo(model, bundle, progress=progress_bar)
        moments = drive(bundle, model.config, seed, engine)
    legs = leg_rows(LEGS, moments)
    draw = draw_animation if animated else draw_picture
    return draw(moments, model.config), Report({"legs": legs}, "", leg_columns("Encoders"), legs)
