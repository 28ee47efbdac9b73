"""SWAN's network, over a batch. What to run and what to keep are decided by its caller."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from edgerun.models.cameras import fit_calibration, fit_images
from edgerun.models.loading import BuiltInModel
from edgerun.models.pillars import PillarEncoder, Pillars
from edgerun.models.swan.cmt_head import CmtHead
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.controller import Controller, SkipGate
from edgerun.models.swan.flatformer import BevNeck, FlatFormer
from edgerun.models.swan.grid_head import GridHead
from edgerun.models.swan.head import Head, Parts, Tokens
from edgerun.models.swan.layer_names import LIDAR_LAYERS
from edgerun.models.swan.routing import Router
from edgerun.models.swan.swin import CameraNeck, Swin
from edgerun.nn import gated, pruned

KEEP_LOGIT = math.log(0.15 / 0.85)  # a token stays if its chance is above 0.15
PRUNER_WIDTH = 16
TOKEN_BUCKET_EIGHTHS = (1, 2, 3, 4, 6)

# (a function that gives one sensor's keep logits (batch, N), the sensor's name) -> its mask, bool or soft
Keeper = Callable[[Callable[[], Tensor], str], Tensor]


class Sensed(NamedTuple):
    """Both sensors, ready for the controller and the branches. A flag holds for the whole batch."""

    pillars: Pillars
    images: Tensor
    projections: Tensor
    has_lidar: Tensor | bool
    has_camera: Tensor | bool


def _pruner(inputs: int) -> nn.Module:
    # One group a channel is instance normalisation.
    return nn.Sequential(
        nn.Conv2d(inputs, PRUNER_WIDTH, 3, padding=1),
        nn.GroupNorm(PRUNER_WIDTH, PRUNER_WIDTH),
        nn.ReLU(),
        nn.Conv2d(PRUNER_WIDTH, 1, 3, padding=1),
    )


class Swan(BuiltInModel):
    config: SwanConfig

    def __init__(self, config: SwanConfig) -> None:
        super().__init__()
        self.config = config
        self.trained_stages: set[str] = set()
        self.pillars = PillarEncoder(config.grid, config.point_width, config.lidar_width)
        self.flatformer, self.bev_neck = FlatFormer(config), BevNeck(config)
        self.swin, self.camera_neck = Swin(config), CameraNeck(config)
        self.head: Head = CmtHead(config) if config.head == "cmt" else GridHead(config)
        self.controller = Controller(config)
        # The baseline that is trained straight through instead of by NeuralSort. Only scoring uses it.
        self.ste_controller = Controller(config)
        self.lidar_gate, self.camera_gate = SkipGate(config.control_width), SkipGate(config.control_width)
        self.lidar_pruner = _pruner(config.head_width * len(config.bev_widths))
        self.camera_pruner = _pruner(config.head_width)
        token_count = config.lidar_tokens + config.camera_tokens
        self.token_buckets = [-(-token_count * eighths // 8) for eighths in TOKEN_BUCKET_EIGHTHS]

    def sense(
        self,
        images: Tensor,
        lidar2img: Tensor,
        points: Tensor,
        point_counts: Tensor,
        has_lidar: Tensor | bool = True,
        has_camera: Tensor | bool = True,
    ) -> Sensed:
        """`images` is (batch * views, height, width, 3). `points` is (batch, P, 5), or (P, 5) for one sample."""
        config, batch = self.config, len(lidar2img)

        def encode_points() -> Any:
            return self.pillars(points.reshape(batch, -1, points.shape[-1]), point_counts.reshape(batch))

        pillars = gated(
            has_lidar, encode_points, name="lidar_input", otherwise=self.pillars.empty(batch, points.device)
        )
        blank = lidar2img.new_zeros(len(images), 3, *config.input_size)
        fitted = gated(has_camera, partial(fit_images, images, config.input_size), name="camera_input", otherwise=blank)
        projections = fit_calibration(lidar2img, config.camera_size, config.input_size)
        return Sensed(pillars, fitted, projections, has_lidar, has_camera)

    def gate_logits(self, context: Tensor, selected: Tensor) -> Callable[[int, Tensor], Tensor]:
        """SkipGate's logit (batch,) as a function of a layer's slot and the summary of its input."""
        lidar, camera = selected[:, :LIDAR_LAYERS], selected[:, LIDAR_LAYERS:]
        circumstances = torch.cat(
            [
                self.lidar_gate.circumstances(context, lidar, camera),
                self.camera_gate.circumstances(context, camera, lidar),
            ],
            1,
        )

        def logits(slot: int, summary: Tensor) -> Tensor:
            result: Tensor = (self.lidar_gate if slot < LIDAR_LAYERS else self.camera_gate)(
                summary, circumstances[:, slot]
            )
            return result

        return logits

    def encode(self, sensed: Sensed, router: Router, keeper: Keeper | None = None) -> tuple[Tokens, Tensor]:
        """LiDAR's tokens then the cameras', and the mask of those kept. An absent sensor keeps none."""
        config, batch = self.config, len(sensed.projections)

        def prune(maps: Tensor, pruner: nn.Module, sensor: str) -> tuple[Tensor, Tensor]:
            if keeper is None:
                return maps, maps.new_ones(batch, maps[:, 0].numel() // batch, dtype=torch.float32)
            # On a channels-last map, PyTorch's CPU normalisation is off by a few percent.
            keep = keeper(lambda: pruner(maps.contiguous()).reshape(batch, -1), sensor).float()
            return maps * keep.reshape(len(maps), 1, *maps.shape[2:]), keep

        def lidar() -> tuple[Parts, Tensor]:
            bev = self.bev_neck(self.flatformer(sensed.pillars, router), sensed.pillars.slots)
            bev, keep = prune(bev, self.lidar_pruner, "lidar")
            return self.head.lidar_parts(bev), keep

        def camera() -> tuple[Parts, Tensor]:
            views, keep = prune(self.camera_neck(*self.swin(sensed.images, router)), self.camera_pruner, "camera")
            return self.head.camera_parts(views, sensed.projections), keep

        def absent(count: int) -> tuple[Parts, Tensor]:
            zeros = partial(sensed.projections.new_zeros, batch, count)
            return tuple(map(zeros, self.head.part_widths)), zeros()

        lidar_parts, lidar_keep = gated(sensed.has_lidar, lidar, name="lidar", otherwise=absent(config.lidar_tokens))
        camera_parts, camera_keep = gated(
            sensed.has_camera, camera, name="camera", otherwise=absent(config.camera_tokens)
        )
        parts = tuple(torch.cat(pair, 1) for pair in zip(lidar_parts, camera_parts, strict=True))
        return self.head.tokens(parts, sensed.projections), torch.cat([lidar_keep, camera_keep], 1)

    def decode(self, tokens: Tokens, keep: Tensor, projections: Tensor) -> tuple[Tensor, Tensor]:
        """The head's logits and box codes from the tokens where `keep` holds. In training it may be a weight."""
        queries = self.head.queries(projections)

        def on_kept(kept: Tokens, valid: Tensor) -> Any:
            return self.head(queries, Tokens(*(part[None] for part in kept)), valid[None])

        if len(keep) > 1 or keep.is_floating_point():
            logits, codes = self.head(queries, tokens, keep)
        else:
            rows = Tokens(*(part[0] for part in tokens))
            logits, codes = pruned(on_kept, rows, keep[0], buckets=self.token_buckets, name="tokens")
        return logits, codes
