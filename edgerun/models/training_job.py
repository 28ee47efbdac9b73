"""One `edgerun train`: what the user asked for, and the way from there to a weights file."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgerun.errors import InputError
from edgerun.models.loading import BuiltInModel, describe, save_model
from edgerun.models.settings import among
from edgerun.models.training import Stage, Trainer

Losses = dict[str, dict[str, float]]  # stage -> term -> its last value


@dataclass(frozen=True)
class TrainingJob:
    """What is None is the recipe's."""

    name: str
    output: Path
    data: Path | None = None
    weights: str | Path | None = None
    config: Path | None = None
    stages: Sequence[str] | None = None
    steps: int | None = None  # of each stage
    batch_size: int | None = None
    scenes: int | None = None
    seed: int = 0
    workers: int = 0
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.output.is_dir():
            example = self.output / f"{self.name}.safetensors"
            raise InputError(f"{self.output} is a folder; name a file, such as {example}")
        if self.output.exists() and not self.overwrite:
            raise InputError(f"{self.output} exists; choose another name, or pass --overwrite")

    def chosen_stages(self, known: Sequence[str]) -> list[str]:
        return list(among("stage", self.stages or known, known))

    def run(
        self,
        model: BuiltInModel,
        frames_by_stage: Mapping[str, int],
        batch_size: int,
        make_stages: Callable[[dict[str, int]], Sequence[Stage]],
        record: Mapping[str, Any],
        finish: Callable[[], None] = lambda: None,
    ) -> Losses | None:
        """Train and save. Returns None in all processes but the first.

        `frames_by_stage` counts what all processes see together, and `make_stages` is given each stage's steps.
        A run resumes only if `record` is the same. `finish` comes before saving, to merge adapters for example.
        """
        checkpoint = self.output.with_name(f"{self.output.name}.checkpoint")
        record = {**describe(model, self.name), "batch size": batch_size, **record}
        trainer = Trainer(model, checkpoint, record, seed=self.seed, workers=self.workers)
        frames_a_step = batch_size * trainer.accelerator.num_processes
        steps = {stage: self.steps or math.ceil(frames / frames_a_step) for stage, frames in frames_by_stage.items()}
        losses = trainer.run(make_stages(steps), resume=self.resume)
        if not trainer.accelerator.is_main_process:
            return None
        finish()
        model.trained_stages |= set(steps)
        save_model(model, self.name, self.output)
        checkpoint.unlink()
        return losses
