"""ViT-B/16 with a gate on each layer."""

import numpy as np
import torch
from transformers import ViTConfig, ViTForImageClassification

from benchmarks.race.terms import Workload, import_recipe


def random_vit() -> ViTForImageClassification:
    """Its routes do not depend on its weights, so none are downloaded."""
    torch.manual_seed(0)
    return ViTForImageClassification(ViTConfig(num_labels=1000))  # type: ignore[call-arg]


def workload(name: str) -> Workload:
    model = import_recipe("vit").BudgetedViT(random_vit()).eval()
    image = import_recipe("imagenet").generated_photograph()
    frames = [{"image": image}, {"image": np.ascontiguousarray(image[:, ::-1])}]
    budgets: list[float] = [*range(1, len(model.layers) + 1)]
    arguments = {"model": model, "inputs": frames[0], "budgets": budgets}
    return Workload(name, "ViT-B/16 with random weights; the budget is its layers", arguments, frames, budgets)
