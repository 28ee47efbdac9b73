"""Several vehicles' views: simulated, and read from OPV2V's layout."""

import shutil

import numpy as np
import pytest
import yaml
from models.simo_helpers import write_opv2v
from models.swan_helpers import points_in_boxes

from edgerun.errors import InputError
from edgerun.models.data.fleet import SimulatedFleets, lidar2ego, shared_boxes
from edgerun.models.data.opv2v import Opv2v
from edgerun.models.data.pcd import read_pcd
from edgerun.models.data.sample import move_points
from edgerun.models.data.simulation import Rig

RIG = Rig(4, 16, 32, lidar_columns=120)


@pytest.fixture(scope="module")
def scene():
    return SimulatedFleets(RIG, 3, 1, seed=0, training=False)[0]


@pytest.fixture
def folder(scene, tmp_path):
    write_opv2v(tmp_path / "test", [scene])
    return tmp_path


def test_collaborators_see_what_is_hidden_from_the_ego():
    hidden = 0
    for scene in SimulatedFleets(RIG, 5, 12, seed=0, training=False):
        boxes = shared_boxes(scene)
        clouds = [move_points(view.points, move) for view, move in zip(scene, lidar2ego(scene), strict=True)]
        counts = np.array([points_in_boxes(cloud[cloud[:, 2] > -1.7], boxes, 0.1).sum(1) for cloud in clouds])
        assert (counts.sum(0) > 0).mean() > 0.8
        assert points_in_boxes(boxes[:, :3] + [0, 0, 0.5], boxes).sum() == len(boxes)
        assert not points_in_boxes(np.array([[0, 0, -1.0]]), boxes).any()
        hidden += (
            (counts[0] < 3) & (counts.max(0) > 20) & (np.hypot(boxes[:, 0], boxes[:, 1]) < RIG.lidar_reach_m - 3)
        ).sum()
    assert hidden > 0


def test_opv2v_gives_back_the_scene_that_was_written(scene, folder):
    (found,) = Opv2v(folder, 5, 70.0, training=False)
    expected = sorted(scene, key=lambda view: np.linalg.norm(view.lidar2global[:3, 3] - scene[0].lidar2global[:3, 3]))
    for view, written in zip(found, expected, strict=True):
        np.testing.assert_array_equal(view.images, written.images)
        np.testing.assert_allclose(view.lidar2img, written.lidar2img, atol=1e-3)
        np.testing.assert_allclose(view.lidar2global, written.lidar2global, atol=1e-4)
        np.testing.assert_allclose(view.points[:, :3], written.points[:, :3], atol=1e-4)
        np.testing.assert_allclose(view.points[:, 3], written.points[:, 3], atol=0.51)
        np.testing.assert_allclose(view.boxes[:, :7], written.boxes[:, :7], atol=1e-3)
    assert len(Opv2v(folder / "test", 2, 70.0, training=True)[0]) == 2
    assert len(Opv2v(folder, 5, 1.0, training=False)[0]) == 1


def test_opv2v_follows_carlas_angles_and_never_makes_a_roadside_unit_the_ego(folder):
    shutil.move(folder / "test/scenario_0/642", folder / "test/scenario_0/-1")
    path = folder / "test/scenario_0/640/000068.yaml"

    def axes(roll, yaw, pitch):
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"lidar_pose": [0, 0, 0, roll, yaw, pitch]}))
        (ego,) = Opv2v(folder, 1, 70.0, training=False)[0]
        assert ego.token == "scenario_0/640/000068"
        return ego.lidar2global[:3, :3].T.round(6).tolist()

    assert axes(0, 90, 0)[0] == [0, -1, 0]  # the nose turns right
    assert axes(0, 0, 90)[0] == [0, 0, 1]  # the nose rises
    assert axes(90, 0, 0)[1] == [0, 0, 1]  # the left side rises


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".yaml", lambda text: text.replace("lidar_pose", "pose"), "has no 'lidar_pose'"),
        (".yaml", lambda text: text.replace("- 16.0", "- wide"), "malformed field"),
        (".yaml", lambda text: "{" + text, "as YAML"),
        (".yaml", lambda text: "", "malformed field"),
        (".pcd", lambda text: text[: text.rindex("\n", 0, -1)], "but its header says"),
        (".pcd", lambda text: text.replace("ascii", "binary_compressed"), "save it as ascii or binary"),
        (".pcd", lambda text: "", "not a PCD file"),
    ],
)
def test_a_damaged_file_is_named(folder, suffix, change, message):
    path = folder / f"test/scenario_0/641/000068{suffix}"
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match=message) as caught:
        Opv2v(folder, 5, 70.0, training=False)[0]
    assert str(path) in str(caught.value)


def test_a_missing_split_is_not_replaced_by_another(folder):
    with pytest.raises(InputError, match="train holds no frames"):
        Opv2v(folder, 5, 70.0, training=True)


def test_binary_and_text_clouds_agree(tmp_path):
    points = np.array([[1, 2, 3, 0.5], [np.nan, 5, 6, 1]], np.float32)
    header = "# a comment\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS 2\nDATA {}\n"
    (tmp_path / "a.pcd").write_bytes(header.format("binary").encode() + points.tobytes())
    (tmp_path / "b.pcd").write_text(header.format("ascii") + "1 2 3 0.5\nnan 5 6 1\n", newline="\r\n")
    for name in ("a.pcd", "b.pcd"):
        np.testing.assert_array_equal(read_pcd(tmp_path / name), points)
