"""How alike the sensors' features are before and after fusion, by Procrustes distance."""

from collections.abc import Iterable
from itertools import combinations

import numpy as np
import torch
from scipy.spatial import procrustes
from torch import Tensor

from edgerun.models.data.sample import Sample
from edgerun.models.simo.model import Detector
from edgerun.models.simo.sources import model_points


def distance(first: Tensor, second: Tensor) -> float:
    """Of two maps as sets of cells: 0 if one is the other shifted, scaled and turned in feature space; 1 at most."""
    cells = [maps[0].flatten(1).T.double().numpy() for maps in (first, second)]
    # A sensor that saw nothing may give a map with no shape to compare.
    return float(procrustes(*cells)[2]) if all(np.ptp(each, axis=0).any() for each in cells) else 1.0


@torch.no_grad()
def procrustes_distances(detector: Detector, views: Iterable[Sample]) -> dict[str, dict[str, float]]:
    """Means over `views`. A sensor's features are its aligned map before fusion, and after it that map fused alone."""
    distances: dict[str, dict[str, list[float]]] = {"before": {}, "after": {}}
    for view in views:
        camera, lidar = detector.aligned_maps(*map(torch.tensor, (view.images, view.lidar2img, model_points(view))))
        fused = detector.fuse_sensors(camera, lidar)
        alone = detector.fuse_sensors(camera, None), detector.fuse_sensors(None, lidar)
        for when, sensors in (("before", (camera, lidar)), ("after", alone)):
            maps = dict(zip(("camera", "lidar", "fused"), (*sensors, fused), strict=True))
            for one, other in combinations(maps, 2):
                distances[when].setdefault(f"{one}-{other}", []).append(distance(maps[one], maps[other]))
    return {when: {pair: float(np.mean(each)) for pair, each in pairs.items()} for when, pairs in distances.items()}
