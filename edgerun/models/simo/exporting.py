"""SiMO as a bundle."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import edgerun
from edgerun.errors import InputError
from edgerun.models.simo.config import SimoConfig
from edgerun.models.simo.frame import SimoFrame
from edgerun.models.simo.lidar import POINT_COLUMNS
from edgerun.models.simo.model import Detector, Simo
from edgerun.models.simo.names import METHOD_STAGES
from edgerun.models.simo.sources import frame_inputs, open_scenes
from edgerun.plan import Array
from edgerun.progress import Progress, silently

Frame = Mapping[str, Array]
logger = logging.getLogger(__name__)


def example_frame(config: SimoConfig) -> dict[str, Array]:
    return frame_inputs(open_scenes(config, None, count=1, seed=0, training=True)[0], config)


def export_arguments(model: Simo, examples: Sequence[Frame] = (), method: str = "simo") -> dict[str, Any]:
    """The arguments of `edgerun.export`, less the path. `examples` default to a simulated frame."""
    config = model.config
    if missing := [stage for stage in METHOD_STAGES[method] if stage not in model.trained_stages]:
        logger.warning("these stages were not trained, so the boxes may mean nothing: %s", ", ".join(missing))
    frames = [with_every_input(frame, config) for frame in examples or [example_frame(config)]]
    if not model.trained_stages:
        _set_batch_statistics(model.detector(method), frames[0])
    return {
        "model": SimoFrame(model.detector(method)),
        "inputs": frames,
        "budgets": list(range(config.vehicles)),
        "capacities": {f"points_{slot}": config.max_points for slot in range(config.vehicles)},
    }


def export_simo(
    model: Simo, path: Path, examples: Sequence[Frame] = (), method: str = "simo", progress: Progress = silently
) -> None:
    edgerun.export(path=path, progress=progress, **export_arguments(model, examples, method))


@torch.no_grad()
def _set_batch_statistics(detector: Detector, frame: Frame) -> None:
    """Untrained features fade out of FP16's range from layer to layer, so they would be timed in FP32."""
    images, lidar2img, points = (torch.tensor(frame[f"{name}_0"]) for name in ("images", "lidar2img", "points"))
    for module in detector.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    camera, lidar = detector.aligned_maps(images, lidar2img, points)
    detector.predict(detector.fuse_sensors(camera, lidar), torch.eye(4)[None], torch.tensor([[True]]))
    detector.eval()


def with_every_input(frame: Frame, config: SimoConfig) -> dict[str, Array]:
    """Export runs every branch, so the ego's inputs stand in for those of absent sensors, whatever these hold."""
    vehicles = config.vehicles

    def checked(name: str, dtype: str, *shape: int) -> Array:
        found = f"{frame[name].dtype}{list(frame[name].shape)}" if name in frame else "missing"
        if found != f"{dtype}{list(shape)}":
            raise InputError(f"the example's '{name}' is {found}, but the model takes {dtype}{list(shape)}")
        return frame[name]

    whole = {name: checked(name, "bool", vehicles) for name in ("has_lidar", "has_camera")}
    if not (whole["has_lidar"][0] and whole["has_camera"][0]):
        raise InputError("in an example, the ego must have both its sensors")
    present = (whole["has_lidar"] | whole["has_camera"])[:, None, None]
    whole["lidar2ego"] = np.where(present, checked("lidar2ego", "float32", vehicles, 4, 4), np.eye(4, dtype="float32"))
    for slot in range(vehicles):
        points, camera = f"points_{slot * whole['has_lidar'][slot]}", slot * whole["has_camera"][slot]
        whole[f"points_{slot}"] = checked(points, "float32", *np.shape(frame.get(points, [0]))[:1], POINT_COLUMNS)
        whole[f"images_{slot}"] = checked(f"images_{camera}", "uint8", config.cameras, *config.camera_size, 3)
        whole[f"lidar2img_{slot}"] = checked(f"lidar2img_{camera}", "float32", config.cameras, 4, 4)
    if unknown := frame.keys() - whole.keys():
        raise InputError(f"the example has '{min(unknown)}', which is not an input of the model")
    return whole
