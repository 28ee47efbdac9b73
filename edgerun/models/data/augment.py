"""Random changes of frame that keep points, boxes and calibration consistent."""

from dataclasses import dataclass, replace

import numpy as np

from edgerun.models.data.sample import Sample, move_boxes, move_points, rigid, yaw_rotation


@dataclass(frozen=True)
class Augmentation:
    max_turn: float = 0.785
    max_scaling: float = 0.1
    shift_m: float = 0.5

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        turn = yaw_rotation(rng.uniform(-1, 1) * self.max_turn)
        mirror = np.diag([*rng.choice([-1, 1], 2), 1]) * (1 + rng.uniform(-1, 1) * self.max_scaling)
        change = rigid(mirror @ turn, rng.normal(0, self.shift_m, 3))
        undo = np.linalg.inv(change)
        images, lidar2img = sample.images, sample.lidar2img @ undo
        if rng.random() < 0.5:
            images = images.take(np.arange(images.shape[2])[::-1], axis=2)
            lidar2img[:, 0] = images.shape[2] * lidar2img[:, 2] - lidar2img[:, 0]
        return replace(
            sample,
            images=images,
            lidar2img=lidar2img.astype(np.float32),
            points=move_points(sample.points, change),
            boxes=move_boxes(sample.boxes, change),
            lidar2global=sample.lidar2global @ undo,
        )
