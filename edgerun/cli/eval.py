"""`edgerun eval`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from edgerun.cli import common, model_options
from edgerun.errors import InputError
from edgerun.models.swan.methods import BUDGETS, METHODS

SIMULATED_SCENES = 200
# Heading -> the row's field and its format.
_COLUMNS = {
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


def evaluate(
    name: model_options.NameArgument,
    data: model_options.DataOption = None,
    weights: model_options.WeightsOption = None,
    config: model_options.ConfigOption = None,
    scenes: Annotated[int | None, typer.Option(min=1, help=f"Frames: all of --data, or {SIMULATED_SCENES}.")] = None,
    seed: model_options.SeedOption = 0,
    methods: Annotated[str, typer.Option(help="Which to score.")] = ",".join(METHODS),
    conditions: Annotated[
        str | None, typer.Option(help="Of clean,beams,fog,dark,camera-blur,lidar-blur. All if left out.")
    ] = None,
    budgets: Annotated[str, typer.Option(help="Which to score.")] = ",".join(map(str, BUDGETS)),
    engine: common.EngineOption = "auto",
    save_frames: Annotated[Path | None, typer.Option(help="Only write one condition's frames to a folder.")] = None,
    predictions: Annotated[Path | None, typer.Option(help="Score what `edgerun run` saved for those frames.")] = None,
    submission: Annotated[Path | None, typer.Option(help="A folder for each row in nuScenes' format.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Score a built-in model through its exported bundle: mAP, NDS and arithmetic."""
    from edgerun.cli.frame_files import read_archive

    with model_options.needing_extras("train"):
        from edgerun.models.data.corruptions import CONDITIONS
        from edgerun.models.swan import evaluate as scoring
        from edgerun.models.swan.loading import load_swan
        from edgerun.models.swan.sources import open_frames

    on_device = save_frames or predictions
    chosen = model_options.comma_list(conditions or ("clean" if on_device else ",".join(CONDITIONS)))
    if (on_device and len(chosen) > 1) or (save_frames and predictions):
        raise InputError("--save-frames and --predictions are separate steps, and each takes one condition")
    method_list, budget_list = model_options.comma_list(methods), model_options.comma_list(budgets)
    scoring.check_choices(method_list, chosen, budget_list)
    # A device's frames and outputs need only the settings, so nothing is downloaded for them.
    model = load_swan(name, weights or ("random" if on_device else None), config)
    count = scenes or (None if data else SIMULATED_SCENES)
    frames = open_frames(model.config, data, count=count, seed=seed, training=False)
    if save_frames:
        scoring.save_frames(scoring.under_condition(frames, chosen[0], seed, common.progress_bar), save_frames)
        if as_json:
            common.print_json({"folder": save_frames, "frames": len(frames)})
        else:
            print(f"wrote {len(frames)} frames to {save_frames}")
        return
    if submission:
        submission.mkdir(parents=True, exist_ok=True)
    if not conditions and "beams" in chosen and frames[0].rings is None:
        chosen.remove("beams")

    if predictions:
        tallies = iter([scoring.score_saved(model.config, frames, read_archive(predictions), chosen[0])])
    else:
        runs = scoring.plan_runs(model, method_list, [int(budget) for budget in budget_list])
        tallies = scoring.score_bundle(model, frames, runs, chosen, seed, engine, common.progress_bar)
    rows = []
    for tally in tallies:
        rows.append(asdict(tally.row()))
        if submission:
            tally.write_submission(submission)
    source = str(data or "simulated streets")
    if as_json:
        common.print_json({"model": name, "data": source, "frames": len(frames), "seed": seed, "rows": rows})
    else:
        print(f"{name} on {len(frames)} frames of {source}")
        common.print_table(list(_COLUMNS), map(_cells, rows))


def _cells(row: dict[str, Any]) -> list[str]:
    return ["" if row[field] is None else format(row[field], style) for field, style in _COLUMNS.values()]
