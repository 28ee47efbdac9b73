"""Learning from the driver: the base model, and then the routing of layers under any budget."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from edgerun.models.relaxations import gumbel_like, straight_through
from edgerun.models.vla.batches import NO_WORD, Lesson
from edgerun.models.vla.history import Waypoints, advance, empty_history
from edgerun.models.vla.model import Tokens, Vla
from edgerun.models.vla.recipes import Recipe
from edgerun.nn import top_mask

MAX_LAYER_DROP = 0.6
LAYER_DROP_SHARE = 0.506  # of the base stage
GUMBEL_TEMPERATURE = 5.0
DIVERSITY_WEIGHTS = (0.01, 0.05)
DIVERSITY_RISE_STEPS = 1_000
BALANCE_WEIGHT = 0.01
MARGIN = 0.05

Losses = dict[str, Tensor]


def waypoint_losses(plan: Waypoints, wanted: Waypoints, knee_m: float) -> Tensor:
    """One for each sample."""
    route, speed = (
        functional.smooth_l1_loss(mine, true, reduction="none", beta=knee_m).sum(2).mean(1)
        for mine, true in zip(plan, wanted, strict=True)
    )
    return route + speed


def diversity_loss(masks: Tensor, scenes: Tensor) -> Tensor:
    """Two samples should not share more of their layers than their scenes have in common."""

    def likeness(rows: Tensor) -> Tensor:
        unit = functional.normalize(rows, eps=1.0)  # a mask may be empty
        return unit @ unit.T

    excess = (likeness(masks) - likeness(scenes) - MARGIN).relu().square().triu(1)
    return excess.sum() / max(math.comb(len(masks), 2), 1)


def balance_loss(masks: Tensor) -> Tensor:
    return ((masks.mean(0) - masks.mean().detach()).abs() - MARGIN).relu().square().mean()


def mean_terms(frames: list[Losses]) -> Losses:
    return {name: torch.stack([terms[name] for terms in frames]).mean() for name in frames[0]}


def base_losses(model: Vla, recipe: Recipe, clip: list[Lesson], progress: float) -> Losses:
    """Layers are dropped at first, to ready the model for gaps. Kept up, that leaves the later ones little to do."""
    config, (lesson,) = model.config, clip
    kept = torch.rand(config.layers) >= MAX_LAYER_DROP * torch.rand(()) * (progress <= LAYER_DROP_SHARE)
    layers = [index for index in range(config.layers) if index < config.prefix_layers or kept[index]]
    tokens = model.through(model.sequence(model.prompt(lesson.seen), lesson.text), layers)
    return _imitation(model, recipe, lesson, tokens, model.waypoints(tokens))


def routing_losses(model: Vla, recipe: Recipe, steps: int, clip: list[Lesson], progress: float) -> Losses:
    config, (batch,), device = model.config, clip[0].seen.time_ns.shape, clip[0].words.device
    risen = (1 - math.cos(math.pi * min(progress * steps / DIVERSITY_RISE_STEPS, 1))) / 2
    diversity_weight = DIVERSITY_WEIGHTS[0] + risen * (DIVERSITY_WEIGHTS[1] - DIVERSITY_WEIGHTS[0])
    history, frames = empty_history(config, batch, device), []
    for lesson in clip:
        shares = torch.empty(batch, device=device).uniform_(config.least_share, 1)
        layers = (shares * config.layers).long().clamp(min=config.prefix_layers)
        routed = layers - config.prefix_layers
        prompt = model.prompt(lesson.seen)
        assessed, attended = model.assess(prompt, history, lesson.text)
        tokens, scores = model.route(assessed, layers)
        soft = ((scores + gumbel_like(scores)) / GUMBEL_TEMPERATURE).softmax(1)
        masks = straight_through(top_mask(soft, routed[:, None]), soft)
        tokens = model.through_chosen(tokens, masks)
        plan = model.waypoints(tokens)
        scenes = torch.maximum(prompt.tokens.amax(1), model.router.budget_code(routed)).detach()
        frames.append(
            {
                **_imitation(model, recipe, lesson, tokens, plan),
                "diversity": diversity_weight * diversity_loss(masks, scenes),
                "balance": BALANCE_WEIGHT * balance_loss(masks),
            }
        )
        history = advance(history, lesson.seen, attended.detach(), Waypoints(*(part.detach() for part in plan)))
    return mean_terms(frames)


def _imitation(model: Vla, recipe: Recipe, lesson: Lesson, tokens: Tokens, plan: Waypoints) -> Losses:
    words = lesson.words.flatten()
    surprise = functional.cross_entropy(model.text_logits(tokens).flatten(0, 1), words, reduction="sum")
    return {
        "waypoints": waypoint_losses(plan, lesson.plan, recipe.loss_knee_m).mean(),
        "language": recipe.language_weight * surprise / (words != NO_WORD).sum().clamp(min=1),
    }
