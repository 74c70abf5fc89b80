"""The post-processing that X-ray devices, viewers and archives apply. It changes pixel values, not anatomy."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type GreyImage = NDArray[np.uint8]  # (rows, columns)


def apply_gamma(image: GreyImage, exponent: float) -> GreyImage:
    return _apply_curve(image, np.linspace(0, 1, 256) ** exponent)


def apply_tone_curve(image: GreyImage, slopes: NDArray[np.float64]) -> GreyImage:
    """Apply a smooth increasing curve from black to white, with the relative `slopes` at even intervals."""
    curve = np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(slopes)), slopes).cumsum()
    return _apply_curve(image, (curve - curve[0]) / (curve[-1] - curve[0]))


def apply_unsharp_mask(image: GreyImage, sigma_px: float, amount: float) -> GreyImage:
    """Sharpen `image`, or blur it if `amount` is negative."""
    return np.asarray(cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (0, 0), sigma_px), -amount, 0))


def apply_clahe(image: GreyImage, clip_limit: float, tiles: int) -> GreyImage:
    return np.asarray(cv2.createCLAHE(clip_limit, (tiles, tiles)).apply(image))


def apply_jpeg_compression(image: GreyImage, quality: int) -> GreyImage:
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))


def apply_random_processing(image: GreyImage, rng: Generator) -> GreyImage:
    """Apply a random subset of the operations. CLAHE is the most frequent, because preprocessing removes it least."""
    if rng.random() < 0.5:
        image = apply_gamma(image, np.exp(rng.uniform(-0.4, 0.4)))
        image = apply_tone_curve(image, np.exp(rng.uniform(-0.5, 0.5, 4)))
    if rng.random() < 0.75:
        image = apply_clahe(image, rng.uniform(1, 4), int(rng.integers(4, 13)))
    if rng.random() < 0.35:
        image = apply_unsharp_mask(image, np.exp(rng.uniform(-0.4, 1.8)), rng.uniform(-0.6, 2))
    if rng.random() < 0.2:
        noise = rng.normal(0, rng.uniform(0, 4), image.shape)
        image = np.rint(image + noise).clip(0, 255).astype(np.uint8)
    return apply_jpeg_compression(image, int(rng.integers(45, 95))) if rng.random() < 0.4 else image


def _apply_curve(image: GreyImage, curve: NDArray[np.float64]) -> GreyImage:
    """Map each grey level through `curve`, which has 256 values in 0..1."""
    return np.asarray(np.rint(255 * curve).astype(np.uint8)[image])
