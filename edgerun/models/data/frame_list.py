"""Frames listed in an `info.json`, in the layout of MMDetection3D's nuScenes infos. It suits any rig."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edgerun.errors import InputError
from edgerun.images import read_rgb
from edgerun.models.data.point_files import read_points, with_time_lag
from edgerun.models.data.sample import Sample, rigid
from edgerun.plan import Array

INFO_FILE = "info.json"
CAMERAS = ("CAM_FRONT", "CAM_FRONT_RIGHT", "CAM_FRONT_LEFT", "CAM_BACK", "CAM_BACK_LEFT", "CAM_BACK_RIGHT")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as JSON: {error}") from error


@contextmanager
def fields_of(source: object) -> Iterator[None]:
    """Turns a missing or malformed field into one error that names `source`."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{source} has no {error}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{source} has a malformed field: {error}") from error


def read_images(paths: Sequence[Path]) -> Array:
    """(views, height, width, 3) uint8, BGR."""
    images = []
    for path in paths:
        images.append(np.asarray(read_rgb(path))[..., ::-1])
        if images[-1].shape != images[0].shape:
            raise InputError(f"{path} and {paths[0].name} differ in size; all cameras must have one size")
    return np.stack(images)


def boxes_from_middles(rows: Sequence[Sequence[float]]) -> Array:
    """Boxes from rows whose z is the middle of the box, as labels have it."""
    boxes = np.array(rows, np.float32).reshape(len(rows), 9)
    if not np.isfinite(boxes[:, :7]).all() or (boxes[:, 3:6] <= 0).any():
        raise ValueError("a box has a size that is not positive, or a value that is not finite")
    boxes[:, 2] -= boxes[:, 5] / 2
    return boxes


class FrameList:
    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        self.path, self.classes = folder / INFO_FILE, classes
        info = read_json(self.path)
        with fields_of(self.path):
            self.frames = list(info["data_list"])
            self.names = {label: name for name, label in info["metainfo"]["categories"].items()}
            if info["metainfo"].get("dataset") == "kitti":
                raise InputError(f"{self.path} has KITTI's boxes, in a camera's frame; they must be in the LiDAR's")
        if not self.frames:
            raise InputError(f"{self.path} lists no frames")
        if not set(classes) & set(self.names.values()):
            raise InputError(f"{self.path} has none of the model's classes ({', '.join(classes)}); set `classes`")

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Sample:
        frame, folder = self.frames[index], self.path.parent
        with fields_of(f"frame {index} of {self.path}"):
            lidar, views = frame["lidar_points"], frame["images"]
            # A JSON object has no order of its own: tools sort its keys.
            names = [name for name in CAMERAS if name in views] + sorted(views.keys() - CAMERAS)
            cameras = [views[name] for name in names]
            points = read_points(folder / lidar["lidar_path"], lidar["num_pts_feats"], lidar.get("dtype", "float32"))
            has_rings = points.shape[1] == 5 and not lidar.get("has_time_lag", False)
            if has_rings and (points[np.isfinite(points[:, 4]), 4] % 1).any():
                raise ValueError(
                    f"the fifth column of {lidar['lidar_path']} is not rings; set has_time_lag if it is a lag"
                )
            objects = [item for item in frame.get("instances", []) if self._name(item) in self.classes]
            objects = [item for item in objects if item.get("bbox_3d_isvalid", True)]
            lidar2ego = np.array(lidar.get("lidar2ego", np.eye(4)))
            ego_x_m, ego_y_m = np.linalg.inv(lidar2ego)[:2, 3]
            return Sample(
                token=str(frame.get("token", index)),
                images=read_images([folder / camera["img_path"] for camera in cameras]),
                lidar2img=np.array(
                    [rigid(camera["cam2img"], 0) @ camera["lidar2cam"] for camera in cameras], np.float32
                ),
                points=with_time_lag(points) if has_rings or points.shape[1] == 4 else points,
                rings=points[:, 4] if has_rings else None,
                boxes=boxes_from_middles([[*item["bbox_3d"], *item.get("velocity", [np.nan] * 2)] for item in objects]),
                labels=np.array([self.classes.index(self._name(item)) for item in objects], np.int64),
                lidar2global=np.array(frame.get("ego2global", np.eye(4))) @ lidar2ego,
                ego_xy_m=(ego_x_m, ego_y_m),
            )

    def _name(self, item: dict[str, Any]) -> str:
        label = item["bbox_label_3d"]
        if label != -1 and label not in self.names:
            raise ValueError(f"bbox_label_3d {label!r} is not in metainfo's categories")
        return str(self.names.get(label, ""))
