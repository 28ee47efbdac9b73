"""Training SiMO and its baselines, from a name to a weights file."""

from functools import partial
from itertools import pairwise

from edgerun.errors import InputError
from edgerun.models.simo.batches import BatchSource
from edgerun.models.simo.model import load_simo
from edgerun.models.simo.names import METHOD_STAGES, STAGES
from edgerun.models.simo.recipes import RECIPES
from edgerun.models.simo.sources import open_scenes
from edgerun.models.simo.stages import make_stages
from edgerun.models.training_job import Losses, TrainingJob


def train_simo(job: TrainingJob) -> Losses | None:
    stages = job.chosen_stages(STAGES)
    model = load_simo(job.name, job.weights, job.config, seed=job.seed, for_training=True)
    for order in METHOD_STAGES.values():
        for before, stage in pairwise(order):
            if stage in stages and before not in {*stages, *model.trained_stages}:
                raise InputError(f"the stage '{stage}' comes after '{before}'; pass --weights, or add that stage")
    recipe = RECIPES[job.name]
    batch_size = job.batch_size or recipe.batch_size
    count = job.scenes or (None if job.data else recipe.simulated_scenes)
    scenes = open_scenes(model.config, job.data, count=count, seed=job.seed, training=True)
    frames_by_stage = {stage: recipe.schedules[stage].frames for stage in stages}
    stages_of = partial(make_stages, model, recipe, BatchSource(scenes, model.config, batch_size))

    def finish() -> None:
        # Batch statistics stay as they are, since a variance may not fit FP16.
        for parameter in model.parameters() if recipe.saves_half else ():
            parameter.data = parameter.data.half()

    return job.run(model, frames_by_stage, batch_size, stages_of, {"frames": len(scenes)}, finish)
