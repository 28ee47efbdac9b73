"""The camera encoder: EfficientNet features, lifted along their rays by a depth estimate and summed into the grid."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.cameras import fit_calibration, fit_images, pixel_rays
from edgerun.models.layers import flat_rows, grid_points, normed
from edgerun.models.simo.blocks import Levels, convolution, sensor_backbone
from edgerun.models.simo.config import SimoConfig
from edgerun.models.simo.lidar import without_spare_cell

MAX_HEIGHT_M = 10.0
# A square rig puts whole rows of points on cell borders, where each engine would round its own way.
NUDGE_M = 5e-4


def _swished(layer: nn.Conv2d) -> list[nn.Module]:
    return [layer, nn.BatchNorm2d(layer.out_channels, 1e-3), nn.SiLU()]


class MobileBlock(nn.Module):
    """EfficientNet's inverted bottleneck, with squeeze and excitation."""

    def __init__(self, inputs: int, outputs: int, expansion: int, kernel: int, stride: int) -> None:
        super().__init__()
        inner, squeezed = inputs * expansion, max(inputs // 4, 1)
        widen = _swished(convolution(inputs, inner, 1)) if expansion > 1 else []
        self.spatial = nn.Sequential(*widen, *_swished(convolution(inner, inner, kernel, stride, inner)))
        self.excite = nn.Sequential(
            nn.Conv2d(inner, squeezed, 1), nn.SiLU(), nn.Conv2d(squeezed, inner, 1), nn.Sigmoid()
        )
        self.narrow = nn.Sequential(convolution(inner, outputs, 1), nn.BatchNorm2d(outputs, 1e-3))

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.spatial(maps)
        result: Tensor = self.narrow(inner * self.excite(inner.mean((2, 3), keepdim=True)))
        return result + maps if result.shape == maps.shape else result


class ImageNetwork(nn.Module):
    """Depth logits and features of each image, from the trunk's three coarsest scales."""

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        stem = convolution(3, config.stem_width, config.stem_stride + 1, config.stem_stride)
        scales, widths = [nn.Sequential(*_swished(stem))], [config.stem_width]
        for expansion, kernel, stride, width, count in config.image_stages:
            if stride > 1:
                scales.append(nn.Sequential())
                widths.append(widths[-1])
            for index in range(count):
                scales[-1].append(MobileBlock(widths[-1], width, expansion, kernel, 1 if index else stride))
                widths[-1] = width
        self.trunk, width = Levels(scales), config.image_width
        self.ups = nn.ModuleList(
            nn.Sequential(*normed(convolution(joined, width, 3)), *normed(convolution(width, width, 3)))
            for joined in (widths[-2] + widths[-1], widths[-3] + width)
        )
        self.depth, self.features = nn.Conv2d(width, config.depth_bins, 1), nn.Conv2d(width, config.lifted_width, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        *_, fine, middle, maps = self.trunk(images)
        for up, finer in zip(self.ups, (middle, fine), strict=True):
            maps = functional.interpolate(maps, finer.shape[2:], mode="bilinear", align_corners=True)
            maps = up(torch.cat([finer, maps], 1))
        return self.depth(maps), self.features(maps)


class CameraEncoder(nn.Module):
    pixels: Tensor
    depths_m: Tensor

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        self.config = config
        self.image_network = ImageNetwork(config)
        self.backbone = sensor_backbone(config.lifted_width, config.camera_blocks, config)
        patch = torch.tensor(config.input_size) / torch.tensor(config.view_size)
        self.register_buffer("pixels", (grid_points(*config.view_size) + 0.5) * patch.flip(0), persistent=False)
        self.register_buffer("depths_m", torch.tensor(config.depths_m), persistent=False)

    def forward(self, images: Tensor, lidar2img: Tensor) -> tuple[Tensor, Tensor]:
        """Maps and depth logits of `images` (batch * cameras, height, width, 3), with (batch, cameras, 4, 4)."""
        grid, batch = self.config.grid, len(lidar2img)
        depth_logits, features = self.image_network(fit_images(images, self.config.input_size))
        chances = depth_logits.permute(0, 2, 3, 1).softmax(-1).reshape(-1, len(self.depths_m), 1)
        lifted = (chances * features.permute(0, 2, 3, 1).reshape(len(chances), 1, -1)).flatten(0, 1).float()
        cells = lifted.new_zeros(batch * (grid.cell_count + 1), lifted.shape[1])
        cells = cells.index_add(0, flat_rows(self._cells(lidar2img), grid.cell_count + 1), lifted)
        return self.backbone(without_spare_cell(cells, batch, grid.rows, grid.columns)), depth_logits

    def _cells(self, lidar2img: Tensor) -> Tensor:
        """(batch, cameras * pixels * depths): the cell under each lifted point, or the number of cells."""
        config, grid = self.config, self.config.grid
        origin, direction = pixel_rays(fit_calibration(lidar2img, config.camera_size, config.input_size), self.pixels)
        low = origin.new_tensor([*(edge - NUDGE_M for edge in grid.low_m[:2]), -MAX_HEIGHT_M])
        size = origin.new_tensor([*grid.pillar_m[:2], 2 * MAX_HEIGHT_M])
        origin, direction = (part.reshape(len(part), -1, 1, 3) for part in torch.broadcast_tensors(origin, direction))
        start, step = ((origin - low) / size).movedim(-1, 0), (direction / size).movedim(-1, 0)
        column, row, layer = (start + step * self.depths_m).floor().flatten(2).unbind()
        inside = (column >= 0) & (column < grid.columns) & (row >= 0) & (row < grid.rows) & (layer == 0)
        return torch.where(inside, row * grid.columns + column, grid.cell_count).long()
