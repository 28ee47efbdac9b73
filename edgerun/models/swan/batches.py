"""Training batches: frames under a random condition, augmented and padded to one size."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from edgerun.models.boxes import encode_boxes
from edgerun.models.data.augment import Augmentation
from edgerun.models.data.corruptions import CONDITIONS
from edgerun.models.data.sample import Dataset, Sample
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.controller import CORRUPTION_LABELS
from edgerun.plan import Array

CACHE_BYTES = 3 << 30


class Batch(NamedTuple):
    images: Tensor  # (batch * views, height, width, 3)
    lidar2img: Tensor
    points: Tensor
    point_counts: Tensor
    labels: Tensor  # (batch, K), -1 for padding
    codes: Tensor  # (batch, K, 10)
    corruptions: Tensor  # (batch,) indices into CORRUPTION_LABELS


def in_range(rows: Array, config: SwanConfig) -> Array:
    """Which points or boxes lie over the model's grid."""
    x, y = rows[:, 0], rows[:, 1]
    (low_x, low_y, _), (high_x, high_y, _) = config.range_low_m, config.range_high_m
    inside: Array = (x >= low_x) & (x < high_x) & (y >= low_y) & (y < high_y)
    return inside


def collate(samples: list[Sample], conditions: list[str], config: SwanConfig) -> Batch:
    points = [torch.from_numpy(sample.points[in_range(sample.points, config)]) for sample in samples]
    labels = torch.full((len(samples), max(1, *(len(sample.boxes) for sample in samples))), -1)
    codes = torch.zeros(*labels.shape, 10)
    for row, sample in enumerate(samples):
        inside = in_range(sample.boxes, config)
        labels[row, : inside.sum()] = torch.from_numpy(sample.labels[inside])
        codes[row, : inside.sum()] = encode_boxes(torch.from_numpy(sample.boxes[inside]))
    return Batch(
        torch.from_numpy(np.concatenate([sample.images for sample in samples])),
        torch.from_numpy(np.stack([sample.lidar2img for sample in samples])),
        pad_sequence(points, batch_first=True),
        torch.tensor([len(cloud) for cloud in points]),
        labels,
        codes,
        torch.tensor([CORRUPTION_LABELS.index(condition) for condition in conditions]),
    )


class BatchSource:
    """If the whole dataset fits the cache, each frame keeps one condition and is corrupted only once."""

    def __init__(self, dataset: Dataset, config: SwanConfig, augmentation: Augmentation, batch_size: int) -> None:
        self.dataset, self.config, self.augmentation, self.batch_size = dataset, config, augmentation, batch_size
        first = dataset[0]
        self.conditions = [name for name in CONDITIONS if name != "beams" or first.rings is not None]
        fits = len(dataset) * (first.images.nbytes + first.points.nbytes) <= CACHE_BYTES
        # A few frames could not show every condition if each kept one.
        self.cache: dict[int, tuple[Sample, str]] | None = {} if fits and len(dataset) >= 1000 else None

    def __call__(self, rng: np.random.Generator) -> Batch:
        drawn = [self._frame(int(index), rng) for index in rng.integers(len(self.dataset), size=self.batch_size)]
        samples = [self.augmentation(sample, rng) for sample, _ in drawn]
        return collate(samples, [condition for _, condition in drawn], self.config)

    def _frame(self, index: int, rng: np.random.Generator) -> tuple[Sample, str]:
        if self.cache is None:
            return self._corrupted(index, rng)
        if index not in self.cache:
            self.cache[index] = self._corrupted(index, np.random.default_rng(index))
        return self.cache[index]

    def _corrupted(self, index: int, rng: np.random.Generator) -> tuple[Sample, str]:
        condition = self.conditions[rng.integers(len(self.conditions))]
        return CONDITIONS[condition](self.dataset[index], rng), condition
