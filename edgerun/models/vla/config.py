"""The VLA's two configurations."""

import math
from dataclasses import dataclass
from functools import cached_property

from edgerun.models.settings import check_ranges, check_rules
from edgerun.models.vla.vocabulary import DRIVER_WORDS, Vocabulary

ACTIONS = 10
LEAST_SHARE = 0.2
WAYPOINT_PERIOD_S = 0.25
_RANGES = {"route_spacing_m": (0.01, 1e3), "target_spacing_m": (0.01, 1e3), "rope_base": (1.0, 1e12)}


@dataclass(frozen=True)
class VlaConfig:
    """The defaults are the published model's. Sizes of images are (height, width)."""

    camera_size: tuple[int, int] = (512, 1024)
    kept_rows: int = 359  # from the top: the rest is the bonnet
    tiles: int = 2
    tile_size: tuple[int, int] = (448, 448)
    route_points: int = 20
    route_spacing_m: float = 1.0
    speed_points: int = 10
    target_spacing_m: float = 15.0
    question: str = "given the current speed and the next two target points what should the ego vehicle do next and why"
    words: tuple[str, ...] = DRIVER_WORDS
    max_new_tokens: int = 100

    patch: int = 14
    vision_width: int = 1024
    vision_heads: int = 16
    vision_mlp_width: int = 4096
    vision_layers: int = 24
    width: int = 896
    heads: int = 14
    key_value_heads: int = 2
    mlp_width: int = 4864
    layers: int = 24
    prefix_layers: int = 2
    rope_base: float = 1e6
    vocabulary_size: int = 151_674
    scene_heads: int = 8
    head_width: int = 512  # the other small networks are a quarter, half or four times as wide

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary([*self.question.split(), *self.words])

    @property
    def prompt_tokens(self) -> int:
        """The image's, three digits of speed, two targets and the question."""
        return self.tiles * math.prod(self.tile_size) // (2 * self.patch) ** 2 + 5 + len(self.question.split())

    @property
    def routed_layers(self) -> int:
        return self.layers - self.prefix_layers

    @property
    def least_share(self) -> float:
        return max(LEAST_SHARE, self.prefix_layers / self.layers)

    @property
    def action_layers(self) -> list[int]:
        """The layers that each of the scheduler's actions runs, prefix included."""
        shares = (self.least_share + (1 - self.least_share) * action / (ACTIONS - 1) for action in range(ACTIONS))
        return [math.floor(self.layers * share + 1e-6) for share in shares]

    @property
    def budgets(self) -> list[int]:
        return sorted(set(self.action_layers))

    def __post_init__(self) -> None:
        check_ranges(self, _RANGES)
        rules = {
            "kept_rows must be at most the height of camera_size": self.kept_rows <= self.camera_size[0],
            f"tile_size must be multiples of {2 * self.patch}": not any(n % (2 * self.patch) for n in self.tile_size),
            "route_points and speed_points must be at least 3": min(self.route_points, self.speed_points) >= 3,
            "prefix_layers must be even, and under layers": self.prefix_layers % 2 == 0 and self.routed_layers > 0,
            "width must be a multiple of scene_heads, and of twice heads": not (
                self.width % self.scene_heads or self.width % (2 * self.heads)
            ),
            "heads must be a multiple of key_value_heads": self.heads % self.key_value_heads == 0,
            "vision_width must be a multiple of vision_heads": self.vision_width % self.vision_heads == 0,
            "head_width must be a multiple of 4": self.head_width % 4 == 0,
            "question must hold a word": bool(self.question.split()),
            "each of words must be one word": all(word.split() == [word] for word in self.words),
            f"vocabulary_size must be at least {len(self.vocabulary)} for these words": (
                self.vocabulary_size >= len(self.vocabulary)
            ),
        }
        check_rules(rules)


CONFIGS = {
    "vla": VlaConfig(),
    "vla-tiny": VlaConfig(
        camera_size=(64, 192),
        kept_rows=64,
        tiles=1,
        tile_size=(32, 96),
        route_points=6,
        route_spacing_m=2.0,
        speed_points=5,
        question="why",
        max_new_tokens=8,
        patch=8,
        vision_width=48,
        vision_heads=2,
        vision_mlp_width=96,
        vision_layers=2,
        width=48,
        heads=3,
        key_value_heads=1,
        mlp_width=96,
        layers=12,
        rope_base=100.0,
        vocabulary_size=64,
        scene_heads=4,
        head_width=64,
    ),
}
