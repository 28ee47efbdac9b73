"""ResNet-50 answers first, and ViT-B/16 runs only when the ResNet is unsure. Both run whole, as they were trained."""

from typing import Any

import imagenet
import numpy as np
import torch
import vit
from torch import Tensor, nn
from transformers import ResNetForImageClassification, ViTForImageClassification

from edgerun.nn import gated

FIRST_MODEL = "microsoft/resnet-50"
DEFAULT_THRESHOLD = 0.8


class Cascade(nn.Module):
    def __init__(self, resnet: ResNetForImageClassification, second: ViTForImageClassification) -> None:
        super().__init__()
        self.resnet, self.vit = resnet, second
        self.mean = nn.Buffer(255 * torch.tensor([0.485, 0.456, 0.406]))
        self.deviation = nn.Buffer(255 * torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, image: Tensor, threshold: Tensor) -> dict[str, Tensor]:
        """`image` is uint8 RGB, (1, 224, 224, 3). The ViT runs when the ResNet's confidence is under `threshold`."""
        first = self.resnet(((image.float() - self.mean) / self.deviation).permute(0, 3, 1, 2)).logits
        unsure = first.softmax(-1).max() < threshold
        return {"logits": gated(unsure, self._second_opinion, image, name="vit", otherwise=first)}

    def _second_opinion(self, image: Tensor) -> Tensor:
        logits: Tensor = self.vit(vit.normalise(image)).logits
        return logits


def recipe() -> dict[str, Any]:
    """The arguments of `edgerun.export`."""
    networks = (
        ResNetForImageClassification.from_pretrained(FIRST_MODEL),
        ViTForImageClassification.from_pretrained(vit.MODEL),
    )
    inputs = {"image": imagenet.generated_photograph(), "threshold": np.float32(DEFAULT_THRESHOLD)}
    return {"model": Cascade(*networks).eval(), "inputs": inputs}


if __name__ == "__main__":
    parser = imagenet.parser(__doc__)
    parser.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD, help="the confidence that is enough")
    options = parser.parse_args()
    imagenet.classify(
        options,
        recipe,
        vit.labels,
        lambda runtime, image: runtime.run({"image": image, "threshold": options.threshold}),
    )
