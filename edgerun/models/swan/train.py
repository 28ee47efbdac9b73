"""Training a SWAN model, from its name to a weights file."""

import math
from collections.abc import Sequence
from pathlib import Path

from edgerun.errors import InputError
from edgerun.models.swan.batches import BatchSource
from edgerun.models.swan.loading import describe, load_swan, save_swan
from edgerun.models.swan.methods import STAGES
from edgerun.models.swan.recipes import RECIPES
from edgerun.models.swan.sources import open_frames
from edgerun.models.swan.stages import make_stages
from edgerun.models.training import Trainer


def train_swan(
    name: str,
    output: Path,
    *,
    data: Path | None = None,
    weights: str | Path | None = None,
    config: Path | None = None,
    stages: Sequence[str] = STAGES,
    steps: int | None = None,
    batch_size: int | None = None,
    scenes: int | None = None,
    seed: int = 0,
    workers: int = 0,
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, dict[str, float]] | None:
    """Returns each stage's last losses, or None in all processes but the first. `steps` is for each stage."""
    if unknown := [stage for stage in stages if stage not in STAGES]:
        raise InputError(f"there is no stage '{unknown[0]}'; they are {', '.join(STAGES)}")
    if output.is_dir():
        raise InputError(f"{output} is a folder; name a file, such as {output / f'{name}.safetensors'}")
    if output.exists() and not overwrite:
        raise InputError(f"{output} exists; choose another name, or pass --overwrite")
    model = load_swan(name, weights, config, seed=seed, for_training=True)
    if "detector" not in {*stages, *model.trained_stages}:
        raise InputError(f"the stage '{stages[0]}' needs a trained detector; pass --weights, or add that stage")
    recipe = RECIPES[name]
    batch_size = batch_size or recipe.batch_size
    count = scenes or (None if data else recipe.simulated_scenes)
    frames = open_frames(model.config, data, count=count, seed=seed, training=True)
    batches = BatchSource(frames, model.config, recipe.augmentation, batch_size)

    checkpoint = output.with_name(f"{output.name}.checkpoint")
    record = {**describe(model, name), "batch size": batch_size, "frames": len(frames)}
    trainer = Trainer(model, checkpoint, record, seed=seed, workers=workers)
    frames_a_step = batch_size * trainer.accelerator.num_processes
    step_counts = {stage: steps or math.ceil(recipe.schedules[stage].frames / frames_a_step) for stage in stages}
    losses = trainer.run(make_stages(model, recipe, batches, step_counts), resume=resume)
    if not trainer.accelerator.is_main_process:
        return None
    model.trained_stages |= set(stages)
    save_swan(model, name, output)
    checkpoint.unlink()
    return losses
