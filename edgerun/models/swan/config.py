"""SWAN's two configurations, and users' changes to them."""

import math
from dataclasses import dataclass
from typing import Literal

from edgerun.models.cameras import scaled_height
from edgerun.models.data import nuscenes_classes, street
from edgerun.models.pillars import PillarGrid
from edgerun.models.settings import check_ranges, check_rules
from edgerun.models.swan.layer_names import CAMERA_LAYERS

# Every other number is a count, from 1 up.
_RANGES: dict[str, tuple[float, float]] = {
    "range_low_m": (-1e3, 1e3),
    "range_high_m": (-1e3, 1e3),
    "pillar_m": (0.01, 1e3),
    "max_boxes": (1, 3840),
    "bev_depth": (0, math.inf),
}


@dataclass(frozen=True)
class SwanConfig:
    """The defaults are the published model's. Sizes of images are (height, width)."""

    classes: tuple[str, ...] = nuscenes_classes.CLASSES
    cameras: int = 6
    camera_size: tuple[int, int] = (900, 1600)
    input_size: tuple[int, int] = (320, 800)
    range_low_m: tuple[float, float, float] = (-54.0, -54.0, -5.0)
    range_high_m: tuple[float, float, float] = (53.95, 53.95, 2.95)
    pillar_m: tuple[float, float, float] = (0.15, 0.15, 8.0)
    max_points: int = 400_000
    pillar_buckets: tuple[int, ...] = (12_288, 28_672, 45_056, 65_536)
    max_boxes: int = 300

    point_width: int = 64
    lidar_width: int = 128
    lidar_heads: int = 8
    lidar_group: int = 256
    lidar_window: int = 16
    bev_widths: tuple[int, ...] = (64, 128)
    bev_depth: int = 3
    camera_width: int = 96
    camera_heads: int = 3
    camera_depths: tuple[int, ...] = (2, 2, 6, 2)
    camera_window: int = 7
    neck_kernel: Literal[1, 3] = 3
    control_width: int = 64
    control_pool: int = 2
    gate_tokens: int = 5000
    head: Literal["cmt", "grid"] = "cmt"
    head_width: int = 256
    head_heads: int = 8
    queries: int = 900
    decoder_layers: int = 6

    @property
    def grid(self) -> PillarGrid:
        return PillarGrid(self.range_low_m, self.range_high_m, self.pillar_m, self.pillar_buckets[-1])

    @property
    def bev_size(self) -> tuple[int, int]:
        return self.grid.rows >> len(self.bev_widths), self.grid.columns >> len(self.bev_widths)

    @property
    def camera_stride(self) -> int:
        return 1 << len(self.camera_depths)

    @property
    def view_size(self) -> tuple[int, int]:
        return self.input_size[0] // self.camera_stride, self.input_size[1] // self.camera_stride

    @property
    def lidar_tokens(self) -> int:
        return math.prod(self.bev_size)

    @property
    def camera_tokens(self) -> int:
        return self.cameras * math.prod(self.view_size)

    def __post_init__(self) -> None:
        check_ranges(self, _RANGES)
        grid, bev_stride, image_stride = self.grid, 1 << len(self.bev_widths), 2 * self.camera_stride
        least_cells = 9 * self.control_pool**2
        cells = f"the range holds {grid.columns} x {grid.rows} pillars"
        rules = {
            "classes must not repeat": len(set(self.classes)) == len(self.classes),
            "range_high_m must be above range_low_m": all(map(float.__lt__, self.range_low_m, self.range_high_m)),
            f"{cells}; both must be multiples of {bev_stride}, and at least {least_cells}": all(
                count % bev_stride == 0 and count >= least_cells for count in (grid.rows, grid.columns)
            ),
            f"input_size must be multiples of {image_stride}": not any(size % image_stride for size in self.input_size),
            "camera_size, scaled to the width of input_size, has too few rows; sizes are [height, width]": (
                scaled_height(self.camera_size, self.input_size) >= self.input_size[0]
            ),
            f"pillar_buckets must rise, in multiples of {self.lidar_group}": (
                list(self.pillar_buckets) == sorted({n for n in self.pillar_buckets if n % self.lidar_group == 0})
            ),
            f"camera_depths must split {CAMERA_LAYERS} layers into stages": max(self.camera_depths)
            < sum(self.camera_depths)
            == CAMERA_LAYERS,
            "each width must be a multiple of 4 times its heads": not (
                self.lidar_width % (4 * self.lidar_heads)
                or self.camera_width % (4 * self.camera_heads)
                or self.head_width % (4 * self.head_heads)
            ),
            "control_width must be a multiple of 4, and at most lidar_width and camera_width": (
                self.control_width % 4 == 0 and self.control_width <= min(self.lidar_width, self.camera_width)
            ),
        }
        check_rules(rules)


CONFIGS = {
    "swan": SwanConfig(),
    "swan-tiny": SwanConfig(
        classes=street.CLASSES,
        cameras=4,
        camera_size=(80, 192),
        input_size=(32, 96),
        range_low_m=(-16.0, -16.0, -3.0),
        range_high_m=(16.0, 16.0, 3.0),
        pillar_m=(1.0, 1.0, 6.0),
        max_points=8192,
        pillar_buckets=(256, 576, 1024),
        max_boxes=100,
        point_width=8,
        lidar_width=32,
        lidar_heads=2,
        lidar_group=32,
        lidar_window=8,
        bev_widths=(32,),
        bev_depth=0,
        camera_width=16,
        camera_heads=1,
        camera_depths=(2, 8, 2),
        camera_window=4,
        neck_kernel=1,
        control_width=16,
        control_pool=1,
        gate_tokens=576,
        head="grid",
        head_width=32,
        head_heads=2,
    ),
}
