"""One whole frame, from raw sensors to boxes, with every decision in the graph: what gets exported."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from edgerun.models.boxes import best_boxes
from edgerun.models.swan.budgets import LEVELS, NAIVE_LAYERS, cap_tokens, fill_milliseconds
from edgerun.models.swan.controller import Assessment, Controller
from edgerun.models.swan.layer_names import LAYER_BUDGETS, LAYER_NAMES, LIDAR_LAYERS
from edgerun.models.swan.methods import METHODS
from edgerun.models.swan.model import KEEP_LOGIT, Sensed, Swan
from edgerun.nn import check, gated, switch, top_mask

# A valid box's middle is within these of the range, and of the LiDAR's height.
MARGIN_M = 7.2
MAX_HEIGHT_M = 10.0

Outputs = dict[str, Tensor]


class _Frame(nn.Module):
    is_lidar: Tensor
    layer_budgets: Tensor
    levels: Tensor

    def __init__(self, model: Swan) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("is_lidar", torch.arange(len(LAYER_NAMES)) < LIDAR_LAYERS)
        self.register_buffer("layer_budgets", torch.tensor(LAYER_BUDGETS))
        self.register_buffer("levels", torch.tensor([[budget, *level] for budget, level in LEVELS.items()]))
        self.eval()
        model.head.freeze()

    def _available(self, sensed: Sensed) -> Tensor:
        return (self.is_lidar & sensed.has_lidar) | (~self.is_lidar & sensed.has_camera)

    def _assess(self, controller: Controller, sensed: Sensed, layers: Tensor) -> Assessment:
        """Under the trained budget nearest to `layers`. An absent sensor's layers rank last."""
        index = (layers > self.layer_budgets[:-1] + 1).sum(0, keepdim=True)
        context, scores = controller(sensed.pillars, sensed.images, sensed.has_lidar, sensed.has_camera, index)
        return Assessment(context, torch.where(self._available(sensed), scores[0].float(), -torch.inf))

    def _level(self, budget: Tensor) -> tuple[Tensor, ...]:
        found = self.levels[:, :1] == budget
        check(found.any(), f"the budget must be one of {list(LEVELS)}")
        return (self.levels[:, 1:] * found).sum(0).unbind()

    def _select(self, sensed: Sensed, scores: Tensor, layers: Tensor, sensors: Tensor) -> tuple[Sensed, Tensor]:
        """Where one sensor must go, it is the one with fewer layers at the smallest trained budget."""
        lidar_layers = (top_mask(scores, LAYER_BUDGETS[0]) & self.is_lidar).sum()
        lidar_leads, both = (2 * lidar_layers >= LAYER_BUDGETS[0]) & sensed.has_lidar, sensors > 1
        has_lidar, has_camera = (both | lidar_leads) & sensed.has_lidar, (both | ~lidar_leads) & sensed.has_camera
        sensed = sensed._replace(has_lidar=has_lidar, has_camera=has_camera)
        return sensed, top_mask(torch.where(self._available(sensed), scores, -torch.inf), layers)

    def _detect(
        self,
        sensed: Sensed,
        context: Tensor,
        selected: Tensor,
        *,
        may_skip: Tensor | bool = True,
        prune: Tensor | bool = True,
        token_eighths: Tensor | None = None,
    ) -> Outputs:
        model, config = self.model, self.model.config
        selected = selected & self._available(sensed)
        gate_logits, asked = model.gate_logits(context, selected[None]), selected & may_skip

        def router(slot: int, summarise: Callable[[], Tensor]) -> Tensor:
            def ask() -> Tensor:
                return gate_logits(slot, summarise())[0] >= 0

            runs: Tensor = gated(asked[slot], ask, name=f"skipgate_{LAYER_NAMES[slot]}", otherwise=selected[slot])
            return runs

        def keeper(score: Callable[[], Tensor], sensor: str) -> Tensor:
            count = config.lidar_tokens if sensor == "lidar" else config.camera_tokens

            def choose_tokens() -> Tensor:
                logits = score()[0]
                keep = logits > KEEP_LOGIT
                if token_eighths is not None:
                    limit = count * token_eighths // 8
                    keep = gated(
                        keep.sum() > limit, partial(cap_tokens, logits, limit), name=f"{sensor}_cap", otherwise=keep
                    )
                return keep

            keep: Tensor = gated(prune, choose_tokens, name=f"{sensor}_pruner", otherwise=selected.new_ones(count))
            return keep[None]

        tokens, keep = model.encode(sensed, router, keeper)
        kept = keep > 0.5
        logits, codes = model.decode(tokens, kept, sensed.projections)
        boxes, scores, labels = best_boxes(logits[-1, 0], codes[-1, 0], config.max_boxes)
        low_m, high_m = (boxes.new_tensor(corner[:2]) for corner in (config.range_low_m, config.range_high_m))
        over_range = ((boxes[:, :2] >= low_m - MARGIN_M) & (boxes[:, :2] <= high_m + MARGIN_M)).all(1)
        valid = over_range & ((boxes[:, 2] + boxes[:, 5] / 2).abs() <= MAX_HEIGHT_M) & kept.any()
        return {
            "boxes": boxes,
            "scores": scores,
            "labels": labels,
            "valid": valid,
            "selected": selected,
            "kept": kept[0],
        }


class SwanFrame(_Frame):
    """The full system under a budget from `LEVELS`."""

    def forward(
        self,
        images: Tensor,
        lidar2img: Tensor,
        points: Tensor,
        points_count: Tensor,
        has_camera: Tensor,
        has_lidar: Tensor,
        budget: Tensor,
    ) -> Outputs:
        layers, token_eighths, sensors = self._level(budget)
        sensed = self.model.sense(images, lidar2img[None], points, points_count, has_lidar, has_camera)
        context, scores = self._assess(self.model.controller, sensed, layers)
        sensed, selected = self._select(sensed, scores, layers, sensors)
        return self._detect(sensed, context, selected, token_eighths=token_eighths)


class MillisecondFrame(_Frame):
    """The full system under a budget for the layers' time. A layer that costs nothing is never skipped."""

    def forward(
        self,
        images: Tensor,
        lidar2img: Tensor,
        points: Tensor,
        points_count: Tensor,
        has_camera: Tensor,
        has_lidar: Tensor,
        layer_costs_ms: Tensor,
        budget: Tensor,
    ) -> Outputs:
        check(layer_costs_ms >= 0, "layer_costs_ms holds a cost that is negative or not a number")
        sensed = self.model.sense(images, lidar2img[None], points, points_count, has_lidar, has_camera)
        context, scores = self._assess(self.model.controller, sensed, budget / layer_costs_ms.mean().clamp(min=1e-6))
        costs_ms = torch.where(self._available(sensed), layer_costs_ms, 0.0)
        return self._detect(sensed, context, fill_milliseconds(scores, costs_ms, budget), may_skip=layer_costs_ms > 0)


class MethodFrame(_Frame):
    """Every method that is scored, in one bundle. `method` is an index into `METHODS`."""

    naive: Tensor

    def __init__(self, model: Swan) -> None:
        super().__init__(model)
        self.register_buffer("naive", torch.tensor([[b, *map(int, bits)] for b, bits in NAIVE_LAYERS.items()]))

    def forward(
        self, images: Tensor, lidar2img: Tensor, points: Tensor, points_count: Tensor, method: Tensor, budget: Tensor
    ) -> Outputs:
        model = self.model
        layers, token_eighths, sensors = self._level(budget)
        sensed = model.sense(images, lidar2img[None], points, points_count)

        def among(*names: str) -> Tensor:
            return (method == method.new_tensor([METHODS.index(name) for name in names])).any()

        def unassessed() -> Assessment:
            return Assessment(
                lidar2img.new_zeros(1, 4 * model.config.control_width), lidar2img.new_zeros(len(LAYER_NAMES))
            )

        assessors = [partial(self._assess, each, sensed, layers) for each in (model.ste_controller, model.controller)]
        assessor = among("ste").long() + 2 * among("controller", "skipgate", "swan").long()
        context, scores = switch(assessor, [unassessed, *assessors], name="controller")
        sensed, chosen = self._select(sensed, scores, layers, sensors)
        naive = (self.naive[:, 1:] * (self.naive[:, :1] == budget)).sum(0) > 0
        selected = among("full") | (among("naive") & naive) | ((assessor > 0) & chosen)
        may_skip, prune = among("skipgate", "swan"), among("swan")
        return self._detect(sensed, context, selected, may_skip=may_skip, prune=prune, token_eighths=token_eighths)
