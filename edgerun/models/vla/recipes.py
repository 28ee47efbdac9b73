"""How long and how hard each stage of training runs."""

from dataclasses import dataclass

STAGES = ("base", "routing", "budget")


@dataclass(frozen=True)
class Schedule:
    clips: int  # seen in the whole stage, by all processes together
    learning_rate: float
    clip_frames: int
    simulated_stride: int  # Simulated clips start this many frames apart, so that few images are drawn.


@dataclass(frozen=True)
class Recipe:
    schedules: dict[str, Schedule]
    batch_size: int
    simulated_drives: int  # each stage has its own
    lora_rank: int
    lora_dropout: float
    loss_knee_m: float  # where the waypoint loss turns from squared to linear
    language_weight: float
    budget_weight: float  # the reward that the full budget costs over the least


RECIPES = {
    "vla": Recipe(
        schedules={
            "base": Schedule(3_000_000, 1e-4, 1, 1),
            "routing": Schedule(200_000, 1e-4, 4, 1),
            "budget": Schedule(50_000, 1e-4, 8, 1),
        },
        batch_size=2,
        simulated_drives=4_000,
        lora_rank=32,
        lora_dropout=0.1,
        loss_knee_m=1.0,
        language_weight=1.0,
        budget_weight=0.05,
    ),
    "vla-tiny": Recipe(
        schedules={
            "base": Schedule(288_000, 2e-3, 1, 5),
            "routing": Schedule(12_800, 1e-3, 3, 30),
            "budget": Schedule(12_800, 2e-3, 5, 30),
        },
        batch_size=32,
        simulated_drives=900,
        lora_rank=8,
        lora_dropout=0.0,
        loss_knee_m=0.1,
        language_weight=0.5,
        budget_weight=0.03,
    ),
}
