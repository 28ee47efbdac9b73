"""Fitting camera images to a network, and moving between pixels and LiDAR space."""

import torch
from torch import Tensor
from torch.nn import functional

from edgerun.nn import check

MEAN_BGR = (103.530, 116.280, 123.675)
STD_BGR = (57.375, 57.120, 58.395)


def scaled_height(camera_size: tuple[int, int], input_size: tuple[int, int]) -> int:
    return round(camera_size[0] * input_size[1] / camera_size[1])


def fit_images(images: Tensor, input_size: tuple[int, int]) -> Tensor:
    """uint8 (N, height, width, 3) as normalised (N, 3, *input_size): scaled to the width, then the bottom rows."""
    height = scaled_height((images.shape[1], images.shape[2]), input_size)
    scaled = functional.interpolate(images.float().permute(0, 3, 1, 2), (height, input_size[1]), mode="bilinear")
    mean, std = (scaled.new_tensor(values)[:, None, None] for values in (MEAN_BGR, STD_BGR))
    return (scaled[:, :, height - input_size[0] :] - mean) / std


def fit_calibration(lidar2img: Tensor, camera_size: tuple[int, int], input_size: tuple[int, int]) -> Tensor:
    """The (..., 3, 4) projections onto the images that `fit_images` gives."""
    height = scaled_height(camera_size, input_size)
    u, v, depth, _ = lidar2img.unbind(-2)
    v = v * (height / camera_size[0]) - depth * (height - input_size[0])
    return torch.stack([u * (input_size[1] / camera_size[1]), v, depth], -2)


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    # Not a matrix product, which mixed precision would round to a few pixels.
    return (matrix.unsqueeze(-3) * vectors.unsqueeze(-2)).sum(-1)


def project(projection: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Pixels (..., N, 2) and depths (..., N) of points (..., N, 3). A pixel means nothing at a negative depth."""
    scaled = _times(projection[..., :3], points) + projection[..., None, :, 3]
    return scaled[..., :2] / scaled[..., 2:].clamp(min=1e-2), scaled[..., 2]


def pixel_rays(projection: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The origin (..., 1, 3) and directions (..., N, 3) such that origin + depth * direction lands on each pixel."""
    # TensorRT has no matrix inverse, so this is the adjugate over the determinant.
    matrix = projection[..., :3]
    below, further = matrix.roll(-1, -2), matrix.roll(-2, -2)
    cofactors = below.roll(-1, -1) * further.roll(-2, -1) - below.roll(-2, -1) * further.roll(-1, -1)
    determinant = (matrix[..., :1, :] * cofactors[..., :1, :]).sum(-1, keepdim=True)
    check(determinant.abs() > 0, "lidar2img holds a matrix that is singular or not a number")
    inverse = cofactors.transpose(-1, -2) / determinant
    homogeneous = torch.cat([pixels, torch.ones_like(pixels[..., :1])], -1)
    return -_times(inverse, projection[..., None, :, 3]), _times(inverse, homogeneous)
