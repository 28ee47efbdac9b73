"""`edgerun eval`"""

from pathlib import Path
from typing import Annotated

import typer

from edgerun.cli import common, model_options
from edgerun.cli.families import EvalRequest, family_of

Choice = Annotated[
    str | None, typer.Option(help="Which to score, with commas between them. The model's page lists them.")
]


def evaluate(
    name: model_options.NameArgument,
    data: model_options.DataOption = None,
    weights: model_options.WeightsOption = None,
    config: model_options.ConfigOption = None,
    scenes: Annotated[int | None, typer.Option(min=1, help="How many frames or routes to score.")] = None,
    seed: model_options.SeedOption = 0,
    methods: Choice = None,
    conditions: Choice = None,
    budgets: Choice = None,
    engine: common.EngineOption = "auto",
    save_frames: Annotated[Path | None, typer.Option(help="SWAN: only write one condition's frames here.")] = None,
    predictions: Annotated[Path | None, typer.Option(help="SWAN: score what `edgerun run` saved for them.")] = None,
    submission: Annotated[Path | None, typer.Option(help="SWAN: a folder for each row in nuScenes' format.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Score a built-in model through its exported bundle."""
    files = {"save_frames": save_frames, "predictions": predictions, "submission": submission}
    model_options.refuse_unless_swan(name, **files)
    method_list, condition_list, budget_list = map(model_options.comma_list, (methods, conditions, budgets))
    request = EvalRequest(
        name, data, weights, config, scenes, seed, method_list, condition_list, budget_list, engine, **files
    )
    with model_options.needing_extras("train"):
        report = family_of(name).evaluate(request)
    model_options.print_report(report, as_json)
