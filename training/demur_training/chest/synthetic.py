"""Synthetic images made from valid chest radiographs: in-domain variations, and each fault that screening detects."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from demur.schemas.screening import ImageFault
from demur_training.augmentation import artefacts, frames, postprocessing
from demur_training.augmentation.postprocessing import GreyImage
from demur_training.chest.images import read_pixels

# With the members of `ImageFault`, these are the classes that screening separates.
VALID_CHEST = "whole"
NOT_CHEST = "other"

type ImageGenerator = Callable[[GreyImage, GreyImage, Generator], GreyImage]  # from a radiograph and a second one


def preprocess(image: GreyImage, size: int) -> GreyImage:
    """Return `image` at `size`, after the complete preprocessing that an uploaded file gets."""
    return read_pixels(cv2.imencode(".bmp", image)[1].tobytes(), size)


def reprocess(image: GreyImage, rng: Generator) -> GreyImage:
    """Apply random post-processing, loss of resolution and mirroring.

    Each axis loses resolution independently, so that no head learns a data set's image size or a crop's aspect ratio.
    """
    image = postprocessing.apply_random_processing(image, rng) if rng.random() < 0.4 else image
    if rng.random() < 0.4:
        smaller = [max(8, round(size * rng.uniform(0.33, 1))) for size in image.shape]
        small = cv2.resize(image, smaller, interpolation=cv2.INTER_AREA)
        image = np.asarray(cv2.resize(small, image.shape, interpolation=cv2.INTER_CUBIC))
    return image[:, ::-1].copy() if rng.random() < 0.3 else image


def simulate_site_variation(image: GreyImage, rng: Generator) -> GreyImage:
    """Return `image` as another hospital might send it: reprocessed, reframed, hazy or with burned-in text."""
    size = len(image)
    if rng.random() < 0.4:
        image = frames.apply_transform(frames.sample_haze(rng, size), image)
    zoom = rng.uniform(0.8, 1.13)
    width_scale = rng.uniform(0.85, 1.13)
    image = frames.apply_transform(
        frames.sample_affine(rng, size, rng.normal(0, 4), zoom, 0.04, width_scale), reprocess(image, rng)
    )
    for _ in range(rng.choice([0, 0, 2, 6])):
        artefacts.draw_text(image, rng.integers(0, size, 2).tolist(), 255, rng)
    return image


def simulate_bedside(image: GreyImage, rng: Generator) -> GreyImage:
    """Return `image` as a portable radiograph: in landscape format, with leads, noise and opaque lung bases.

    Each of these makes a complete chest resemble a cropped one.
    """
    size = len(image)
    pixels = _stretch_sides(image, rng).astype(np.float32)
    basal_opacity = np.linspace(-0.5, 1.6, size).clip(0, rng.uniform(0, 0.85))[:, None]
    pixels += basal_opacity * np.maximum(200 - pixels, 0) + _draw_leads(size, rng)
    pixels -= rng.uniform(0, 0.7) * (cv2.GaussianBlur(pixels, (0, 0), size / 12) - 150)
    pixels += rng.normal(0, rng.uniform(0, 14), pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8)


def simulate_acquisition(image: GreyImage, rng: Generator) -> GreyImage:
    """Reprocess `image`, after `simulate_bedside` in 30% of calls."""
    return reprocess(simulate_bedside(image, rng) if rng.random() < 0.3 else image, rng)


def generate_texture(size: int, rng: Generator) -> GreyImage:
    """Return a texture that may have bedside leads and noise, so that those alone do not indicate a chest."""
    grid_shape = (size ** rng.uniform(0.3, 1, 2)).astype(int)
    grain = cv2.resize(rng.random(grid_shape) ** rng.choice([1, 8]), (size, size), interpolation=cv2.INTER_CUBIC)
    image = (255 * grain).clip(0, 255).astype(np.uint8)
    image = frames.apply_transform(frames.sample_scene(rng, size), image) if rng.random() < 0.3 else image
    return simulate_bedside(image, rng) if rng.random() < 0.7 else image


def _stretch_sides(image: GreyImage, rng: Generator) -> GreyImage:
    """Stretch the soft tissue at both sides. Preprocessing would crop a plain border."""
    size = len(image)
    image = image[round(size * rng.uniform(0, 0.06)) : round(size * rng.uniform(0.92, 1))]
    left, middle, right = np.split(image, [size // 10, size - size // 10], axis=1)
    sides = [cv2.resize(margin, None, fx=rng.uniform(1, 3), fy=1) for margin in (left, right)]
    return np.asarray(cv2.resize(np.hstack([sides[0], middle, sides[1]]), (size, size), interpolation=cv2.INTER_AREA))


def _draw_leads(size: int, rng: Generator) -> NDArray[np.float32]:
    """Return the grey levels to add for a few thin, bright Bézier curves."""
    canvas = np.zeros((size, size), np.uint8)
    positions = np.linspace(0, 1, 40)[:, None]
    for _ in range(rng.integers(12)):
        start, control, end = size * rng.uniform(-0.2, 1.2, (3, 2))
        curve = (1 - positions) ** 2 * start + 2 * positions * (1 - positions) * control + positions**2 * end
        cv2.polylines(
            canvas, [curve.astype(np.int32)], False, rng.uniform(15, 70), int(rng.integers(1, 4)), cv2.LINE_AA
        )
    return canvas.astype(np.float32)


def _crop_window(
    image: GreyImage, rows: tuple[float, float], columns: tuple[float, float], rng: Generator
) -> GreyImage:
    """Crop to `rows` and `columns`, given as fractions of the image. The other edges are trimmed slightly at random."""
    trim = rng.uniform(0, 0.1, 4) * rng.integers(2)
    top, left = (round(len(image) * (edge or trim[index])) for index, edge in enumerate((rows[0], columns[0])))
    bottom, right = (
        round(len(image) * min(edge, 1 - trim[2 + index])) for index, edge in enumerate((rows[1], columns[1]))
    )
    return image[top:bottom, left:right]


def _crop_bases(image: GreyImage, other: GreyImage, rng: Generator) -> GreyImage:
    return _crop_window(image, (0, rng.uniform(0.45, 0.67)), (0, 1), rng)


def _crop_apices(image: GreyImage, other: GreyImage, rng: Generator) -> GreyImage:
    return _crop_window(image, (rng.uniform(0.3, 0.55), 1), (0, 1), rng)


def _crop_to_one_lung(image: GreyImage, other: GreyImage, rng: Generator) -> GreyImage:
    width = rng.uniform(0.44, 0.64)
    return _crop_window(image, (0, 1), (0, width) if rng.random() < 0.5 else (1 - width, 1), rng)


def _make_montage(image: GreyImage, other: GreyImage, rng: Generator) -> GreyImage:
    gap = int(len(image) * rng.choice([0, rng.uniform(0, 0.06)]))
    first, second = (np.pad(tile, gap, constant_values=rng.choice([0, 255])) for tile in (image, other))
    layouts = ([[first, second]], [[first, second]], [[first], [second]], [[first, second], [second, first]])
    return np.block(layouts[rng.integers(len(layouts))])


def _make_screenshot(image: GreyImage, other: GreyImage, rng: Generator) -> GreyImage:
    """Return a small radiograph on a cluttered background, where border cropping cannot find it."""
    size = len(image)
    screen = frames.apply_transform(frames.sample_scene(rng, size), image) // np.uint8(rng.integers(1, 5))
    width, height = (round(size * rng.uniform(*span)) for span in ((0.25, 0.55), (0.35, 0.85)))
    left = rng.integers(size - width)
    top = rng.integers(size - height)
    screen[top : top + height, left : left + width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    return screen


def _make_generator(*samplers: frames.TransformSampler) -> ImageGenerator:
    """Return a generator that applies a transform from one of `samplers`, chosen at random."""
    return lambda image, other, rng: frames.apply_transform(
        samplers[rng.integers(len(samplers))](rng, len(image)), image
    )


# Each class with its generator, repeated in proportion to its frequency.
FAULT_GENERATORS: tuple[tuple[str, ImageGenerator], ...] = (
    *[(ImageFault.BASES_CUT_OFF, _crop_bases)] * 5,
    *[(ImageFault.APICES_CUT_OFF, _crop_apices), (ImageFault.ONE_LUNG, _crop_to_one_lung)] * 3,
    *[
        (
            ImageFault.TURNED,
            _make_generator(
                frames.make_rotation_sampler(1),
                frames.make_rotation_sampler(2),
                frames.make_rotation_sampler(3),
                frames.sample_large_rotation,
            ),
        )
    ]
    * 2,
    *[(ImageFault.SEVERAL_RADIOGRAPHS, _make_montage), (ImageFault.INVERTED, _make_generator(frames.sample_inversion))]
    * 2,
    *[(ImageFault.SCREEN_PHOTOGRAPH, lambda image, other, rng: artefacts.simulate_screen_photograph(image, rng))] * 3,
    (NOT_CHEST, _make_screenshot),
    (NOT_CHEST, _make_generator(frames.sample_scene)),
    (NOT_CHEST, _make_generator(frames.sample_close_up, frames.sample_narrow_strip)),
    (NOT_CHEST, _make_generator(frames.sample_noise_image, frames.sample_blank_image, frames.sample_heavy_blur)),
)
VARIANT_GENERATOR: tuple[str, ImageGenerator] = (
    VALID_CHEST,
    lambda image, other, rng: simulate_site_variation(image, rng),
)
TEXTURE_GENERATOR: tuple[str, ImageGenerator] = (NOT_CHEST, lambda image, other, rng: generate_texture(len(image), rng))
