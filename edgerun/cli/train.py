"""`edgerun train`"""

from pathlib import Path
from typing import Annotated

import typer

from edgerun.cli import model_options
from edgerun.cli.common import JsonOption, print_json
from edgerun.cli.families import family_of


def train(
    name: model_options.NameArgument,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="NAME.safetensors if left out.")] = None,
    data: model_options.DataOption = None,
    weights: model_options.WeightsOption = None,
    config: model_options.ConfigOption = None,
    stages: Annotated[str | None, typer.Option(help="Which to run, with commas between them. All if left out.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Of each stage, in place of the recipe's.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Frames a step in each process.")] = None,
    scenes: Annotated[int | None, typer.Option(min=1, help="How many frames to learn from.")] = None,
    seed: model_options.SeedOption = 0,
    workers: Annotated[int, typer.Option(min=0, help="Processes that load data.")] = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run that was writing this output.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output once training ends.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a built-in model, or fine-tune --weights. For several GPUs: accelerate launch -m edgerun train ..."""
    output = output or Path(f"{name}.safetensors")
    with model_options.needing_extras("train"):
        from edgerun.models.training_job import TrainingJob

        job = TrainingJob(
            name,
            output,
            data=data,
            weights=weights,
            config=config,
            stages=model_options.comma_list(stages),
            steps=steps,
            batch_size=batch_size,
            scenes=scenes,
            seed=seed,
            workers=workers,
            resume=resume,
            overwrite=overwrite,
        )
        losses = family_of(name).train(job)
    if losses is None:
        return
    if as_json:
        print_json({"weights": output, "losses": losses})
        return
    for stage, terms in losses.items():
        print(f"{stage}: {', '.join(f'{term} {value:.3f}' for term, value in terms.items())}")
    print(f"wrote {output}")
