"""The Scene-Adaptive VLA on the command line."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import edgerun
from edgerun.cli.common import progress_bar
from edgerun.cli.families import EvalRequest, ExportRequest, Report
from edgerun.errors import InputError
from edgerun.models.vla import evaluate as scoring
from edgerun.models.vla import exporting
from edgerun.models.vla.loading import load_vla
from edgerun.models.vla.model import Vla
from edgerun.models.vla.recorded import read_drives

if TYPE_CHECKING:
    from edgerun.models.training_job import Losses, TrainingJob

SIMULATED_ROUTES = 100
_SCORE_COLUMNS = {
    "Method": ("method", ""),
    "Budget": ("budget", ""),
    "Score": ("score", ".3f"),
    "±": ("score_error", ".3f"),
    "Layers": ("layers", ".1f"),
    "Straight": ("straight_layers", ".1f"),
    "Turn": ("turn_layers", ".1f"),
    "Obstacle": ("obstacle_layers", ".1f"),
    "Collisions": ("collisions", ""),
    "Left lane": ("lane_departures", ""),
    "Explained": ("explained", ".0%"),
}
_SITUATION_COLUMNS = {
    "Situation": ("situation", ""),
    "Frames": ("frames", ""),
    "Layers": ("layers", ".1f"),
    "Median ms": ("latency_ms", ".2f"),
}


def export_arguments(request: ExportRequest) -> dict[str, Any]:
    return exporting.export_arguments(load_vla(request.name, request.weights, request.config), request.examples)


def train(job: TrainingJob) -> Losses | None:
    from edgerun.models.vla.train import train_vla

    return train_vla(job)


def evaluate(request: EvalRequest) -> Report:
    if request.conditions and request.conditions != ["clean"]:
        raise InputError(f"the only condition of {request.name} is clean")
    model = load_vla(request.name, request.weights, request.config)
    config, seed = model.config, request.seed
    methods, budgets = request.methods or scoring.METHODS, request.budgets or [str(config.layers)]
    scoring.check_choices(config, methods, budgets)
    if request.data:
        drives = read_drives(request.data, config, request.scenes)
        routes = [partial(scoring.replay_drive, config, drive) for drive in drives]
    else:
        routes = [partial(scoring.drive_course, config, seed, n) for n in range(request.scenes or SIMULATED_ROUTES)]
    with _running(model, request.engine) as runtime:
        scored = scoring.score_methods(runtime, config, routes, methods, [*map(int, budgets)], seed, progress_bar)
        rows = [asdict(row) for row in scored]
    source, loop = (str(request.data), "open") if request.data else ("simulated streets", "closed")
    result = {"model": request.name, "data": source, "loop": loop, "routes": len(routes), "seed": seed, "rows": rows}
    return Report(result, f"{request.name} on {len(routes)} routes of {source}, {loop} loop", _SCORE_COLUMNS, rows)


def demo(animated: bool, seed: int, engine: str) -> tuple[bytes, Report]:
    from edgerun.models.vla.demo import demo_drive, situation_rows
    from edgerun.models.vla.picture import draw_animation, draw_picture

    model = load_vla("vla-tiny")
    with _running(model, engine) as runtime:
        moments, trip = demo_drive(runtime, model.config, seed)
    rows = situation_rows(moments)
    result = {"situations": rows, "score": trip.score}
    footer = (
        f"The drive scored {trip.score:.2f}; collisions: {len(trip.struck)}, lane departures: {trip.lane_departures}."
    )
    picture = draw_animation(moments) if animated else draw_picture(moments)
    return picture, Report(result, "", _SITUATION_COLUMNS, rows, [footer])


@contextmanager
def _running(model: Vla, engine: str) -> Iterator[edgerun.Runtime]:
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "vla.edgerun"
        exporting.export_vla(model, bundle, progress=progress_bar)
        with edgerun.load(bundle, engine=engine) as runtime:
            yield runtime
