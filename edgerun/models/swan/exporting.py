"""SWAN as a bundle."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import nn

import edgerun
from edgerun.errors import InputError
from edgerun.models.data.sample import Array
from edgerun.models.swan.budgets import LEVELS
from edgerun.models.swan.frame import MethodFrame, MillisecondFrame, SwanFrame
from edgerun.models.swan.layer_names import CAMERA_LAYERS, LIDAR_LAYERS
from edgerun.models.swan.methods import METHODS
from edgerun.models.swan.model import Swan
from edgerun.models.swan.sources import frame_inputs, open_frames
from edgerun.models.swan.timing_weights import calibrate_decisions

# The paper's, as an example only: `measure_layer_costs` gives a device's own.
EXAMPLE_COSTS_MS = np.array([3.13] * LIDAR_LAYERS + [1.42] * CAMERA_LAYERS, np.float32)

Frame = Mapping[str, Array]
logger = logging.getLogger(__name__)


def example_frame(model: Swan) -> dict[str, Array]:
    return frame_inputs(open_frames(model.config, None, count=1, seed=0, training=True)[0])


def export_swan(
    model: Swan, path: str | Path, examples: Sequence[Frame] = (), budgets_ms: Sequence[float] = ()
) -> None:
    """Export with the budgets of `LEVELS`, or with `budgets_ms` for the layers' time.

    `examples` default to a simulated frame. An untrained model's decisions are calibrated on the first.
    """
    frames = [_checked(model, frame) for frame in examples] or [example_frame(model)]
    if not model.trained_stages:
        logger.warning("the weights are untrained, so the boxes mean nothing; gates are set to the paper's rates")
        calibrate_decisions(model, frames[0])
    elif missing := [
        stage for stage in ("controller", "skipgate", "soft-pruning") if stage not in model.trained_stages
    ]:
        logger.warning("these stages were not trained, so their decisions are arbitrary: %s", ", ".join(missing))
    if budgets_ms:
        frames = [{"layer_costs_ms": EXAMPLE_COSTS_MS, **frame} for frame in frames]
        _export(MillisecondFrame(model), model, path, frames, [float(budget) for budget in budgets_ms])
    else:
        _export(SwanFrame(model), model, path, frames, list(LEVELS))


def export_methods(model: Swan, path: str | Path, example: Frame) -> None:
    """One bundle for all the methods that are scored."""
    _export(MethodFrame(model), model, path, [method_inputs(example, "swan")], list(LEVELS))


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


def _export(frame: nn.Module, model: Swan, path: str | Path, examples: Sequence[Frame], budgets: list[float]) -> None:
    persistent = [name for name in ("lidar2img", "layer_costs_ms") if name in examples[0]]
    capacities = {"points": model.config.max_points}
    edgerun.export(frame, path, list(examples), budgets=budgets, capacities=capacities, persistent=persistent)
