"""ViT-B/16 with each of its 12 layers behind a gate. The budget is the number of layers that run.

This network was not trained to skip layers, so every budget under 12 costs accuracy, and small ones give nonsense.
It shows the mechanism and its speed, not a way to a cheaper classifier.
"""

from typing import Any

import imagenet
import torch
from torch import Tensor, nn
from transformers import AutoConfig, ViTForImageClassification

from edgerun.nn import gated, top_mask

MODEL = "google/vit-base-patch16-224"


def normalise(image: Tensor) -> Tensor:
    return image.float().permute(0, 3, 1, 2) / 127.5 - 1


class BudgetedViT(nn.Module):
    def __init__(self, network: ViTForImageClassification) -> None:
        super().__init__()
        self.embeddings, self.layers, self.norm = network.vit.embeddings, network.vit.layers, network.vit.layernorm
        self.classifier = network.classifier
        # The two ends matter most, so the middle layers go first.
        depth = torch.arange(len(self.layers))
        self.priority = nn.Buffer((depth - depth.float().mean()).abs())

    def forward(self, image: Tensor, budget: Tensor | int) -> dict[str, Tensor]:
        """`image` is uint8 RGB, (1, 224, 224, 3)."""
        chosen = top_mask(self.priority, budget)
        tokens = self.embeddings(normalise(image))
        for index, layer in enumerate(self.layers):
            tokens = gated(chosen[index], layer, tokens, name=f"layer{index}", optional=True)
        return {"logits": self.classifier(self.norm(tokens[:, 0]))}


def recipe(weights: str = MODEL) -> dict[str, Any]:
    """The arguments of `edgerun.export`. `weights` is a name on the Hugging Face hub, or a folder."""
    model = BudgetedViT(ViTForImageClassification.from_pretrained(weights)).eval()
    return {
        "model": model,
        "inputs": {"image": imagenet.generated_photograph()},
        "budgets": range(1, len(model.layers) + 1),
    }


def labels() -> list[str]:
    return [label for _, label in sorted((AutoConfig.from_pretrained(MODEL).id2label or {}).items())]


if __name__ == "__main__":
    parser = imagenet.parser(__doc__)
    parser.add_argument("--budget", type=int, default=12, help="layers to run")
    options = parser.parse_args()
    imagenet.classify(
        options, recipe, labels, lambda runtime, image: runtime.run({"image": image}, budget=options.budget)
    )
