"""Makes an untrained model decide as often as the trained one does, so that its timings mean something."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from edgerun.models.swan.layer_names import LAYER_BUDGETS, LIDAR_LAYERS
from edgerun.models.swan.model import KEEP_LOGIT, Swan
from edgerun.nn import top_mask
from edgerun.plan import Array

# The paper's gates run 6 to 15 of 16 layers, and save about as much arithmetic as 5 layers take.
SKIPPED_SHARE = 0.3
PRUNED_SHARES = {"lidar": 0.5116, "camera": 0.7446}
MIN_GAP = 1e-4
MAX_DRAWS = 20


def _shift_bias(network: nn.Module, logits: Tensor, share_below: float, threshold: float) -> None:
    """Put the threshold in a gap between logits, where rounding cannot flip a decision."""
    ordered = logits.flatten().sort().values
    gaps = (ordered.diff() > MIN_GAP).nonzero().flatten()
    if len(gaps):
        last_below = gaps[(gaps + 1 - share_below * len(ordered)).abs().argmin()]
        *_, bias = network.parameters()
        bias.add_(threshold - ordered[last_below : last_below + 2].mean())


@torch.no_grad()
def calibrate_decisions(model: Swan, frame: Mapping[str, Array]) -> None:
    """Fit batch statistics, skip rates and keep rates to one frame at the largest budget."""
    images, lidar2img, points = (torch.tensor(frame[name]) for name in ("images", "lidar2img", "points"))
    norms = {norm: norm.momentum for norm in model.modules() if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)}
    for norm in norms:
        norm.momentum = 1.0
    model.train()
    sensed = model.sense(images, lidar2img[None], points, torch.tensor(len(points)))
    assess = partial(
        model.controller, sensed.pillars, sensed.images, True, True, torch.tensor([len(LAYER_BUDGETS) - 1])
    )
    # The first call fits the controller's batch statistics, and the second decides as inference will.
    assess()
    model.controller.eval()
    context, scores = assess()
    selected = top_mask(scores, LAYER_BUDGETS[-1])
    gate_logits, seen = model.gate_logits(context, selected), {}

    def run_selected(slot: int, summarise: Callable[[], Tensor]) -> Tensor:
        if selected[0, slot]:
            seen[slot] = gate_logits(slot, summarise())
        return selected[0, slot]

    def run_gated(slot: int, summarise: Callable[[], Tensor]) -> Tensor:
        return selected[0, slot] & (gate_logits(slot, summarise())[0] >= 0)

    def fit_pruner(score: Callable[[], Tensor], sensor: str) -> Tensor:
        pruner, share = model.get_submodule(f"{sensor}_pruner"), PRUNED_SHARES[sensor]
        *_, weight, _ = pruner.parameters()
        # Empty ground scores all alike. Where that tie straddles the share, other weights move it away.
        for attempt in range(MAX_DRAWS):
            weight.copy_(0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(attempt)))
            _shift_bias(pruner, score(), share, KEEP_LOGIT)
            keep = score() > KEEP_LOGIT
            if abs(1 - keep.float().mean() - share) < 0.01:
                break
        return keep

    model.encode(sensed, run_selected)
    for gate, is_lidar in ((model.lidar_gate, True), (model.camera_gate, False)):
        logits = torch.cat([logit for slot, logit in seen.items() if (slot < LIDAR_LAYERS) == is_lidar])
        _shift_bias(gate.decide, logits, SKIPPED_SHARE, 0.0)
    model.eval()
    model.encode(sensed, run_gated, fit_pruner)
    for norm, momentum in norms.items():
        norm.momentum = momentum
