"""SWAN as a bundle."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import edgerun
from edgerun.errors import InputError
from edgerun.models.swan.budgets import LEVELS
from edgerun.models.swan.frame import MethodFrame, MillisecondFrame, SwanFrame
from edgerun.models.swan.layer_names import CAMERA_LAYERS, LIDAR_LAYERS
from edgerun.models.swan.methods import METHODS
from edgerun.models.swan.model import Swan
from edgerun.models.swan.sources import frame_inputs, open_frames
from edgerun.models.swan.timing_weights import calibrate_decisions
from edgerun.plan import Array
from edgerun.progress import Progress, silently

# The paper's, as an example only: `measure_layer_costs` gives a device's own.
EXAMPLE_COSTS_MS = np.array([3.13] * LIDAR_LAYERS + [1.42] * CAMERA_LAYERS, np.float32)

Frame = Mapping[str, Array]
logger = logging.getLogger(__name__)


def example_frame(model: Swan) -> dict[str, Array]:
    return frame_inputs(open_frames(model.config, None, count=1, seed=0, training=True)[0])


def export_arguments(model: Swan, examples: Sequence[Frame] = (), budgets_ms: Sequence[float] = ()) -> dict[str, Any]:
    """The arguments of `edgerun.export`, less the path: with the budgets of `LEVELS`, or `budgets_ms` for the layers.

    `examples` default to a simulated frame. An untrained model's decisions are calibrated on the first.
    """
    frames = [_checked(model, frame) for frame in examples] or [example_frame(model)]
    if not model.trained_stages:
        logger.warning("the weights are untrained, so the boxes mean nothing; gates are set to the paper's rates")
        calibrate_decisions(model, frames[0])
    elif missing := sorted({"controller", "skipgate", "soft-pruning"} - model.trained_stages):
        logger.warning("these stages were not trained, so their decisions are arbitrary: %s", ", ".join(missing))
    if not budgets_ms:
        return _arguments(SwanFrame(model), frames, list(LEVELS))
    frames = [{"layer_costs_ms": EXAMPLE_COSTS_MS, **frame} for frame in frames]
    return _arguments(MillisecondFrame(model), frames, [float(budget) for budget in budgets_ms])


def export_swan(
    model: Swan,
    path: str | Path,
    examples: Sequence[Frame] = (),
    budgets_ms: Sequence[float] = (),
    progress: Progress = silently,
) -> None:
    edgerun.export(path=path, progress=progress, **export_arguments(model, examples, budgets_ms))


def export_methods(model: Swan, path: Path, example: Frame, progress: Progress) -> None:
    """One bundle for all the methods that are scored."""
    arguments = _arguments(MethodFrame(model), [method_inputs(example, "swan")], list(LEVELS))
    edgerun.export(path=path, progress=progress, **arguments)


def method_inputs(frame: Frame, method: str) -> dict[str, Array]:
    sensors = {name: frame[name] for name in ("images", "lidar2img", "points")}
    return {**sensors, "method": np.array(METHODS.index(method), np.int64)}


def _checked(model: Swan, frame: Frame) -> dict[str, Array]:
    config = model.config
    frame = {"has_camera": np.array(True), "has_lidar": np.array(True), **frame}
    wanted = {
        "images": f"uint8{[config.cameras, *config.camera_size, 3]}",
        "lidar2img": f"float32{[config.cameras, 4, 4]}",
        "points": f"float32{[*np.shape(frame.get('points', [0]))[:1], 5]}",
    }
    for name, expected in wanted.items():
        found = f"{frame[name].dtype}{list(frame[name].shape)}" if name in frame else "missing"
        if found != expected:
            raise InputError(f"the example's '{name}' is {found}, but the model takes {expected}")
    return frame


def _arguments(
    frame: SwanFrame | MillisecondFrame | MethodFrame, examples: Sequence[Frame], budgets: Sequence[float]
) -> dict[str, Any]:
    return {
        "model": frame,
        "inputs": list(examples),
        "budgets": budgets,
        "capacities": {"points": frame.model.config.max_points},
        "persistent": [name for name in ("lidar2img", "layer_costs_ms") if name in examples[0]],
    }
