"""Random transforms of (batch, channels, height, width) tensors with grey values in 0..255."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_SHIFT = 0.08  # the least translation range, as a fraction of half the image's side


def sample_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Return one uniform random value per image, with the shape (batch, 1, 1, 1)."""
    return images.new_empty(len(images), 1, 1, 1).uniform_(low, high)


def apply_random_affine(
    images: Tensor,
    max_degrees: float,
    scale_range: tuple[float, float],
    max_log_aspect: float = 0,
    mode: str = "bicubic",
) -> Tensor:
    """Rotate each image and crop a window whose side is a fraction in `scale_range`. All channels move together."""
    return warp_images(images, sample_affine_matrices(images, max_degrees, scale_range, max_log_aspect), mode)


def sample_affine_matrices(
    images: Tensor, max_degrees: float, scale_range: tuple[float, float], max_log_aspect: float
) -> Tensor:
    """Return one random (2, 3) matrix per image, for `warp_images`."""
    angle = sample_uniform(images, -math.radians(max_degrees), math.radians(max_degrees))
    scale = sample_uniform(images, *scale_range)
    aspect = sample_uniform(images, -max_log_aspect, max_log_aspect).exp()
    max_shift = (1 - scale).abs().clamp(min=_MIN_SHIFT)
    width = scale * aspect
    height = scale / aspect
    rows = [
        (width * angle.cos(), -height * angle.sin(), max_shift * sample_uniform(images, -1, 1)),
        (width * angle.sin(), height * angle.cos(), max_shift * sample_uniform(images, -1, 1)),
    ]
    return torch.cat([torch.cat(row, dim=3) for row in rows], dim=2)[:, 0]


def warp_images(images: Tensor, matrices: Tensor, mode: str = "bicubic", padding_mode: str = "zeros") -> Tensor:
    """Resample each image through its matrix, which maps output to input coordinates in -1..1."""
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode, padding_mode, align_corners=False)


def apply_intensity_jitter(images: Tensor, strength: float) -> Tensor:
    """Randomly change gamma, contrast and brightness. `strength` is the largest absolute log gamma."""
    values = (images.clamp(0, 255) / 255) ** sample_uniform(images, -strength, strength).exp()
    values = (values - 0.5) * sample_uniform(images, -strength / 2, strength / 2).exp() + 0.5
    values = values + sample_uniform(images, -strength / 5, strength / 5)
    return values.clamp(0, 1) * 255


def blur_images(images: Tensor, resolution_px: int) -> Tensor:
    """Downsample to a side of `resolution_px`, then upsample to the original size."""
    downsampled = F.interpolate(images, (resolution_px, resolution_px), mode="bilinear", antialias=True)
    return F.interpolate(downsampled, images.shape[2:], mode="bicubic")


def add_noise(images: Tensor, max_std: float) -> Tensor:
    """Add Gaussian noise with a standard deviation of up to `max_std` grey levels, and round to 8-bit values."""
    return (images + sample_uniform(images, 0, max_std) * torch.randn_like(images)).round().clamp(0, 255)


def select_randomly(probability: float, transformed: Tensor, images: Tensor) -> Tensor:
    """Take each image from `transformed` with `probability`, and from `images` otherwise."""
    return torch.where(sample_uniform(images, 0, 1) < probability, transformed, images)
