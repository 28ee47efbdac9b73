"""Training a VLA, from its name to a weights file."""

from collections.abc import Callable
from functools import cache, partial

import torch
from peft import LoraConfig, LoraModel
from torch import nn

from edgerun.errors import InputError
from edgerun.models.training import Stage
from edgerun.models.training_job import Losses, TrainingJob
from edgerun.models.vla.batches import Clips
from edgerun.models.vla.drives import Drive, simulated_drive
from edgerun.models.vla.grpo import Anchor, budget_losses
from edgerun.models.vla.imitation import base_losses, routing_losses
from edgerun.models.vla.loading import load_vla
from edgerun.models.vla.model import Vla
from edgerun.models.vla.recipes import RECIPES, STAGES, Recipe
from edgerun.models.vla.recorded import read_drives

_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def train_vla(job: TrainingJob) -> Losses | None:
    stages = sorted(job.chosen_stages(STAGES), key=STAGES.index)
    model = load_vla(job.name, job.weights, job.config, seed=job.seed, for_training=True)
    for stage in stages:
        if missing := [s for s in STAGES[: STAGES.index(stage)] if s not in {*stages, *model.trained_stages}]:
            raise InputError(f"the stage '{stage}' needs '{missing[0]}' first; pass --weights, or add that stage")
    config, recipe = model.config, RECIPES[job.name]
    batch_size = job.batch_size or recipe.batch_size
    longest_clip = max(recipe.schedules[stage].clip_frames for stage in stages)
    recorded = read_drives(job.data, config, job.scenes, longest_clip) if job.data else None
    drive_count = len(recorded) if recorded else job.scenes or recipe.simulated_drives

    def clips(stage: str) -> Clips:
        schedule, first = recipe.schedules[stage], STAGES.index(stage) * drive_count
        simulated: Callable[[int], Drive] = cache(lambda index: simulated_drive(config, job.seed, first + index))
        drive, stride = (recorded.__getitem__, 1) if recorded else (simulated, schedule.simulated_stride)
        return Clips(drive, drive_count, config.vocabulary, batch_size, schedule.clip_frames, stride)

    # Both hang on the model while it trains, so that a checkpoint holds them.
    adapters = _add_adapters(model, recipe, job.seed) if "routing" in stages else None
    model.anchor = anchor = Anchor(model)

    def make_stages(steps: dict[str, int]) -> list[Stage]:
        low_rank = nn.ModuleList(module for name, module in model.named_modules() if ".lora_" in name)
        routing = [model.deviations, model.router]
        others = {
            id(weight) for module in (low_rank, *routing, model.scheduler, anchor) for weight in module.parameters()
        }
        base = nn.ParameterList(weight for weight in model.parameters() if id(weight) not in others)
        plans: dict[str, tuple[list[nn.Module], Callable[..., dict[str, torch.Tensor]]]] = {
            "base": ([base], partial(base_losses, model, recipe)),
            "routing": (
                [low_rank, model.target_encoder, *routing],
                partial(routing_losses, model, recipe, steps.get("routing", 0)),
            ),
            "budget": ([model.scheduler, model.deviations], partial(budget_losses, model, anchor, recipe)),
        }
        return [
            Stage(name, count, recipe.schedules[name].learning_rate, plans[name][0], clips(name), plans[name][1])
            for name, count in steps.items()
        ]

    def finish() -> None:
        del model.anchor
        if adapters is not None:
            adapters.merge_and_unload()

    clip_counts = {stage: recipe.schedules[stage].clips for stage in stages}
    return job.run(model, clip_counts, batch_size, make_stages, {"drives": drive_count}, finish)


def _add_adapters(model: Vla, recipe: Recipe, seed: int) -> LoraModel:
    settings = LoraConfig(
        r=recipe.lora_rank,
        lora_alpha=2 * recipe.lora_rank,
        lora_dropout=recipe.lora_dropout,
        target_modules=_PROJECTIONS,
        layers_to_transform=list(range(model.config.prefix_layers)),
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return LoraModel(model.language, settings, "default")
