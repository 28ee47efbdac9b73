"""What the SiMO tests share."""

import numpy as np
import torch
import yaml
from PIL import Image

from edgerun.models.simo.frame import SimoFrame


def run_eager(model, inputs, budget, method="simo"):
    """A frame in PyTorch, with no padding of the points."""
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    tensors |= {f"{name}_count": torch.tensor(len(inputs[name])) for name in inputs if name.startswith("points_")}
    with torch.no_grad():
        outputs = SimoFrame(model.detector(method))(**tensors, budget=torch.tensor(budget))
    return {name: value.numpy() for name, value in outputs.items()}


def assert_same_boxes(found, expected, tolerance=1e-3):
    """Boxes whose scores tie may swap places, so each is looked up. A yaw near a tie may turn by half a circle."""
    np.testing.assert_array_equal(found["used"], expected["used"])
    assert found["valid"].sum() == expected["valid"].sum()
    rows = [np.column_stack([each["boxes"], each["scores"]])[each["valid"]] for each in (found, expected)]
    gaps = np.abs(rows[0][:, None] - rows[1])
    gaps[..., 6] = np.abs(np.sin(gaps[..., 6]))
    assert gaps.max(2).min(1, initial=np.inf).max(initial=0) < tolerance


def with_sensors(whole, has_lidar, has_camera):
    """The frame with these flags, and without the inputs of absent sensors."""
    flags = {"points": has_lidar, "images": has_camera, "lidar2img": has_camera}
    gone = {f"{name}_{slot}" for name, has in flags.items() for slot, there in enumerate(has) if not there}
    kept = {name: array for name, array in whole.items() if name not in gone}
    return kept | {"has_lidar": np.array(has_lidar, bool), "has_camera": np.array(has_camera, bool)}


def _carla_pose(matrix, yaw_offset=0.0, up_m=0.0):
    """Of a level pose: y and yaw change sign, as CARLA's y is to the right."""
    yaw = np.arctan2(matrix[1, 0], matrix[0, 0]) + yaw_offset
    return np.array([matrix[0, 3], -matrix[1, 3], matrix[2, 3] + up_m, 0, -np.degrees(yaw), 0]).tolist()


def write_opv2v(folder, scenes):
    """Simulated scenes in OPV2V's layout, each as a scenario of one frame."""
    for number, scene in enumerate(scenes):
        for slot, view in enumerate(scene):
            stem = folder / f"scenario_{number}" / str(640 + slot) / "000068"
            stem.parent.mkdir(parents=True)
            pose, (cameras, height, width, _) = view.lidar2global, view.images.shape
            notes = {"lidar_pose": _carla_pose(pose), "vehicles": {}}
            for camera, image in enumerate(view.images):
                Image.fromarray(image[..., ::-1]).save(f"{stem}_camera{camera}.png")
                notes[f"camera{camera}"] = {
                    "cords": _carla_pose(pose, 2 * np.pi * camera / cameras, -0.24),
                    "intrinsic": [[width / 2, 0, width / 2], [0, width / 2, height / 2], [0, 0, 1]],
                }
            for name, (x, y, z, length, across, tall, yaw, _, _) in enumerate(view.boxes.tolist()):
                placed = pose.copy()
                placed[:, 3] = pose @ [x, y, z, 1]
                carla = _carla_pose(placed, yaw)
                sizes = {"center": [0, 0, tall / 2], "extent": [length / 2, across / 2, tall / 2]}
                notes["vehicles"][name] = {"location": carla[:3], "angle": carla[3:], **sizes}
            stem.with_suffix(".yaml").write_text(yaml.safe_dump(notes))
            colours = (view.points[:, 3].round().astype(np.uint32) << 16).view(np.float32)
            lines = [f"{x} {-y} {z} {rgb:.9g}" for (x, y, z), rgb in zip(view.points[:, :3], colours, strict=True)]
            header = "VERSION 0.7\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1"
            stem.with_suffix(".pcd").write_text("\n".join([header, f"POINTS {len(lines)}", "DATA ascii", *lines, ""]))
