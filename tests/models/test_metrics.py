import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from edgerun.models.data.nuscenes_classes import CLASSES
from edgerun.models.data.sample import rigid, yaw_rotation
from edgerun.models.metrics import Objects, score_detections, submission_entries


def noisy_frames():
    rng = np.random.RandomState(0)  # the legacy generator's stream never changes
    truths, detections = [], []
    for _ in range(30):
        boxes = np.hstack([rng.uniform(-12, 12, (25, 3)), rng.uniform(0.5, 4, (25, 3)), rng.uniform(-3, 3, (25, 3))])
        labels = rng.randint(len(CLASSES), size=25)
        source = rng.randint(25, size=40)
        found = boxes[source] + rng.normal(size=(40, 9)) * [0.6, 0.6, 0.1, 0.1, 0.1, 0.1, 0.4, 0.5, 0.5]
        boxes[:3, 7:] = np.nan
        truths.append(Objects.of(CLASSES, boxes, labels))
        detections.append(Objects.of(CLASSES, found, labels[source], rng.uniform(size=40)))
    return truths, detections


def test_scores_equal_the_official_ones():
    """The figures are what nuscenes-devkit 1.2.0 gives for these frames."""
    scores = score_detections(*noisy_frames(), CLASSES)
    assert (scores.mean_ap, scores.nds) == pytest.approx((0.4061387, 0.5080321), abs=1e-6)


def test_the_truth_scores_one_and_nothing_scores_zero():
    truths, _ = noisy_frames()
    perfect = score_detections(truths, truths, CLASSES)
    assert (perfect.mean_ap, perfect.nds) == pytest.approx((1, 1))
    empty = score_detections(truths, [frame[np.zeros(25, bool)] for frame in truths], CLASSES)
    assert (empty.mean_ap, empty.nds) == (0, 0)


def test_a_submission_is_in_the_global_frame():
    detected = Objects.of(CLASSES, np.array([[10.0, 0, -1, 4, 2, 1.5, 0.25, 3, 0]]), np.array([0]), np.array([0.9]))
    (entry,) = submission_entries("t", detected, rigid(yaw_rotation(np.pi / 2), (100, 200, 2)), CLASSES)
    assert entry["translation"] == pytest.approx([100, 210, 1.75], abs=1e-5)
    assert entry["size"] == [2, 4, 1.5]
    assert entry["velocity"] == pytest.approx([0, 3], abs=1e-5)
    assert Rotation.from_quat(np.roll(entry["rotation"], -1)).as_euler("zyx")[0] == pytest.approx(np.pi / 2 + 0.25)
    assert (entry["detection_name"], entry["attribute_name"]) == ("car", "vehicle.moving")
