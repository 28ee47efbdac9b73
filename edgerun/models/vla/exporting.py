"""The VLA as a bundle."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import edgerun
from edgerun.errors import InputError
from edgerun.models.vla.config import VlaConfig
from edgerun.models.vla.drives import simulated_drive
from edgerun.models.vla.frame import STATE, VlaFrame
from edgerun.models.vla.history import empty_history
from edgerun.models.vla.model import Vla
from edgerun.models.vla.recipes import STAGES
from edgerun.plan import Array
from edgerun.progress import Progress, silently

Frame = Mapping[str, Array]
logger = logging.getLogger(__name__)


def switches(*, adaptive: bool = True, explain: bool = False) -> dict[str, Array]:
    return {"adaptive": np.array(adaptive), "explain": np.array(explain)}


def initial_state(config: VlaConfig) -> dict[str, Array]:
    return {name: part.numpy() for name, part in zip(STATE, empty_history(config, 1), strict=True)}


def example_frame(config: VlaConfig) -> dict[str, Array]:
    return simulated_drive(config, 0, 0).inputs(20)


def export_arguments(model: Vla, examples: Sequence[Frame] = ()) -> dict[str, Any]:
    """The arguments of `edgerun.export`, less the path. `examples` default to a simulated frame."""
    config = model.config
    if missing := [stage for stage in STAGES if stage not in model.trained_stages]:
        logger.warning("these stages were not trained, so what they decide is arbitrary: %s", ", ".join(missing))
    # The most work that a budget allows, which is what FP16 and the governor must be ready for.
    defaults = switches(adaptive=False, explain=True)
    frames = [{**defaults, **frame, **initial_state(config)} for frame in examples or [example_frame(config)]]
    for frame in frames:
        _check(config, frame)
    return {"model": VlaFrame(model), "inputs": frames, "budgets": config.budgets, "state": STATE}


def export_vla(model: Vla, path: str | Path, examples: Sequence[Frame] = (), progress: Progress = silently) -> None:
    edgerun.export(path=path, progress=progress, **export_arguments(model, examples))


def _check(config: VlaConfig, frame: Frame) -> None:
    wanted = {
        "image": f"uint8{[*config.camera_size, 3]}",
        "speed_m_s": "float32[]",
        "targets_m": "float32[2, 2]",
        "pose": "float32[3]",
        "time_ns": "int64[]",
        "adaptive": "bool[]",
        "explain": "bool[]",
    }
    for name, expected in wanted.items():
        found = f"{frame[name].dtype}{list(frame[name].shape)}" if name in frame else "missing"
        if found != expected:
            raise InputError(f"the example's '{name}' is {found}, but the model takes {expected}")
