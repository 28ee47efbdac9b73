"""SWAN on the command line."""

from __future__ import annotations

import logging
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgerun.cli.common import progress_bar
from edgerun.cli.families import EvalRequest, ExportRequest, Report
from edgerun.cli.families.legs import leg_columns, leg_rows
from edgerun.cli.frame_files import read_archive
from edgerun.errors import InputError
from edgerun.models.data.corruptions import CONDITIONS
from edgerun.models.swan import evaluate as scoring
from edgerun.models.swan import exporting
from edgerun.models.swan.loading import load_swan
from edgerun.models.swan.methods import BUDGETS, METHODS
from edgerun.models.swan.sources import open_frames

if TYPE_CHECKING:
    from edgerun.models.training_job import Losses, TrainingJob

SIMULATED_SCENES = 200
_SCORE_COLUMNS = {
    "Condition": ("condition", ""),
    "Method": ("method", ""),
    "Budget": ("budget", ""),
    "mAP": ("score", ".3f"),
    "NDS": ("nds", ".3f"),
    "Layers": ("layers", ".1f"),
    "Of them LiDAR": ("lidar_layers", ".1f"),
    "Tokens kept": ("kept_tokens", ".0%"),
    "GFLOPs": ("gflops", ".3g"),
}

_log = logging.getLogger("edgerun")


def export_arguments(request: ExportRequest) -> dict[str, Any]:
    model = load_swan(request.name, request.weights, request.config)
    return exporting.export_arguments(model, request.examples, request.budgets_ms)


def train(job: TrainingJob) -> Losses | None:
    from edgerun.models.swan.train import train_swan

    return train_swan(job)


def evaluate(request: EvalRequest) -> Report:
    name, data, seed = request.name, request.data, request.seed
    on_device = request.save_frames or request.predictions
    conditions = list(request.conditions or (["clean"] if on_device else CONDITIONS))
    if (on_device and len(conditions) > 1) or (request.save_frames and request.predictions):
        raise InputError("--save-frames and --predictions are separate steps, and each takes one condition")
    methods, budgets = request.methods or list(METHODS), request.budgets or [str(budget) for budget in BUDGETS]
    scoring.check_choices(methods, conditions, budgets)
    # A device's frames and outputs need only the settings, so nothing is downloaded for them.
    model = load_swan(name, request.weights or ("random" if on_device else None), request.config)
    count = request.scenes or (None if data else SIMULATED_SCENES)
    frames = open_frames(model.config, data, count=count, seed=seed, training=False)
    if folder := request.save_frames:
        scoring.save_frames(scoring.under_condition(frames, conditions[0], seed, progress_bar), folder)
        return Report({"folder": folder, "frames": len(frames)}, f"wrote {len(frames)} frames to {folder}")
    if request.submission:
        request.submission.mkdir(parents=True, exist_ok=True)
    if not request.conditions and "beams" in conditions and frames[0].rings is None:
        conditions.remove("beams")

    if request.predictions:
        tallies = iter([scoring.score_saved(model.config, frames, read_archive(request.predictions), conditions[0])])
    else:
        runs = scoring.plan_runs(model, methods, [int(budget) for budget in budgets])
        tallies = scoring.score_bundle(model, frames, runs, conditions, seed, request.engine, progress_bar)
    rows = []
    for tally in tallies:
        rows.append(asdict(tally.row()))
        if request.submission:
            tally.write_submission(request.submission)
    source = str(data or "simulated streets")
    result = {"model": name, "data": source, "frames": len(frames), "seed": seed, "rows": rows}
    return Report(result, f"{name} on {len(frames)} frames of {source}", _SCORE_COLUMNS, rows)


def demo(animated: bool, seed: int, engine: str) -> tuple[bytes, Report]:
    from edgerun.models.swan.drive import LEGS, drive
    from edgerun.models.swan.picture import draw_animation, draw_picture

    model = load_swan("swan-tiny")
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "swan-tiny.edgerun"
        _log.info("exporting swan-tiny")
        exporting.export_swan(model, bundle, progress=progress_bar)
        moments, governed = drive(bundle, model.config, seed, engine)
    picture = draw_animation(moments, model.config) if animated else draw_picture(moments, model.config, governed)
    misses = sum(frame.latency_ms > governed.deadline_ms for frame in governed.frames)
    governor = {"deadline_ms": round(governed.deadline_ms, 1), "frames": len(governed.frames), "misses": misses}

    legs = leg_rows(LEGS, moments)
    footer = "Under the governor, {misses} of {frames} frames missed a deadline of {deadline_ms} ms.".format(**governor)
    return picture, Report({"legs": legs, "governor": governor}, "", leg_columns("Layers"), legs, [footer])
