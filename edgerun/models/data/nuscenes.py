"""The nuScenes dataset as it unpacks: a `v1.0-*` folder of tables beside `samples/` and `sweeps/`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from edgerun.errors import InputError
from edgerun.models.data.frame_list import CAMERAS, boxes_from_middles, fields_of, read_images, read_json
from edgerun.models.data.nuscenes_classes import CATEGORIES
from edgerun.models.data.point_files import read_points, with_time_lag
from edgerun.models.data.sample import Sample, move_points, rigid
from edgerun.plan import Array

LIDAR = "LIDAR_TOP"
EARLIER_SWEEPS = 10
MAX_VELOCITY_GAP_S = 1.5
VERSIONS = ("v1.0-trainval", "v1.0-mini", "v1.0-test")
_TABLES = """attribute calibrated_sensor category ego_pose instance sample sample_annotation sample_data scene sensor"""
# The official validation splits, as first and last scene numbers.
_VALIDATION = {
    "v1.0-mini": [(103, 103), (916, 916)],
    "v1.0-trainval": [
        (3, 3), (12, 18), (35, 36), (38, 39), (92, 110), (221, 221), (268, 278), (329, 332), (344, 346), (519, 524),
        (552, 565), (625, 627), (629, 630), (632, 638), (770, 771), (775, 775), (777, 778), (780, 784), (794, 800),
        (802, 802), (904, 917), (919, 931), (962, 963), (966, 969), (971, 972), (1059, 1073),
    ],
}  # fmt: skip

Record = dict[str, Any]


def version_folder(root: Path) -> Path | None:
    return next((root / version for version in VERSIONS if (root / version).is_dir()), None)


def _pose(record: Record) -> Array:
    w, x, y, z = record["rotation"]
    return rigid(Rotation.from_quat([x, y, z, w]).as_matrix(), record["translation"])


class NuScenes:
    """Key frames with their earlier sweeps merged in. `v1.0-test` has no split, and no labels."""

    def __init__(self, folder: Path, classes: Sequence[str], *, training: bool) -> None:
        self.folder, self.classes = folder, classes
        with fields_of(folder):
            self.tables: dict[str, dict[str, Record]] = {
                name: {row["token"]: row for row in read_json(folder / f"{name}.json")} for name in _TABLES.split()
            }
            self.captures: dict[tuple[str, str], Record] = {}
            for capture in self.tables["sample_data"].values():
                if capture["is_key_frame"]:
                    channel = self._follow(capture, "calibrated_sensor", "sensor")["channel"]
                    self.captures[capture["sample_token"], channel] = capture
            self.annotations = defaultdict(list)
            for annotation in self.tables["sample_annotation"].values():
                self.annotations[annotation["sample_token"]].append(annotation)
            frames = sorted(self.tables["sample"].values(), key=lambda frame: frame["timestamp"])
            self.tokens = [frame["token"] for frame in frames if self._is_held_out(frame) != training]
        if not self.tokens:
            raise InputError(f"{folder} has no {'training' if training else 'validation'} scene")

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> Sample:
        token = self.tokens[index]
        with fields_of(f"sample {token} of {self.folder}"):
            lidar, cameras = self.captures[token, LIDAR], [self.captures[token, camera] for camera in CAMERAS]
            lidar2global = self._to_global(lidar)
            global2lidar = np.linalg.inv(lidar2global)
            points, rings = self._merged_sweeps(lidar, global2lidar)
            lidar2img = [
                rigid(self._follow(camera, "calibrated_sensor")["camera_intrinsic"], 0)
                @ np.linalg.inv(self._to_global(camera))
                @ lidar2global
                for camera in cameras
            ]
            objects = [
                item
                for item in self.annotations[token]
                if self._class(item) in self.classes and item["num_lidar_pts"] + item["num_radar_pts"] > 0
            ]
            attributes = [
                [self.tables["attribute"][key]["name"] for key in item["attribute_tokens"]] for item in objects
            ]
            ego_x_m, ego_y_m = np.linalg.inv(_pose(self._follow(lidar, "calibrated_sensor")))[:2, 3]
            return Sample(
                token=token,
                images=read_images([self.folder.parent / camera["filename"] for camera in cameras]),
                lidar2img=np.array(lidar2img, np.float32),
                points=points,
                rings=rings,
                boxes=boxes_from_middles([self._box(item, global2lidar) for item in objects]),
                labels=np.array([self.classes.index(self._class(item)) for item in objects], np.int64),
                attributes=tuple(names[0] if names else "" for names in attributes),
                lidar2global=lidar2global,
                ego_xy_m=(ego_x_m, ego_y_m),
            )

    def _follow(self, record: Record, *tables: str) -> Record:
        for table in tables:
            record = self.tables[table][record[f"{table}_token"]]
        return record

    def _is_held_out(self, frame: Record) -> bool:
        number = int(self._follow(frame, "scene")["name"].removeprefix("scene-"))
        return any(first <= number <= last for first, last in _VALIDATION.get(self.folder.name, [(number, number)]))

    def _to_global(self, capture: Record) -> Array:
        pose: Array = _pose(self._follow(capture, "ego_pose")) @ _pose(self._follow(capture, "calibrated_sensor"))
        return pose

    def _merged_sweeps(self, key_frame: Record, global2lidar: Array) -> tuple[Array, Array]:
        sweeps = [key_frame]
        while len(sweeps) <= EARLIER_SWEEPS and sweeps[-1]["prev"]:
            sweeps.append(self.tables["sample_data"][sweeps[-1]["prev"]])
        clouds, rings = [], []
        for sweep in sweeps:
            points = read_points(self.folder.parent / sweep["filename"])
            lagged = with_time_lag(points, (key_frame["timestamp"] - sweep["timestamp"]) / 1e6)
            clouds.append(move_points(lagged, global2lidar @ self._to_global(sweep)))
            rings.append(points[:, 4])
        return np.concatenate(clouds), np.concatenate(rings)

    def _class(self, annotation: Record) -> str:
        name: str = self._follow(annotation, "instance", "category")["name"]
        return CATEGORIES.get(name, name)

    def _box(self, annotation: Record, global2lidar: Array) -> list[float]:
        pose, (width, length, height) = global2lidar @ _pose(annotation), annotation["size"]
        vx, vy, _ = global2lidar[:3, :3] @ self._velocity(annotation)
        return [*pose[:3, 3], length, width, height, np.arctan2(pose[1, 0], pose[0, 0]), vx, vy]

    def _velocity(self, annotation: Record) -> Array:
        """From the object's place in the key frames before and after; NaN if they are missing or too far apart."""
        before, after = (
            self.tables["sample_annotation"].get(annotation[side], annotation) for side in ("prev", "next")
        )
        gap_s = (self._follow(after, "sample")["timestamp"] - self._follow(before, "sample")["timestamp"]) / 1e6
        if not 0 < gap_s <= MAX_VELOCITY_GAP_S * (bool(annotation["prev"]) + bool(annotation["next"])):
            return np.full(3, np.nan)
        velocity: Array = np.subtract(after["translation"], before["translation"]) / gap_s
        return velocity
