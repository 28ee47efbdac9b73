"""How long and how hard each stage of training runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    frames: int  # seen in the whole stage, by all processes together
    learning_rate: float
    vehicles: tuple[int, ...] = (5,)  # each batch draws one of these


@dataclass(frozen=True)
class Recipe:
    schedules: dict[str, Schedule]
    batch_size: int
    simulated_scenes: int
    drop_tunes_all_but_encoders: bool = False  # where the paper's last stage trains LAMMA alone
    saves_half: bool = False  # parameters are stored in FP16, to keep the package small


_EPOCH = 6_764  # frames in OPV2V's training split
_FEW, _ANY = (1, 2, 2, 3), (1, 2, 3, 4, 5)

RECIPES = {
    "simo": Recipe(
        schedules={
            "pretrain-lidar": Schedule(30 * _EPOCH, 2e-3),
            "pretrain-camera": Schedule(30 * _EPOCH, 2e-3),
            "align": Schedule(10 * _EPOCH, 2e-4),
            "fuse": Schedule(20 * _EPOCH, 2e-4),
            "drop": Schedule(20 * _EPOCH, 2e-4),
            "joint": Schedule(110 * _EPOCH, 2e-3),
            "joint-drop": Schedule(20 * _EPOCH, 2e-4),
        },
        batch_size=1,
        simulated_scenes=_EPOCH,
    ),
    "simo-tiny": Recipe(
        schedules={
            "pretrain-lidar": Schedule(12_000, 6e-3, _FEW),
            "pretrain-camera": Schedule(24_000, 6e-3, _FEW),
            "align": Schedule(2_400, 4e-3, _FEW),
            "fuse": Schedule(3_600, 6e-3, _FEW),
            "drop": Schedule(14_400, 3e-3, _ANY),
            "joint": Schedule(30_000, 6e-3, _FEW),
            "joint-drop": Schedule(14_400, 3e-3, _ANY),
        },
        batch_size=6,
        simulated_scenes=1_600,
        drop_tunes_all_but_encoders=True,
        saves_half=True,
    ),
}
