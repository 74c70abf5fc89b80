"""Random transforms of square NumPy images.

Each `sample_*` function draws its parameters once and returns a transform, so all frames of a clip change alike.
`size` is the image's side in pixels.
"""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type FrameTransform = Callable[[NDArray[Any]], NDArray[Any]]
type TransformSampler = Callable[[Generator, int], FrameTransform]


def apply_transform(transform: FrameTransform, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Apply `transform` to a (size, size) image, or to every frame of a (frames, size, size) clip."""
    frames = image.reshape(-1, *image.shape[-2:])
    transformed = np.stack([transform(frame) for frame in frames])
    return transformed.clip(0, 255).astype(np.uint8).reshape(image.shape)


def sample_affine(
    rng: Generator, size: int, degrees: float, zoom: float, max_shift: float, width_scale: float = 1
) -> FrameTransform:
    """Return a rotation and zoom with a random border value and a random shift of up to `max_shift * size`."""
    matrix = np.asarray(cv2.getRotationMatrix2D((size / 2, size / 2), degrees, zoom), np.float64)
    matrix[0] = matrix[0] * width_scale + (0, 0, size / 2 * (1 - width_scale))
    matrix[:, 2] += rng.uniform(-max_shift, max_shift, 2) * size
    border_value = float(rng.choice([0, 0, 128, 255]))
    return lambda frame: cv2.warpAffine(frame, matrix, (size, size), borderValue=(border_value,))


def sample_site_variation(rng: Generator, size: int) -> FrameTransform:
    """Return an in-domain change of framing, gamma, sharpness, noise and haze, as between two hospitals."""
    reframe = sample_affine(rng, size, rng.uniform(-12, 12), rng.uniform(0.75, 1.35), 0.09, rng.uniform(0.8, 1.25))
    gamma = np.exp(rng.uniform(-0.7, 0.7))
    sharpening = rng.uniform(-0.4, 2)
    sigma_px = size * rng.uniform(0.004, 0.08)
    noise = rng.normal(0, rng.uniform(0, 6), (size, size))
    add_haze = sample_haze(rng, size, probability=0.5)

    def transform(frame: NDArray[Any]) -> NDArray[Any]:
        hazy = add_haze(255 * (frame / 255) ** gamma).astype(np.float32)
        high_pass = hazy - cv2.GaussianBlur(hazy, (0, 0), sigma_px)
        return reframe(hazy + sharpening * high_pass + noise)

    return transform


def sample_haze(rng: Generator, size: int, probability: float = 1) -> FrameTransform:
    """Return a transform that, with `probability`, brightens dark regions in patches, as lung disease does."""
    grid_size = int(rng.integers(3, 12))
    opacity = cv2.resize(rng.uniform(0, 1, (grid_size, grid_size)), (size, size), interpolation=cv2.INTER_CUBIC)
    opacity = (opacity * rng.uniform(0.3, 0.9) * (rng.random() < probability)).clip(0, 0.9)
    return lambda frame: frame + opacity * np.maximum(200.0 - frame, 0)


def make_rotation_sampler(quarter_turns: int) -> TransformSampler:
    """Return a sampler of the fixed rotation by `quarter_turns` times 90 degrees."""
    return lambda rng, size: lambda frame: np.rot90(frame, quarter_turns)


def sample_inversion(rng: Generator, size: int) -> FrameTransform:
    return lambda frame: 255 - frame


def sample_large_rotation(rng: Generator, size: int) -> FrameTransform:
    return sample_affine(rng, size, rng.uniform(50, 310), rng.uniform(1, 1.4), 0.05)


def sample_close_up(rng: Generator, size: int) -> FrameTransform:
    return sample_affine(rng, size, float(rng.choice([0, 90, 180])), rng.uniform(2.5, 5), 0.7)


def sample_narrow_strip(rng: Generator, size: int) -> FrameTransform:
    """Return a close-up compressed into a strip between wide borders, which resembles a radiograph of a limb."""
    zoom = sample_close_up(rng, size)
    compress = sample_affine(rng, size, 0, 1, 0.05, rng.uniform(0.2, 0.45))
    return lambda frame: compress(zoom(frame))


def sample_heavy_blur(rng: Generator, size: int) -> FrameTransform:
    sigma_px = size * rng.uniform(0.04, 0.2)
    return lambda frame: cv2.GaussianBlur(frame, (0, 0), sigma_px)


def sample_noise_image(rng: Generator, size: int) -> FrameTransform:
    """Return a transform that replaces each frame with noise of a random grain size."""
    grid_size = int(size ** rng.choice([rng.uniform(0.25, 1), 1]))
    grid_shape = (grid_size, grid_size)
    return lambda frame: cv2.resize(rng.uniform(0, 255, grid_shape), (size, size), interpolation=cv2.INTER_CUBIC)


def sample_blank_image(rng: Generator, size: int) -> FrameTransform:
    """Return a transform that replaces each frame with a constant or a linear gradient."""
    level = rng.choice([0, rng.uniform(0, 255)])
    slope = rng.choice([0, 255]) * rng.normal(size=2) / size
    return lambda frame: level + np.tensordot(slope, np.indices((size, size)), 1)


def sample_scene(rng: Generator, size: int) -> FrameTransform:
    """Return a transform that replaces each frame with overlapping polygons, which have a photograph's statistics."""
    scene = np.zeros((size, size), np.float32)
    radii = np.sort(size * rng.uniform(0.1, 1, rng.integers(5, 300)) ** 4)[::-1]
    for radius in radii:
        corners = rng.uniform(0, size, 2) + rng.uniform(-radius, radius, (rng.integers(3, 8), 2))
        cv2.fillConvexPoly(scene, cv2.convexHull(corners.astype(np.int32)), rng.uniform(0, 255))
    make_noise = sample_noise_image(rng, size)
    return lambda frame: 0.75 * cv2.GaussianBlur(scene, (0, 0), 0.7) + 0.25 * make_noise(frame)
