"""What each stage of training changes, and what it minimises."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgerun.models.simo.batches import Batch, BatchSource, ViewKey
from edgerun.models.simo.losses import anchor_losses, depth_loss, occupancy_loss
from edgerun.models.simo.model import Detector, Simo
from edgerun.models.simo.recipes import Recipe
from edgerun.models.training import Stage

CACHE_BYTES = 1 << 30

Losses = dict[str, Tensor]


class FrozenEncoders:
    """Both encoders' maps of each view, kept in FP16 as far as they fit. The encoders must not change any more."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.cache: dict[ViewKey, Tensor] = {}

    @torch.no_grad()
    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The cameras' maps and the LiDAR's."""
        maps = {key: self.cache[key] for key in batch.keys if key in self.cache}
        if new := [row for row, key in enumerate(batch.keys) if key not in maps]:
            images = batch.images.unflatten(0, (len(batch.keys), -1))[new].flatten(0, 1)
            camera, _ = self.detector.camera(images, batch.lidar2img[new])
            lidar = self.detector.lidar(batch.points[new], batch.point_counts[new])
            for row, pair in zip(new, torch.stack([camera, lidar], 1).movedim(2, -1).half().contiguous(), strict=True):
                maps[batch.keys[row]] = pair
                if len(self.cache) * pair.nbytes < CACHE_BYTES:
                    self.cache[batch.keys[row]] = pair
        camera, lidar = torch.stack([maps[key] for key in batch.keys], 1).float().movedim(-1, 2)
        return camera, lidar


def _detection_losses(detector: Detector, maps: Tensor, batch: Batch) -> Losses:
    predictions, occupancy = detector.predict(maps, batch.lidar2ego, batch.present)
    losses = anchor_losses(detector.head, predictions, batch.boxes)
    return losses | ({"occupancy": occupancy_loss(occupancy, batch.occupied)} if occupancy else {})


def _see(detector: Detector, batch: Batch) -> tuple[Tensor, Losses]:
    maps, logits = detector.camera(batch.images, batch.lidar2img)
    return maps, {"depth": depth_loss(logits, batch.depths_m, detector.camera.depths_m)}


def _draw_sensors() -> tuple[bool, bool]:
    """Whether a batch keeps its cameras and its LiDAR: both half of the time, and otherwise one."""
    draw = int(torch.randint(4, ()))
    return draw != 0, draw != 1


def _pretrain_lidar(detector: Detector, batch: Batch, progress: float) -> Losses:
    return _detection_losses(detector, detector.lidar_aligner(detector.lidar(batch.points, batch.point_counts)), batch)


def _pretrain_camera(detector: Detector, batch: Batch, progress: float) -> Losses:
    maps, losses = _see(detector, batch)
    return losses | _detection_losses(detector, maps, batch)


def _align(encoders: FrozenEncoders, batch: Batch, progress: float) -> Losses:
    return _detection_losses(encoders.detector, encoders.detector.camera_aligner(encoders(batch)[0]), batch)


def _fuse(encoders: FrozenEncoders, batch: Batch, progress: float) -> Losses:
    detector, (camera, lidar) = encoders.detector, encoders(batch)
    lidar = detector.lidar_aligner(lidar)
    fused = detector.fuse_sensors(detector.camera_aligner(camera), lidar)
    # The frozen layers after LAMMA know the LiDAR's maps, so copying those is a quick way to a good start.
    return {"imitation": (1 - progress) * functional.mse_loss(fused, lidar)} | _detection_losses(detector, fused, batch)


def _drop(encoders: FrozenEncoders, batch: Batch, progress: float) -> Losses:
    detector, (camera, lidar), (has_camera, has_lidar) = encoders.detector, encoders(batch), _draw_sensors()
    fused = detector.fuse_sensors(
        detector.camera_aligner(camera) if has_camera else None, detector.lidar_aligner(lidar) if has_lidar else None
    )
    return _detection_losses(detector, fused, batch)


def _end_to_end(
    detector: Detector, batch: Batch, progress: float, has_camera: bool = True, has_lidar: bool = True
) -> Losses:
    camera, lidar, losses = None, None, Losses()
    if has_camera:
        camera, losses = _see(detector, batch)
        camera = detector.camera_aligner(camera)
    if has_lidar:
        lidar = detector.lidar_aligner(detector.lidar(batch.points, batch.point_counts))
    return losses | _detection_losses(detector, detector.fuse_sensors(camera, lidar), batch)


def _joint_drop(model: Simo, batch: Batch, progress: float) -> Losses:
    if progress == 0:
        model.joint_drop.load_state_dict(model.joint.state_dict())
    return _end_to_end(model.joint_drop, batch, progress, *_draw_sensors())


def make_stages(model: Simo, recipe: Recipe, batches: BatchSource, step_counts: Mapping[str, int]) -> list[Stage]:
    """The stages named in `step_counts`, in their proper order."""
    simo, encoders = model.simo, FrozenEncoders(model.simo)
    shared: list[nn.Module] = [simo.lidar_aligner, simo.vehicle_fusion, simo.head]
    tuned = [simo.camera_aligner, *shared] if recipe.drop_tunes_all_but_encoders else []
    plans: dict[str, tuple[list[nn.Module], Callable[[Batch, float], Losses]]] = {
        "pretrain-lidar": ([simo.lidar, *shared], partial(_pretrain_lidar, simo)),
        "pretrain-camera": ([simo.camera], partial(_pretrain_camera, simo)),
        "align": ([simo.camera_aligner], partial(_align, encoders)),
        "fuse": ([simo.sensor_fusion], partial(_fuse, encoders)),
        "drop": ([simo.sensor_fusion, *tuned], partial(_drop, encoders)),
        "joint": ([model.joint], partial(_end_to_end, model.joint)),
        "joint-drop": ([model.joint_drop], partial(_joint_drop, model)),
    }
    stages = []
    for name, (modules, losses) in plans.items():
        if name in step_counts:
            schedule = recipe.schedules[name]
            draw_batch = partial(batches, schedule.vehicles)
            stages.append(Stage(name, step_counts[name], schedule.learning_rate, modules, draw_batch, losses))
    return stages
