"""SiMO's two configurations."""

import math
from dataclasses import dataclass
from typing import Literal

from edgerun.models.cameras import scaled_height
from edgerun.models.pillars import PillarGrid
from edgerun.models.settings import check_ranges, check_rules

# Every other number is a count, from 1 up.
_RANGES: dict[str, tuple[float, float]] = {
    "range_low_m": (-1e3, 1e3),
    "range_high_m": (-1e3, 1e3),
    "pillar_m": (0.01, 1e3),
    "depth_range_m": (0.1, 1e3),
    "depth_bins": (2, math.inf),
    "vehicles": (1, 16),
    "anchor_size_m": (0.1, 100),
    "anchor_z_m": (-100, 100),
    "match_ious": (0.01, 1),
    "min_score": (0, 1),
    "max_iou": (0, 1),
    "max_boxes": (1, 3840),
}


@dataclass(frozen=True)
class SimoConfig:
    """The defaults are the published model's, with pyramid fusion. Sizes of images are (height, width)."""

    vehicles: int = 5
    radio_range_m: float = 70.0
    cameras: int = 4
    camera_size: tuple[int, int] = (600, 800)
    input_size: tuple[int, int] = (384, 512)
    range_low_m: tuple[float, float, float] = (-51.2, -51.2, -3.0)
    range_high_m: tuple[float, float, float] = (51.2, 51.2, 1.0)
    pillar_m: float = 0.4
    max_points: int = 131_072
    depth_range_m: tuple[float, float] = (2.0, 50.0)

    anchor_size_m: tuple[float, float, float] = (3.9, 1.6, 1.56)
    anchor_z_m: float = -1.0  # of its middle
    match_ious: tuple[float, float] = (0.45, 0.6)  # an anchor is negative below the first, positive above the second
    min_score: float = 0.2
    max_span_m: float = 6.0
    max_iou: float = 0.15
    max_boxes: int = 1000

    point_width: int = 64
    stem_stride: Literal[2, 4] = 2
    stem_width: int = 32
    # EfficientNet-B0. A row is a stage's expansion, kernel, stride, width and blocks.
    image_stages: tuple[tuple[int, int, int, int, int], ...] = (
        (1, 3, 1, 16, 1),
        (6, 3, 2, 24, 2),
        (6, 5, 2, 40, 2),
        (6, 3, 2, 80, 3),
        (6, 5, 1, 112, 3),
        (6, 5, 2, 192, 4),
        (6, 3, 1, 320, 1),
    )
    image_width: int = 512
    depth_bins: int = 48
    lifted_width: int = 128
    lidar_blocks: int = 3
    camera_blocks: int = 3
    aligner_blocks: int = 3
    token_width: int = 128
    attention_heads: int = 2
    attention_width: int = 256
    fusion: Literal["pyramid", "attention"] = "pyramid"
    level_widths: tuple[int, ...] = (64, 128, 256)
    level_blocks: tuple[int, ...] = (3, 5, 8)
    level_expansion: int = 2
    level_groups: int = 32
    neck_width: int = 128
    head_width: int = 256

    @property
    def grid(self) -> PillarGrid:
        """Dense: every cell has a place."""
        low, high = self.range_low_m, self.range_high_m
        return PillarGrid(low, high, (self.pillar_m, self.pillar_m, high[2] - low[2]), capacity=0)

    @property
    def map_size(self) -> tuple[int, int]:
        return self.grid.rows // 2, self.grid.columns // 2

    @property
    def map_width(self) -> int:
        return self.level_widths[0] if self.fusion == "pyramid" else self.head_width

    @property
    def view_size(self) -> tuple[int, int]:
        """Of the image features that are lifted: the third coarsest scale."""
        stride = self.stem_stride * math.prod(stage[2] for stage in self.image_stages) // 4
        return -(-self.input_size[0] // stride), -(-self.input_size[1] // stride)

    @property
    def depths_m(self) -> list[float]:
        """Each bin is wider than the one before, by a fixed amount."""
        (near, far), bins = self.depth_range_m, self.depth_bins
        return [near + (far - near) * i * (i + 1) / (bins * (bins + 1)) for i in range(bins)]

    def __post_init__(self) -> None:
        check_ranges(self, _RANGES)
        grid, multiple = self.grid, max(4, 1 << len(self.level_widths))
        strides = [stage[2] for stage in self.image_stages]
        rules = {
            "range_high_m must be above range_low_m": all(map(float.__lt__, self.range_low_m, self.range_high_m)),
            f"the range holds {grid.columns} x {grid.rows} pillars; both must be multiples of {multiple}": all(
                count > multiple and count % multiple == 0 for count in (grid.rows, grid.columns)
            ),
            "camera_size, scaled to the width of input_size, has too few rows; sizes are [height, width]": (
                scaled_height(self.camera_size, self.input_size) >= self.input_size[0]
            ),
            "depth_range_m must rise": self.depth_range_m[0] < self.depth_range_m[1],
            "match_ious must not fall": self.match_ious[0] <= self.match_ious[1],
            "image_stages need odd kernels and strides of 1 or 2, with 2 at least three times": (
                max(strides) == 2 and strides.count(2) >= 3 and all(stage[1] % 2 for stage in self.image_stages)
            ),
            "level_widths and level_blocks must be equally long": len(self.level_widths) == len(self.level_blocks),
            "level_groups must divide each of level_widths": not any(n % self.level_groups for n in self.level_widths),
            "attention_heads must divide attention_width": self.attention_width % self.attention_heads == 0,
        }
        check_rules(rules)


CONFIGS = {
    "simo": SimoConfig(),
    "simo-tiny": SimoConfig(
        camera_size=(64, 192),
        input_size=(48, 192),
        range_low_m=(-25.6, -12.8, -3.0),
        range_high_m=(25.6, 12.8, 1.5),
        pillar_m=0.8,
        max_points=6144,
        depth_range_m=(2.0, 30.0),
        anchor_size_m=(4.8, 2.0, 1.8),
        # Cells of 1.6 m leave most cars without an anchor that overlaps by 0.6.
        match_ious=(0.3, 0.4),
        max_span_m=9.0,
        max_boxes=96,
        point_width=16,
        stem_stride=4,
        stem_width=16,
        image_stages=((2, 3, 2, 24, 1), (3, 3, 2, 32, 1), (2, 3, 2, 32, 1)),
        image_width=28,
        depth_bins=24,
        lifted_width=12,
        lidar_blocks=1,
        camera_blocks=2,
        aligner_blocks=1,
        token_width=48,
        attention_heads=2,
        attention_width=32,
        level_widths=(32, 32, 48),
        level_blocks=(1, 1, 1),
        level_expansion=1,
        level_groups=1,
        neck_width=16,
        head_width=32,
    ),
}
