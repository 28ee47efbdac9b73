"""What the SWAN tests share."""

import json

import numpy as np
import torch
from PIL import Image

from edgerun.models.settings import changed_config
from edgerun.models.swan.config import CONFIGS

# The published structure, narrow and on a rig that is not square, so that a swapped axis shows.
NARROW = changed_config(
    CONFIGS["swan"],
    {
        "cameras": 2,
        "camera_size": (220, 320),
        "input_size": (96, 160),
        "range_low_m": (-20.0, -18.0, -5.0),
        "range_high_m": (20.0, 18.0, 2.95),
        "pillar_m": (0.5, 0.5, 8.0),
        "max_points": 12_000,
        "pillar_buckets": (512, 2048, 3072),
        "max_boxes": 50,
        "point_width": 8,
        "lidar_width": 16,
        "lidar_heads": 2,
        "lidar_group": 64,
        "bev_widths": (8, 16),
        "camera_width": 12,
        "control_width": 8,
        "gate_tokens": 700,
        "head_width": 16,
        "head_heads": 2,
        "queries": 40,
        "decoder_layers": 2,
    },
    "the tests",
)


def run_eager(frame_module, inputs, budget):
    """A frame in PyTorch, with the point buffer padded as the runtime pads it."""
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    count = len(tensors["points"])
    padding = torch.zeros(frame_module.model.config.max_points - count, 5)
    tensors |= {
        "points": torch.cat([tensors["points"], padding]),
        "points_count": torch.tensor(count, dtype=torch.int32),
    }
    with torch.no_grad():
        return {name: value.numpy() for name, value in frame_module(**tensors, budget=torch.tensor(budget)).items()}


def assert_same_detections(found, expected, tolerance=2e-3, flipped_tokens=0):
    """Boxes whose scores tie may swap places, or fall off the end of the list, so each is looked up."""
    np.testing.assert_array_equal(found["selected"], expected["selected"])
    assert (found["kept"] != expected["kept"]).sum() <= flipped_tokens
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=tolerance / 10)
    half = len(found["boxes"]) // 2
    gaps = np.abs(found["boxes"][:half, None] - expected["boxes"])
    # Where a model cannot tell front from back, its sine and cosine are near zero and magnify rounding.
    gaps[..., 6] = np.abs((gaps[..., 6] + np.pi) % (2 * np.pi) - np.pi) / 25
    gaps = (gaps / (1 + np.abs(expected["boxes"]))).max(2) + (found["labels"][:half, None] != expected["labels"])
    assert gaps.min(1).max() < tolerance


def points_in_boxes(points, boxes, margin_m=0.0):
    """(K, P): whether each box holds each point."""
    offsets = points[:, :3] - boxes[:, None, :3]
    cos, sin = np.cos(boxes[:, 6:7]), np.sin(boxes[:, 6:7])
    along, across = offsets[..., 0] * cos + offsets[..., 1] * sin, offsets[..., 1] * cos - offsets[..., 0] * sin
    local = np.stack([along, across, offsets[..., 2] - boxes[:, 5:6] / 2], 2)
    return (np.abs(local) <= boxes[:, None, 3:6] / 2 + margin_m).all(2)


def write_frame_list(folder, samples, classes):
    """Samples as a user would save them: images, point files and an info.json."""
    frames = []
    for index, sample in enumerate(samples):
        cameras = {}
        for view, image in enumerate(sample.images):
            Image.fromarray(image[..., ::-1]).save(folder / f"{index}-{view}.png")
            matrices = {"cam2img": np.eye(3).tolist(), "lidar2cam": sample.lidar2img[view].tolist()}
            cameras[f"view{view}"] = {"img_path": f"{index}-{view}.png", **matrices}
        np.column_stack([sample.points[:, :4], sample.rings]).astype(np.float32).tofile(folder / f"{index}.bin")
        instances = [
            {
                "bbox_3d": [x, y, z + height / 2, length, width, height, yaw],
                "velocity": velocity,
                "bbox_label_3d": label,
            }
            for (x, y, z, length, width, height, yaw, *velocity), label in zip(
                sample.boxes.tolist(), sample.labels.tolist(), strict=True
            )
        ]
        lidar = {"lidar_path": f"{index}.bin", "num_pts_feats": 5}
        frames.append({"images": cameras, "lidar_points": lidar, "instances": instances})
    metainfo = {"categories": {name: label for label, name in enumerate(classes)}}
    (folder / "info.json").write_text(json.dumps({"metainfo": metainfo, "data_list": frames}))
