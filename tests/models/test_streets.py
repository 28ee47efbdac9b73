"""Simulated streets, and the corruptions and augmentations applied to any frame."""

from dataclasses import replace

import numpy as np
import pytest
from models.swan_helpers import points_in_boxes

from edgerun.errors import InputError
from edgerun.models.data.augment import Augmentation
from edgerun.models.data.corruptions import CONDITIONS
from edgerun.models.data.sample import move_boxes
from edgerun.models.data.simulation import MIN_POINTS_TO_LABEL, Rig, SimulatedStreets, observe
from edgerun.models.data.street import CAR, CLASSES, make_street

RIG = Rig(4, 80, 192)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def sample():
    return SimulatedStreets(RIG, CLASSES, 1, 0, training=False)[0]


def colours_at_points(sample):
    """The pixel that each point falls on, in the view that sees it; NaN if none does."""
    colours = np.full((len(sample.points), 3), np.nan)
    for image, matrix in zip(sample.images, sample.lidar2img, strict=True):
        u, v, depth = matrix[:3, :3] @ sample.points[:, :3].T + matrix[:3, 3:]
        u, v = u / depth.clip(1e-3), v / depth.clip(1e-3)
        seen = (depth > 0) & (u > 0) & (u < image.shape[1]) & (v > 0) & (v < image.shape[0])
        colours[seen] = image[v[seen].astype(int), u[seen].astype(int)]
    return colours


def test_a_seed_gives_the_same_frame_and_training_never_sees_it(sample):
    again, training = (SimulatedStreets(RIG, CLASSES, 1, 0, training=flag)[0] for flag in (False, True))
    np.testing.assert_array_equal(again.images, sample.images)
    np.testing.assert_array_equal(again.points, sample.points)
    assert (training.images != sample.images).mean() > 0.5


def test_lidar_cameras_and_labels_agree(rng):
    street = make_street(rng)
    red = np.where((street.kinds < len(CLASSES))[:, None], (0, 0, 0.9), 0.5)
    sample = observe(replace(street, colours=red), RIG, rng)
    inside = points_in_boxes(sample.points, sample.boxes, 0.08)
    assert len(sample.boxes) > 5
    assert inside.sum(1).min() >= MIN_POINTS_TO_LABEL
    colours = colours_at_points(sample)[inside.any(0) & (sample.points[:, 2] > -1.7)]
    blue, _, red = colours[~np.isnan(colours[:, 0])].T
    assert (red > blue + 20).mean() > 0.9


def test_another_vehicle_at_another_time_sees_the_same_street(rng):
    street = make_street(rng)
    sample = observe(street, RIG, rng, observer=np.flatnonzero(street.kinds == CAR)[1], time_s=0.7)
    seen = move_boxes(sample.boxes, sample.lidar2global)
    assert np.abs(seen[:, None, :6] - street.boxes(0.7)[:, :6]).max(2).min(1).max() < 1e-3


def test_earlier_sweeps_of_a_driven_vehicle_land_on_what_stands_still(rng):
    street = make_street(rng)
    parked = replace(street, speeds_m_s=0 * street.speeds_m_s)
    x, y, yaw = parked.boxes()[0, [0, 1, 6]]
    sample = observe(parked, replace(RIG, sweeps=4), rng, path=lambda time_s: (x + 8 * time_s, y, yaw + time_s))
    oldest = sample.points[np.isclose(sample.points[:, 4], 0.15) & (sample.points[:, 2] > -1.7)]
    assert len(oldest) > 500
    assert points_in_boxes(oldest, move_boxes(parked.boxes(), np.linalg.inv(sample.lidar2global)), 0.1).any(0).all()


@pytest.mark.parametrize("seed", range(6))
def test_augmentation_keeps_points_in_their_boxes_and_on_their_pixels(sample, seed):
    changed = Augmentation()(sample, np.random.default_rng(seed))
    assert np.abs(changed.points - sample.points).max() > 0.5
    before, after = (points_in_boxes(each.points, each.boxes) for each in (sample, changed))
    assert (before != after).sum() < 0.01 * before.sum()
    assert np.isclose(colours_at_points(changed), colours_at_points(sample), equal_nan=True).mean() > 0.95


@pytest.mark.parametrize("condition", ["fog", "dark", "camera-blur", "beams", "lidar-blur"])
def test_a_corruption_harms_one_sensor(sample, condition, rng):
    harmed = CONDITIONS[condition](sample, rng)
    on_lidar = condition in ("beams", "lidar-blur")
    assert np.array_equal(harmed.images, sample.images) == on_lidar
    assert np.array_equal(harmed.points, sample.points) != on_lidar
    assert (harmed.images.shape, harmed.images.dtype, harmed.points.dtype) == (sample.images.shape, "uint8", "float32")


def test_corruptions_have_their_published_strength(sample, rng):
    assert set(CONDITIONS["beams"](sample, rng).rings) == {1, 9, 17, 25}
    moves_m = np.array([CONDITIONS["lidar-blur"](sample, rng).points - sample.points for _ in range(100)])[..., :3]
    assert moves_m.mean(1).std() == pytest.approx(0.13, rel=0.15)
    assert moves_m.std(1).mean(0) == pytest.approx([0.15 * 0.13, 0.2 * 0.13, 0.12 * 0.13], rel=0.02)
    assert CONDITIONS["fog"](sample, rng).images.std() < 0.5 * sample.images.std()

    step = np.zeros((1, 40, 1600, 3), np.uint8)
    step[:, :, 800:] = 255
    assert CONDITIONS["dark"](replace(sample, images=step), rng).images[:, :, 800:].mean() == pytest.approx(76.5, abs=1)
    row = CONDITIONS["camera-blur"](replace(sample, images=step), rng).images[0, 20, :, 0]
    assert 18 <= ((row > 0) & (row < 255)).sum() <= 30


def test_beams_need_rings(sample, rng):
    with pytest.raises(InputError, match="ring"):
        CONDITIONS["beams"](replace(sample, rings=None), rng)
