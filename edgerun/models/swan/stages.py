"""The losses of SWAN's four stages: detector, controller, SkipGate and pruning."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from edgerun.models.detection_loss import detection_loss
from edgerun.models.relaxations import gumbel_like, gumbel_sigmoid, soft_top_mask, straight_through
from edgerun.models.swan.batches import Batch, BatchSource
from edgerun.models.swan.controller import Assessment, Controller, bounded
from edgerun.models.swan.layer_names import CAMERA_LAYERS, LAYER_BUDGETS, LIDAR_LAYERS
from edgerun.models.swan.model import KEEP_LOGIT, Sensed, Swan
from edgerun.models.swan.recipes import Recipe
from edgerun.models.swan.routing import Router, fixed_router
from edgerun.models.training import Stage
from edgerun.nn import top_mask

LAYER_DROP = 0.2
# The chance for LiDAR, and failing that for the cameras, that a batch runs none of its layers, or lacks it.
NO_LAYERS = (0.3, 0.2)
NO_SENSOR = (0.3, 0.1)
# Temperatures fall as in the paper, whose later stages each last this many epochs.
EPOCHS = 16
CORRUPTION_ONLY_STEPS = 50
HINGE_MARGIN = 2.0

Losses = dict[str, Tensor]


def _epoch(progress: float) -> int:
    return 1 + int(progress * EPOCHS)


def _one_or_neither(chances: tuple[float, float]) -> tuple[bool, bool]:
    first, second = (torch.rand(2) < torch.tensor(chances)).tolist()
    return first, second and not first


class Objectives:
    """Each public method maps a batch and the share of its stage that is done to loss terms."""

    def __init__(self, model: Swan, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe

    def detector(self, batch: Batch, progress: float) -> Losses:
        no_lidar, no_camera = _one_or_neither(NO_SENSOR)
        sensed = self.model.sense(*batch[:4], not no_lidar, not no_camera)
        tokens, keep = self.model.encode(sensed, self._layer_drop())
        return {
            "detection": self._detection(batch, *self.model.decode(tokens, keep > 0, sensed.projections)),
            "auxiliary": self.model.head.auxiliary_loss(
                tokens, keep > 0, sensed.projections, batch.labels, batch.codes
            ),
        }

    def controller(self, batch: Batch, progress: float, *, neural_sort: bool, warm_up: float) -> Losses:
        controller = self.model.controller if neural_sort else self.model.ste_controller
        sensed = self.model.sense(*batch[:4])
        (context, scores), budgets = self._assess(controller, sensed)
        losses = {"corruption": functional.cross_entropy(controller.corruption(context), batch.corruptions)}
        if progress < warm_up:
            return losses
        noisy = bounded(scores) + gumbel_like(scores)
        if neural_sort:
            selected = soft_top_mask(noisy, budgets, 0.5 / _epoch(progress))
        else:
            selected = straight_through(top_mask(noisy, budgets[:, None]), noisy.softmax(1))
        return {**losses, "detection": self._run(batch, sensed, fixed_router(selected))}

    def skipgate(self, batch: Batch, progress: float) -> Losses:
        sensed = self.model.sense(*batch[:4])
        selected, gate_logits = self._select(sensed)
        hinges = []

        def soft_router(slot: int, summarise: Callable[[], Tensor]) -> Tensor:
            logits, is_lidar = bounded(gate_logits(slot, summarise())), slot < LIDAR_LAYERS
            hinges.append((logits + HINGE_MARGIN).relu().mean() * self.recipe.hinge_weights[not is_lidar])
            return selected[:, slot] * gumbel_sigmoid(logits, max(4 / _epoch(progress) ** (1 + is_lidar), 0.05))

        return {"detection": self._run(batch, sensed, soft_router), "hinge": torch.stack(hinges).sum()}

    def pruning(self, batch: Batch, progress: float, *, hard: bool) -> Losses:
        sensed = self.model.sense(*batch[:4])
        if hard and torch.rand(()) < 0.5:
            # The head learns in this stage, and the methods without pruning share it.
            return {"unpruned": self._run(batch, sensed, self._layer_drop())}
        selected, gate_logits = self._select(sensed)
        masks = []

        def router(slot: int, summarise: Callable[[], Tensor]) -> Tensor:
            return selected[:, slot] & (gate_logits(slot, summarise()) >= 0)

        def scale_features(score: Callable[[], Tensor], sensor: str) -> Tensor:
            logits = score()
            masks.append(straight_through(logits > KEEP_LOGIT, logits.sigmoid()))
            return masks[-1]

        def weigh_attention(score: Callable[[], Tensor], sensor: str) -> Tensor:
            masks.append(gumbel_sigmoid(score() - KEEP_LOGIT, 0.2 if hard else 0.7))
            return torch.ones_like(masks[-1])

        if self.recipe.prunes_by_attention:
            tokens, _ = self.model.encode(sensed, router, weigh_attention)
            valid = torch.cat(masks, 1)
        else:
            tokens, keep = self.model.encode(sensed, router, scale_features)
            valid = (keep > 0.5) | (not hard)
        return {
            "detection": self._detection(batch, *self.model.decode(tokens, valid, sensed.projections)),
            "kept": torch.stack([mask.mean() for mask in masks]).sum() * self.recipe.token_weight,
        }

    def _layer_drop(self) -> Router:
        rates = torch.full((2,), LAYER_DROP)
        rates[torch.tensor(_one_or_neither(NO_LAYERS))] = 1.0
        rates = rates.repeat_interleave(torch.tensor([LIDAR_LAYERS, CAMERA_LAYERS]))
        return fixed_router(torch.rand_like(rates) >= rates)

    def _assess(self, controller: Controller, sensed: Sensed) -> tuple[Assessment, Tensor]:
        index = torch.randint(len(LAYER_BUDGETS), (len(sensed.projections),), device=sensed.images.device)
        return controller(sensed.pillars, sensed.images, True, True, index), index.new_tensor(LAYER_BUDGETS)[index]

    def _select(self, sensed: Sensed) -> tuple[Tensor, Callable[[int, Tensor], Tensor]]:
        (context, scores), budgets = self._assess(self.model.controller, sensed)
        selected = top_mask(scores, budgets[:, None])
        return selected, self.model.gate_logits(context, selected)

    def _run(self, batch: Batch, sensed: Sensed, router: Router) -> Tensor:
        tokens, keep = self.model.encode(sensed, router)
        return self._detection(batch, *self.model.decode(tokens, keep > 0, sensed.projections))

    def _detection(self, batch: Batch, logits: Tensor, codes: Tensor) -> Tensor:
        layers = zip(logits, codes, strict=True)
        return torch.stack([detection_loss(*layer, batch.labels, batch.codes) for layer in layers]).sum()


def make_stages(model: Swan, recipe: Recipe, batches: BatchSource, steps: dict[str, int]) -> list[Stage]:
    """The stages named in `steps`, in the order in which they must run."""
    objectives = Objectives(model, recipe)
    detector = [model.pillars, model.flatformer, model.bev_neck, model.swin, model.camera_neck, model.head]
    pruners = [model.lidar_pruner, model.camera_pruner]

    def controller(name: str) -> Callable[[Batch, float], Losses]:
        warm_up = min(CORRUPTION_ONLY_STEPS / steps.get(name, 1), 0.25)
        return partial(objectives.controller, neural_sort=name == "controller", warm_up=warm_up)

    plans: dict[str, tuple[list[torch.nn.Module], Callable[[Batch, float], Losses]]] = {
        "detector": (detector, objectives.detector),
        "controller": ([model.controller], controller("controller")),
        "ste": ([model.ste_controller], controller("ste")),
        "skipgate": ([model.lidar_gate, model.camera_gate], objectives.skipgate),
        "soft-pruning": (pruners, partial(objectives.pruning, hard=False)),
        "hard-pruning": ([*pruners, model.head], partial(objectives.pruning, hard=True)),
    }
    return [
        Stage(name, steps[name], recipe.schedules[name].learning_rate, modules, batches, losses)
        for name, (modules, losses) in plans.items()
        if name in steps
    ]
