"""How long and how hard each stage of training runs."""

from dataclasses import dataclass

from edgerun.models.data.augment import Augmentation


@dataclass(frozen=True)
class Schedule:
    frames: int  # seen in the whole stage, by all processes together
    learning_rate: float


@dataclass(frozen=True)
class Recipe:
    schedules: dict[str, Schedule]
    batch_size: int
    simulated_scenes: int
    augmentation: Augmentation
    hinge_weights: tuple[float, float]  # LiDAR, camera
    token_weight: float
    prunes_by_attention: bool = False  # the mask weighs attention, where the paper's zeroes features


_EPOCH = 28_130  # key frames in nuScenes' training split

RECIPES = {
    "swan": Recipe(
        schedules={
            "detector": Schedule(60 * _EPOCH, 1e-4),
            "controller": Schedule(16 * _EPOCH, 1e-3),
            "ste": Schedule(16 * _EPOCH, 1e-3),
            "skipgate": Schedule(16 * _EPOCH, 1e-4),
            "soft-pruning": Schedule(16 * _EPOCH, 1e-3),
            "hard-pruning": Schedule(16 * _EPOCH, 1e-5),
        },
        batch_size=4,
        simulated_scenes=_EPOCH,
        augmentation=Augmentation(),
        hinge_weights=(1 / 30, 1 / 40),
        token_weight=1 / 1.5,
    ),
    "swan-tiny": Recipe(
        schedules={
            "detector": Schedule(80_000, 4e-3),
            "controller": Schedule(6_400, 3e-3),
            "ste": Schedule(6_400, 3e-3),
            "skipgate": Schedule(3_200, 1e-3),
            "soft-pruning": Schedule(3_200, 3e-3),
            "hard-pruning": Schedule(3_200, 2e-4),
        },
        batch_size=8,
        simulated_scenes=6_000,
        augmentation=Augmentation(max_turn=0.3, max_scaling=0.0, shift_m=0.0),
        hinge_weights=(1 / 1200, 1 / 1400),
        token_weight=0.025,
        # The grid head misreads a zeroed token, though it does not miss one that is removed.
        prunes_by_attention=True,
    ),
}
