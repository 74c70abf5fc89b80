"""Artefacts that people add to a radiograph: drawn annotations, and the defects of a photograph of a screen."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from demur_training.augmentation.postprocessing import GreyImage

_GLARE_PROBABILITY = 0.75
_MOIRE_PROBABILITY = 0.55
_KEYSTONE_PROBABILITY = 0.55


def draw_annotations(image: GreyImage, rng: Generator) -> GreyImage:
    """Return a copy of the square `image` with one to three rings, arrows, boxes, lines or strings."""
    image = image.copy()
    size = len(image)
    grey = int(rng.choice([255, 255, 255, 0, rng.integers(60, 255)]))
    thickness = max(1, round(size * rng.uniform(0.002, 0.011)))
    for _ in range(rng.integers(1, 4)):
        centre = size * rng.uniform(0.15, 0.85, 2)
        radius = size * rng.uniform(0.025, 0.14)
        shape = str(rng.choice(["ring", "ring_and_arrow", "arrow", "box", "line", "text"]))
        if "ring" in shape:
            axes = _to_point(radius * np.array([1, rng.choice([1, rng.uniform(0.6, 1.4)])]))
            cv2.ellipse(image, _to_point(centre), axes, 0, 0, 360, grey, thickness, cv2.LINE_AA)
        if "arrow" in shape:
            angle = rng.uniform(0, 2 * np.pi)
            direction = np.array([np.cos(angle), np.sin(angle)])
            tip = centre + radius * direction
            tail = tip + size * rng.uniform(0.05, 0.22) * direction
            cv2.arrowedLine(image, _to_point(tail), _to_point(tip), grey, thickness, cv2.LINE_AA, tipLength=0.3)
        if shape == "box":
            corner = centre + radius * rng.uniform(0.6, 1.4, 2)
            cv2.rectangle(image, _to_point(centre - radius), _to_point(corner), grey, thickness)
        if shape == "line":
            end = size * rng.uniform(0.1, 0.9, 2)
            cv2.line(image, _to_point(centre), _to_point(end), grey, min(thickness, 2), cv2.LINE_AA)
        if shape == "text":
            draw_text(image, _to_point(centre), grey, rng)
    return image


def draw_text(image: GreyImage, origin: list[int], grey: int, rng: Generator) -> None:
    """Draw a random string of digits and capital letters on `image`, in place."""
    text = "".join(map(chr, rng.integers(48, 91, rng.integers(1, 12))))
    cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, len(image) * rng.uniform(0.0007, 0.002), grey)


def simulate_screen_photograph(image: GreyImage, rng: Generator) -> GreyImage:
    """Return the square `image` with glare, moire or both, and often with keystone distortion and a raised black."""
    pixels = image.astype(np.float64)
    if rng.random() < 0.6:
        pixels = pixels * rng.uniform(0.6, 1) + rng.uniform(0, 45)
    has_moire = rng.random() < _MOIRE_PROBABILITY
    if rng.random() < _GLARE_PROBABILITY or not has_moire:
        for _ in range(rng.choice([1, 1, 2])):
            pixels = _add_glare(pixels, rng)
    if has_moire:
        pixels = _add_moire(pixels, rng)
    photograph = pixels.clip(0, 255).astype(np.uint8)
    return _apply_keystone(photograph, rng) if rng.random() < _KEYSTONE_PROBABILITY else photograph


def _to_point(coordinates: NDArray[np.float64]) -> list[int]:
    return [round(value) for value in coordinates]


def _add_glare(pixels: NDArray[np.float64], rng: Generator) -> NDArray[np.float64]:
    """Brighten an elliptical spot, additively or by blending with white."""
    y, x = np.indices(pixels.shape) / len(pixels)
    width = rng.uniform(0.06, 0.22)
    height = width * np.exp(rng.uniform(-0.5, 0.5))
    squared_distance = ((x - rng.uniform(0.18, 0.82)) / width) ** 2 + ((y - rng.uniform(0.2, 0.72)) / height) ** 2
    spot = np.exp(-0.5 * squared_distance ** rng.choice([1, 1, 2]))
    gain = rng.uniform(45, 150) if rng.random() < 0.6 else rng.uniform(0.35, 0.85) * (255 - pixels)
    return np.asarray(pixels + gain * spot)


def _add_moire(pixels: NDArray[np.float64], rng: Generator) -> NDArray[np.float64]:
    """Add slightly curved stripes, with 18 to 100 periods across the image."""
    y, x = np.indices(pixels.shape) / len(pixels)
    angle = rng.uniform(0, np.pi)
    position = x * np.cos(angle) + y * np.sin(angle) + rng.uniform(-0.15, 0.15) * x * y
    stripes = rng.uniform(4, 16) * np.sin(2 * np.pi * rng.uniform(18, 100) * position)
    return np.asarray(pixels + stripes * (pixels / 140 if rng.random() < 0.5 else 1))


def _apply_keystone(image: GreyImage, rng: Generator) -> GreyImage:
    """Move each corner inwards by up to a tenth of the side, on a dark background."""
    size = len(image)
    corners = size * np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
    moved_corners = corners + np.sign(size / 2 - corners) * size * rng.uniform(0, 0.1, (4, 2))
    matrix = cv2.getPerspectiveTransform(corners, moved_corners.astype(np.float32))
    return np.asarray(cv2.warpPerspective(image, matrix, (size, size), borderValue=(rng.uniform(0, 50),)))
