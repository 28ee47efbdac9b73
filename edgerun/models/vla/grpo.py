"""Learning the budget by group-relative policy optimisation: several budgets are tried on each frame."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.vla.batches import Lesson
from edgerun.models.vla.config import ACTIONS
from edgerun.models.vla.history import Waypoints, advance, empty_history
from edgerun.models.vla.imitation import Losses, mean_terms, waypoint_losses
from edgerun.models.vla.model import Tokens, Vla
from edgerun.models.vla.recipes import Recipe
from edgerun.nn import top_mask

GROUP = 3
CLIP = 0.15
KL_WEIGHT = 0.02
ENTROPY_WEIGHT = 0.002
ANCHOR_WEIGHT = 1.0
TEMPERATURES = (1.4, 0.7)
UNIFORM_SHARES = (0.15, 0.02)
COOLING_SHARE = 0.4
REWARD_KNEE_M = 1.0  # Errors under this count squared, so layers are not spent on a few centimetres.


class Anchor(nn.Module):
    """The scheduler and the deviation encoders as the stage found them."""

    def __init__(self, model: Vla) -> None:
        super().__init__()
        self.scheduler, self.deviations = copy.deepcopy(model.scheduler), copy.deepcopy(model.deviations)

    def drop(self, model: Vla) -> None:
        self.scheduler.load_state_dict(model.scheduler.state_dict())
        self.deviations.load_state_dict(model.deviations.state_dict())

    def drift(self, model: Vla) -> Tensor:
        """The router reads the deviation tokens too, and does not learn in this stage."""
        now, then = (nn.utils.parameters_to_vector(owner.parameters()) for owner in (model.deviations, self.deviations))
        return functional.mse_loss(now, then)


def policy_loss(policy: Tensor, sampler: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
    """`policy` and `sampler` are probabilities (batch, ACTIONS); `actions` and `rewards` are (batch, GROUP)."""
    advantages = rewards - rewards.mean(1, keepdim=True)
    # One scale for the batch: scaling each group would count a trifle on a straight as much as a missed obstacle.
    advantages = advantages / (advantages.square().mean().sqrt() + 1e-6)
    ratios = policy.gather(1, actions) / sampler.gather(1, actions)
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


def budget_losses(model: Vla, anchor: Anchor, recipe: Recipe, clip: list[Lesson], progress: float) -> Losses:
    if progress == 0:
        anchor.drop(model)
    config, (batch,), device = model.config, clip[0].seen.time_ns.shape, clip[0].words.device
    cooled = min(progress / COOLING_SHARE, 1)
    temperature, uniform = (first + cooled * (last - first) for first, last in (TEMPERATURES, UNIFORM_SHARES))
    action_layers = torch.tensor(config.action_layers, device=device)
    history, frames = empty_history(config, batch, device), []
    for lesson in clip:
        assessed, attended = model.assess(model.prompt(lesson.seen), history)
        features = model.budget_features(assessed)
        logits = model.scheduler(features)
        policy = (logits / temperature).softmax(1)
        with torch.no_grad():
            sampler = (1 - uniform) * policy + uniform / ACTIONS
            actions = torch.multinomial(sampler, GROUP, replacement=True)
            tried = action_layers[functional.pad(actions, (0, 1), value=ACTIONS - 1)]
            plans = _plans(model, assessed, tried)
            wanted = Waypoints(*(part.repeat_interleave(GROUP + 1, 0) for part in lesson.plan))
            losses = waypoint_losses(plans, wanted, REWARD_KNEE_M).view_as(tried)
            rewards = (losses[:, -1:] - losses[:, :-1]).tanh() - recipe.budget_weight * actions / (ACTIONS - 1)
            reference = anchor.scheduler(features).log_softmax(1)
            history = advance(history, lesson.seen, attended, Waypoints(*(part[:: GROUP + 1] for part in plans)))
        log_policy = logits.log_softmax(1)
        frames.append(
            {
                "policy": policy_loss(policy, sampler, actions, rewards),
                "kl": KL_WEIGHT * (log_policy.exp() * (log_policy - reference)).sum(1).mean(),
                "entropy": ENTROPY_WEIGHT * (log_policy.exp() * log_policy).sum(1).mean(),
            }
        )
    return {**mean_terms(frames), "anchor": ANCHOR_WEIGHT * anchor.drift(model)}


def _plans(model: Vla, assessed: Tokens, layers: Tensor) -> Waypoints:
    """Each sample under each of its budgets `layers` (batch, tries). A layer runs only on those that chose it."""
    prefix = model.config.prefix_layers
    repeated = assessed._replace(hidden=assessed.hidden.repeat_interleave(layers.shape[1], 0))
    tokens, scores = model.route(repeated, layers.flatten())
    layer = model.layer_runner(tokens)
    for index, chosen in enumerate(top_mask(scores, layers.reshape(-1, 1) - prefix).unbind(1), prefix):
        if chosen.any():
            tokens.hidden[chosen] = layer(index, tokens.hidden[chosen])
    return model.waypoints(tokens)
