"""Point files, frame lists and the nuScenes folders."""

import json
from collections import defaultdict

import numpy as np
import pytest
from models.swan_helpers import points_in_boxes, write_frame_list
from PIL import Image

from edgerun.errors import InputError
from edgerun.models.data import nuscenes, nuscenes_classes
from edgerun.models.data.frame_list import FrameList
from edgerun.models.data.point_files import LAYOUTS, read_points
from edgerun.models.settings import changed_config
from edgerun.models.swan.config import CONFIGS
from edgerun.models.swan.sources import open_frames

TINY = CONFIGS["swan-tiny"]


@pytest.fixture(scope="module")
def sample():
    return open_frames(TINY, None, count=1, seed=0, training=False)[0]


def assert_only_its_layout_reads(path, layout):
    for other in set(LAYOUTS) - {layout}:
        with pytest.raises(
            InputError, match=f"is not {other[0]} columns of {other[1]}: .* fits {layout[0]} columns of {layout[1]}"
        ):
            read_points(path, *other)
    return read_points(path, *layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_point_file_reads_only_as_what_it_is(sample, layout, tmp_path):
    # A count that makes the size fit every layout, so that only the values can tell.
    points = sample.points[:4000, : layout[0]].astype(layout[1])
    points.tofile(tmp_path / "cloud.bin")
    np.testing.assert_array_equal(assert_only_its_layout_reads(tmp_path / "cloud.bin", layout), points)


@pytest.mark.parametrize(
    ("folder", "layout", "count"),
    [
        ("nuscenes_sample", (5, "float32"), 34_688),
        ("nuscenes_multisweep", (5, "float16"), 271_156),
        ("kitti", (4, "float32"), 17_238),
    ],
)
def test_real_point_files_read_only_as_what_they_are(data_dir, folder, layout, count):
    assert len(assert_only_its_layout_reads(next((data_dir / folder).glob("*.bin")), layout)) == count


def test_cut_empty_and_nan_point_files(sample, tmp_path):
    path = tmp_path / "cloud.bin"
    path.write_bytes(sample.points.tobytes()[:-3])
    with pytest.raises(InputError, match="not a whole number of 20-byte points"):
        read_points(path)
    path.write_bytes(b"")
    assert read_points(path).shape == (0, 5)
    np.vstack([sample.points, np.full((3000, 5), np.nan, np.float32)]).tofile(path)
    assert np.isnan(read_points(path)[:, 0]).sum() == 3000


def test_a_frame_list_gives_back_what_was_saved(sample, tmp_path):
    write_frame_list(tmp_path, [sample], TINY.classes)
    read = FrameList(tmp_path, TINY.classes[::-1])[0]
    for name in ("images", "lidar2img", "points", "rings", "boxes"):
        np.testing.assert_allclose(getattr(read, name), getattr(sample, name), atol=1e-5)
    np.testing.assert_array_equal(read.labels, len(TINY.classes) - 1 - sample.labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.pop("lidar_points"), "has no 'lidar_points'"),
        (lambda frame: frame["images"].pop("view3"), "cameras = 3"),
        (lambda frame: frame["images"]["view0"].update(img_path="gone.png"), "cannot read the image"),
        (lambda frame: frame["instances"][0].update(bbox_3d=[0] * 7), "size that is not positive"),
        (lambda frame: frame["instances"][0].update(bbox_label_3d="car"), "not in metainfo's categories"),
    ],
)
def test_a_faulty_frame_list_names_the_cause(sample, change, message, tmp_path):
    write_frame_list(tmp_path, [sample], TINY.classes)
    info = json.loads((tmp_path / "info.json").read_text())
    change(info["data_list"][0])
    (tmp_path / "info.json").write_text(json.dumps(info))
    with pytest.raises(InputError, match=message):
        open_frames(TINY, tmp_path, count=None, seed=0, training=False)[0]


def test_the_order_of_a_frame_lists_keys_changes_nothing(sample, tmp_path):
    write_frame_list(tmp_path, [sample], TINY.classes)
    info = json.loads((tmp_path / "info.json").read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    (tmp_path / "info.json").write_text(json.dumps(info))
    np.testing.assert_array_equal(FrameList(tmp_path, TINY.classes)[0].images, sample.images)


def test_the_real_frame_has_its_points_in_its_boxes(data_dir):
    frame = FrameList(data_dir / "nuscenes_sample", nuscenes_classes.CLASSES)
    sample = frame[0]
    objects = [item for item in frame.frames[0]["instances"] if item["bbox_3d_isvalid"] and item["bbox_label_3d"] >= 0]
    stated = np.array([item["num_lidar_pts"] for item in objects])
    assert sample.images.shape == (6, 900, 1600, 3)
    assert np.abs(points_in_boxes(sample.points, sample.boxes).sum(1) - stated).sum() < 0.1 * stated.sum()
    assert not sample.points[:, 4].any()


QUARTER_TURN = [0.5**0.5, 0, 0, 0.5**0.5]
FACING_FORWARD = [0.5, -0.5, 0.5, -0.5]


def write_nuscenes(root):
    """Two scenes of 21 sweeps. The vehicle drives along x at 10 m/s; its LiDAR is turned, and sees one fixed point."""
    tables = defaultdict(list)

    def add(table, token, **fields):
        tables[table].append({"token": token, **fields})

    add("category", "c", name="vehicle.bus.rigid")
    add("instance", "i", category_token="c")
    add("attribute", "a", name="vehicle.stopped")
    Image.new("RGB", (16, 9), (255, 0, 0)).save(root / "view.png")
    for channel in (nuscenes.LIDAR, *nuscenes.CAMERAS):
        add("sensor", channel, channel=channel)
        rotation = QUARTER_TURN if channel == nuscenes.LIDAR else FACING_FORWARD
        intrinsic = [[10, 0, 8], [0, 10, 4.5], [0, 0, 1]]
        add(
            "calibrated_sensor",
            channel,
            sensor_token=channel,
            translation=[1, 0, 2],
            rotation=rotation,
            camera_intrinsic=intrinsic,
        )
    for scene in ("scene-0061", "scene-0103"):
        add("scene", scene, name=scene)
        for sweep in range(21):
            token, x_m, is_key = f"{scene}-{sweep}", 100 + 0.5 * sweep, sweep % 10 == 0
            add("ego_pose", token, translation=[x_m, 50, 0], rotation=[1, 0, 0, 0])
            np.array([3, x_m + 1 - 130, -1, 7, sweep], np.float32).tofile(root / f"{token}.bin")
            capture = {
                "sample_token": token,
                "ego_pose_token": token,
                "is_key_frame": is_key,
                "timestamp": sweep * 50_000,
            }
            earlier = f"{scene}-{sweep - 1}" if sweep else ""
            add(
                "sample_data",
                token,
                **capture,
                calibrated_sensor_token=nuscenes.LIDAR,
                filename=f"{token}.bin",
                prev=earlier,
            )
            if is_key:
                add("sample", token, scene_token=scene, timestamp=sweep * 50_000)
                for camera in nuscenes.CAMERAS:
                    add("sample_data", token + camera, **capture, calibrated_sensor_token=camera, filename="view.png")
                links = {
                    side: f"{scene}-{to}" if 0 <= to <= 20 else ""
                    for side, to in (("prev", sweep - 10), ("next", sweep + 10))
                }
                box = {"translation": [120 + 0.1 * sweep, 50, 1.5], "size": [3, 11, 3], "rotation": [1, 0, 0, 0]}
                counts = {"num_lidar_pts": 5, "num_radar_pts": 0, "attribute_tokens": ["a"]}
                add("sample_annotation", token, sample_token=token, instance_token="i", **links, **box, **counts)
    (root / "v1.0-mini").mkdir()
    for name, rows in tables.items():
        (root / "v1.0-mini" / f"{name}.json").write_text(json.dumps(rows))


def test_nuscenes_folders(tmp_path):
    write_nuscenes(tmp_path)
    config = changed_config(CONFIGS["swan"], {"camera_size": (9, 16)}, "the test")
    training, held_out = (open_frames(config, tmp_path, count=None, seed=0, training=flag) for flag in (True, False))
    assert (len(training), training[0].token, len(training[0].points)) == (3, "scene-0061-0", 1)

    sample = held_out[2]
    assert sample.token == "scene-0103-20"
    np.testing.assert_allclose(sample.points, [[3, -19, -1, 7, 0.05 * lag] for lag in range(11)], atol=1e-4)
    np.testing.assert_array_equal(sample.rings, np.arange(20, 9, -1))
    np.testing.assert_allclose(sample.boxes, [[0, -11, -2, 11, 3, 3, -np.pi / 2, 0, -2]], atol=1e-4)
    assert (config.classes[sample.labels[0]], sample.attributes) == ("bus", ("vehicle.stopped",))
    np.testing.assert_allclose(sample.lidar2img[0] @ [3, -19, -1, 1], [8 * 19 - 30, 4.5 * 19 + 10, 19, 1], atol=1e-3)
    assert sample.images[0, 0, 0].tolist() == [0, 0, 255]


def test_a_folder_that_is_no_dataset(tmp_path):
    with pytest.raises(InputError, match="not a folder with an info"):
        open_frames(TINY, tmp_path, count=None, seed=0, training=False)
