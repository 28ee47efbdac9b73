"""The set loss of DETR-style detectors: Hungarian matching, then focal and L1 terms."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

FOCAL_ALPHA = 0.25
CLASS_WEIGHT = 2.0
BOX_WEIGHT = 0.25
CODE_WEIGHTS = (2, 2, 1, 1, 1, 1, 1, 1, 0.2, 0.2)
NEGATIVE_WEIGHT = 0.1


def focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The focal loss of each logit if it is a positive, and if it is a negative."""
    chance = logits.sigmoid()
    positive = FOCAL_ALPHA * (1 - chance) ** 2 * functional.softplus(-logits)
    return positive, (1 - FOCAL_ALPHA) * chance**2 * functional.softplus(logits)


def detection_loss(logits: Tensor, codes: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The loss of one decoder layer's logits (batch, Q, classes) and codes (batch, Q, 10).

    `labels` (batch, K) is -1 where `targets` (batch, K, 10) is padding.
    """
    sample, query, box = _match(logits.detach().float(), codes.detach().float(), labels, targets)
    return paired_loss(
        logits.flatten(0, 1),
        codes.flatten(0, 1),
        sample * logits.shape[1] + query,
        labels[sample, box],
        targets[sample, box],
    )


def paired_loss(logits: Tensor, codes: Tensor, rows: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Each of `rows` should give its label and target, and every other row nothing.

    A NaN in a target, such as an unknown velocity, is not trained on.
    """
    positive, negative = focal_terms(logits.float())
    focal = negative.sum() + (positive - negative)[rows, labels].sum()
    focal = focal / max(len(rows) + NEGATIVE_WEIGHT * (len(logits) - len(rows)), 1)
    weights = targets.new_tensor(CODE_WEIGHTS) * targets.isfinite()
    error = ((codes[rows] - targets.nan_to_num(0, 0, 0)).abs() * weights).sum() / max(len(rows), 1)
    return CLASS_WEIGHT * focal + BOX_WEIGHT * error


def _match(logits: Tensor, codes: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """(3, matches): the sample, query and box of the cheapest one-to-one assignment. Velocity does not count."""
    positive, negative = focal_terms(logits)
    scale = targets.new_tensor(CODE_WEIGHTS[:8])
    distance = torch.cdist(codes[..., :8] * scale, targets[..., :8] * scale, p=1)
    class_cost = (positive - negative).gather(2, labels.clamp(min=0)[:, None].expand_as(distance))
    costs = (CLASS_WEIGHT * class_cost + BOX_WEIGHT * distance).nan_to_num().cpu().numpy()
    matches = [
        (sample, query, box)
        for sample, count in enumerate((labels >= 0).sum(1).tolist())
        for query, box in zip(*linear_sum_assignment(costs[sample, :, :count]), strict=True)
    ]
    return labels.new_tensor(matches).reshape(-1, 3).T
