"""InternVL's vision tower and projector: a camera's frame to image tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import InternVLVisionConfig, InternVLVisionModel

from edgerun.models.cameras import MEAN_BGR, STD_BGR
from edgerun.models.layers import mlp
from edgerun.models.vla.config import VlaConfig


def initial_spread(width: int) -> float:
    """Of fresh weights: transformers' 0.02 at the published widths, and more for narrower layers."""
    return float(0.6 / width**0.5)


class Vision(nn.Module):
    def __init__(self, config: VlaConfig) -> None:
        super().__init__()
        self.config = config
        settings = InternVLVisionConfig(
            hidden_size=config.vision_width,
            num_hidden_layers=config.vision_layers,
            num_attention_heads=config.vision_heads,
            intermediate_size=config.vision_mlp_width,
            attention_bias=True,
            image_size=config.tile_size,
            patch_size=(config.patch, config.patch),
            initializer_range=initial_spread(config.vision_width),
        )
        self.tower = InternVLVisionModel(settings)
        nn.init.normal_(self.tower.get_parameter("embeddings.position_embeddings"), std=0.5)
        merged = 4 * config.vision_width
        self.projector = nn.Sequential(nn.LayerNorm(merged), mlp(merged, config.width, config.width, nn.GELU))

    def forward(self, images: Tensor) -> Tensor:
        """uint8 RGB (batch, height, width, 3) to (batch, tokens, width), tile by tile."""
        config, embeddings = self.config, self.tower.embeddings
        # Not `embeddings(...)`, which resamples the positions of any tile that is not square.
        patches = embeddings.patch_embeddings(self._tiles(images))
        tokens = torch.cat([embeddings.cls_token.expand(len(patches), -1, -1), patches], 1)
        tokens = tokens + embeddings.position_embeddings
        for layer in self.tower.encoder.layer:
            tokens = layer(tokens)
        pairs = tokens[:, 1:].reshape(-1, 2, config.tile_size[1] // (2 * config.patch), 2 * config.vision_width)
        projected: Tensor = self.projector(pairs.transpose(1, 2).reshape(len(images), -1, 4 * config.vision_width))
        return projected

    def _tiles(self, images: Tensor) -> Tensor:
        config = self.config
        height, width = config.tile_size
        kept = images.float()[:, : config.kept_rows].permute(0, 3, 1, 2)
        scaled = functional.interpolate(kept, (height, config.tiles * width), mode="bilinear")
        mean, std = (scaled.new_tensor(values[::-1])[:, None, None] for values in (MEAN_BGR, STD_BGR))
        tiles: Tensor = ((scaled - mean) / std).unflatten(3, (config.tiles, width))
        return tiles.permute(0, 3, 1, 2, 4).flatten(0, 1)
