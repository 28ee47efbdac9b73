"""The five sensor corruptions of MultiCorrupt (Beemelmanns et al., 2024) at severity 3, the one SWAN uses.

Lengths in pixels are given for nuScenes' images and scale with the image's width.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edgerun.errors import InputError
from edgerun.models.data.sample import Sample
from edgerun.plan import Array

NUSCENES_WIDTH = 1600
KEPT_RINGS = (1, 9, 17, 25)


def reduce_beams(sample: Sample, rng: np.random.Generator) -> Sample:
    if sample.rings is None:
        raise InputError("the condition 'beams' needs each point's ring, which this data does not have")
    kept = np.isin(sample.rings, KEPT_RINGS)
    return replace(sample, points=sample.points[kept], rings=sample.rings[kept])


def blur_lidar(sample: Sample, rng: np.random.Generator, shift_m: float = 0.13) -> Sample:
    lags, sweep = np.unique(sample.points[:, 4], return_inverse=True)
    jitter_m = rng.normal(0, np.array([0.15, 0.2, 0.12]) * shift_m, (len(sweep), 3)).clip(-3 * shift_m, 3 * shift_m)
    points = sample.points.copy()
    points[:, :3] += rng.normal(0, shift_m, (len(lags), 3))[sweep] + jitter_m
    return replace(sample, points=points)


def _blur(image: Array, rng: np.random.Generator) -> Array:
    height, width, _ = image.shape
    taps = np.arange(31)
    weights = np.exp(-(taps**2) / (2 * 13**2))
    angle = rng.uniform(-np.pi / 4, np.pi / 4)
    offsets = np.rint(np.outer(taps * width / NUSCENES_WIDTH, [np.sin(angle), np.cos(angle)])).astype(int)
    blurred = np.zeros_like(image)
    for offset in np.unique(offsets, axis=0):
        weight = float(weights[(offsets == offset).all(1)].sum() / weights.sum())
        rows, columns = np.arange(height) + offset[0], np.arange(width) + offset[1]
        blurred += weight * image.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    return blurred


def _darken(image: Array, rng: np.random.Generator) -> Array:
    dim = 0.3 * ((image - image.min()) / max(np.ptp(image), 1e-6)) ** 2
    noisy: Array = (rng.poisson(dim * 50) / 50).clip(0, 1) + 0.026 * rng.standard_normal(image.shape, np.float32)
    return noisy


def _plasma(size: int, rng: np.random.Generator) -> Array:
    """Three diamond-square maps from 0 to 1 that wrap around. `size` is a power of two."""
    grid, amplitude = np.zeros((3, 1, 1), np.float32), 1.0

    def mean_of_four(total: Array) -> Array:
        return total / 4 + amplitude * (2 * rng.random(total.shape, np.float32) - 1)

    while grid.shape[1] < size:
        across, down = grid + np.roll(grid, -1, 2), grid + np.roll(grid, -1, 1)
        centres = mean_of_four(across + np.roll(across, -1, 1))
        finer = grid.repeat(2, 1).repeat(2, 2)
        finer[:, 1::2, 1::2] = centres
        finer[:, 0::2, 1::2] = mean_of_four(across + centres + np.roll(centres, 1, 1))
        finer[:, 1::2, 0::2] = mean_of_four(down + centres + np.roll(centres, 1, 2))
        grid, amplitude = finer, amplitude / 1.7**2
    grid -= grid.min((1, 2), keepdims=True)
    maps: Array = grid / grid.max((1, 2), keepdims=True)
    return maps


def _fog(image: Array, rng: np.random.Generator) -> Array:
    height, width, _ = image.shape
    first, second, third = _plasma(1 << (max(height, width) - 1).bit_length(), rng)[:, :height, :width, None]
    peak = image.max()
    clouded = ((image + 4 * first * (1 - 0.8 * second) * (1 + 0.5 * third)) * peak / (peak + 4)).clip(0, 1)
    rows, columns = np.ogrid[:height, :width]
    outside = np.hypot(
        rows - rows.clip(0.65 * height, 0.99 * height), columns - columns.clip(0.1 * width, 0.85 * width)
    )
    depth = 2 * outside * NUSCENES_WIDTH / width * (1 + rng.random((height, width)) / 4) + 40
    fogged: Array = 0.5 + (clouded - 0.5) * np.exp(-0.002 * depth).astype(np.float32)[..., None]
    return fogged


Corruption = Callable[[Sample, np.random.Generator], Sample]


def _on_each_image(corrupt: Callable[[Array, np.random.Generator], Array]) -> Corruption:
    def apply(sample: Sample, rng: np.random.Generator) -> Sample:
        images = [corrupt(image.astype(np.float32) / 255, rng) for image in sample.images]
        return replace(sample, images=np.array([np.rint(image.clip(0, 1) * 255) for image in images], np.uint8))

    return apply


CONDITIONS: dict[str, Corruption] = {
    "clean": lambda sample, rng: sample,
    "beams": reduce_beams,
    "fog": _on_each_image(_fog),
    "dark": _on_each_image(_darken),
    "camera-blur": _on_each_image(_blur),
    "lidar-blur": blur_lidar,
}
