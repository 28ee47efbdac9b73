"""Training a SWAN model, from its name to a weights file."""

from functools import partial

from edgerun.errors import InputError
from edgerun.models.swan.batches import BatchSource
from edgerun.models.swan.loading import load_swan
from edgerun.models.swan.methods import STAGES
from edgerun.models.swan.recipes import RECIPES
from edgerun.models.swan.sources import open_frames
from edgerun.models.swan.stages import make_stages
from edgerun.models.training_job import Losses, TrainingJob


def train_swan(job: TrainingJob) -> Losses | None:
    stages = job.chosen_stages(STAGES)
    model = load_swan(job.name, job.weights, job.config, seed=job.seed, for_training=True)
    if "detector" not in {*stages, *model.trained_stages}:
        raise InputError(f"the stage '{stages[0]}' needs a trained detector; pass --weights, or add that stage")
    recipe = RECIPES[job.name]
    batch_size = job.batch_size or recipe.batch_size
    count = job.scenes or (None if job.data else recipe.simulated_scenes)
    frames = open_frames(model.config, job.data, count=count, seed=job.seed, training=True)
    batches = BatchSource(frames, model.config, recipe.augmentation, batch_size)
    frames_by_stage = {stage: recipe.schedules[stage].frames for stage in stages}
    stages_of = partial(make_stages, model, recipe, batches)
    return job.run(model, frames_by_stage, batch_size, stages_of, {"frames": len(frames)})
