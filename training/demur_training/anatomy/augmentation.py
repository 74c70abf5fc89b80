"""Training samples: a radiograph and its masks, warped, cropped, opacified and covered at random."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from demur.tasks.chest.anatomy import HIDDEN_PARTS, INPUT_SIZE
from demur_training.anatomy.data import MaskedImage

Array = NDArray[Any]

_AXIS = (np.arange(INPUT_SIZE, dtype=np.float32) + 0.5) / INPUT_SIZE
_X = _AXIS[None, :]
_Y = _AXIS[:, None]
_CROP_LIMITS = np.array([0.36, 0.36, 0.28, 0.45])  # left, right, top, bottom, as fractions of the image
_CUT_RAMP = (0.02, 0.18)  # the fractions of a lung part outside the image at which its target is 0 and 1
_COVERED_RAMP = (0.02, 0.14)


class TrainingSample(NamedTuple):
    pixels: Array  # (128, 128), from 0 to 255
    masks: Array  # (3, 128, 128), from 0 to 1
    mask_weights: Array  # (3,)
    hidden: Array  # (12,) targets from 0 to 1, NaN where unknown


def augment_sample(source: MaskedImage, rng: Generator) -> TrainingSample:
    """Return a random variant of `source`, with targets for the lung parts that it cuts off or covers."""
    image: Array = source.pixels
    masks: Array = source.masks
    if rng.random() < 0.12:  # dextrocardia, or a mirrored image
        image = cv2.flip(image, 1)
        masks = cv2.flip(masks, 1)[..., [1, 0, 2]]
    pixels, masks, cut = _warp_sample(image, masks, rng)
    pixels = _add_opacities(pixels, masks, rng)
    pixels, covered = _add_cover(_apply_random_processing(pixels, rng), masks, rng)
    pixels = _apply_random_window(pixels, rng)
    hidden = np.concatenate([cut, covered]).astype(np.float32)
    return TrainingSample(pixels, masks.transpose(2, 0, 1) / np.float32(255), source.mask_weights, hidden)


def join_samples(first: TrainingSample, second: TrainingSample) -> TrainingSample:
    """Place two samples side by side, so that the network learns to segment both chests."""

    def join_arrays(left: Array, right: Array) -> Array:
        joined = np.concatenate([left, right], -1)
        return np.asarray((joined[..., ::2] + joined[..., 1::2]) / 2)

    return TrainingSample(
        join_arrays(first.pixels, second.pixels),
        join_arrays(first.masks, second.masks),
        np.minimum(first.mask_weights, second.mask_weights),
        np.full(len(HIDDEN_PARTS), np.nan, np.float32),
    )


def split_lungs(masks: Array) -> NDArray[np.bool_]:
    """Return (6, 128, 128) masks: the apex, lateral wall and base of each lung, in the order of `HIDDEN_PARTS`."""
    parts = []
    for side in (0, 1):
        lung = masks[..., side] > 127
        left, top, width, height = np.array(cv2.boundingRect(lung.astype(np.uint8))) / INPUT_SIZE
        lateral = (left + 0.25 * width > _X) if side == 0 else (left + 0.75 * width < _X)
        parts += [lung & (top + 0.2 * height > _Y), lung & lateral, lung & (top + 0.75 * height < _Y)]
    return np.stack(parts)


def _compute_targets(parts: Array, affected: Array, ramp: tuple[float, float]) -> Array:
    fractions = np.count_nonzero(parts & affected, axis=(1, 2)) / np.count_nonzero(parts, axis=(1, 2)).clip(1)
    return np.asarray(np.interp(fractions, ramp, (0, 1)))


def _draw_field(rng: Generator, cell_count: int, size: int = INPUT_SIZE) -> Array:
    noise = rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC)


def _warp_sample(image: Array, masks: Array, rng: Generator) -> tuple[Array, Array, Array]:
    """Crop or pad, rotate and deform. Return pixels from 0 to 1, masks, and the targets for parts cut off."""
    margins = rng.uniform(-0.11, 0.04, 4) * (rng.random() < 0.8)
    margins += (rng.random(4) < 0.11) * rng.random(4) * _CROP_LIMITS
    left, right, top, bottom = margins.tolist()
    angle = rng.uniform(-0.45, 0.45) if rng.random() < 0.06 else rng.normal(0, 0.05)
    cosine = float(np.cos(angle))
    sine = float(np.sin(angle))
    x = (_X - 0.5) * (1 - left - right)
    y = (_Y - 0.5) * (1 - top - bottom)
    strength = rng.uniform(0, 0.026)
    source_x, source_y = (
        linear + 0.5 + shift / 2 + strength * (_draw_field(rng, 4) + 0.35 * _draw_field(rng, 8))
        for linear, shift in ((cosine * x - sine * y, left - right), (sine * x + cosine * y, top - bottom))
    )
    # Widens or narrows the heart against the lungs, to cover the range of cardiothoracic ratios.
    moments = cv2.moments(np.ascontiguousarray(masks[..., 2]))
    centre_x, centre_y = (
        (moments["m10"] / moments["m00"] / INPUT_SIZE, moments["m01"] / moments["m00"] / INPUT_SIZE)
        if moments["m00"]
        else (0.53, 0.62)
    )
    offset_x = source_x - centre_x
    offset_y = source_y - centre_y
    source_x -= (
        rng.uniform(-0.15, 0.45) * (rng.random() < 0.5) * offset_x * np.exp(-14 * offset_x**2 - 12 * offset_y**2)
    )

    coordinates = np.dstack([source_x, source_y])
    size = len(image)
    border = cv2.BORDER_REPLICATE if rng.random() < 0.5 else cv2.BORDER_CONSTANT
    fine = cv2.resize(coordinates * size - 0.5, (size, size))
    pixels = cv2.remap(image, fine[..., 0], fine[..., 1], cv2.INTER_LINEAR, borderMode=border)
    pixels = cv2.resize(pixels, (INPUT_SIZE, INPUT_SIZE), interpolation=cv2.INTER_AREA) / np.float32(255)
    coarse = coordinates * INPUT_SIZE - 0.5
    warped_masks = cv2.remap(np.ascontiguousarray(masks), coarse[..., 0], coarse[..., 1], cv2.INTER_LINEAR)

    in_view = np.zeros((INPUT_SIZE, INPUT_SIZE), np.uint8)
    outline = np.concatenate([coarse[0, ::8], coarse[::8, -1], coarse[-1, ::-8], coarse[::-8, 0]])
    cv2.fillPoly(in_view, [outline.round().astype(np.int32)], (1,))
    parts = split_lungs(masks)
    cut = _compute_targets(parts, in_view == 0, _CUT_RAMP)
    at_edge = parts[:, [0, -1]].any((1, 2)) | parts[:, :, [0, -1]].any((1, 2))  # the source may itself be cut
    return pixels, warped_masks, np.where(at_edge & (cut < 1), np.nan, cut)


def _add_opacities(pixels: Array, masks: Array, rng: Generator) -> Array:
    """Simulate consolidation and effusion, up to a white lung. The masks and the hidden targets stay as they are."""
    opacity = np.zeros_like(pixels)
    if rng.random() < 0.3:
        opacity += (0.5 * _draw_field(rng, int(rng.integers(4, 10))) + rng.uniform(-0.2, 0.6)).clip(0, 1)
        opacity *= rng.uniform(0.3, 0.9)
    side_weights = np.ones(2, np.float32)
    if rng.random() < 0.15:
        level = (_Y - rng.uniform(0.05, 0.75) + 0.3 * abs(_X - 0.5)) * rng.uniform(3, 15)
        opacity = np.maximum(opacity, (0.5 + 0.5 * np.tanh(level)) * rng.uniform(0.6, 1))
        side_weights[rng.integers(2)] = rng.random() < 0.25
    if not opacity.any() or not masks.any():
        return pixels
    lungs = cv2.dilate(masks[..., :2] @ side_weights / 255, np.ones((5, 5), np.uint8))
    soft_tissue = float(np.quantile(pixels[40:100:2, 52:76:2], 0.7)) * rng.uniform(0.88, 1.02)
    return np.asarray(pixels + opacity * cv2.blur(lungs, (5, 5)) * (soft_tissue - pixels).clip(0), np.float32)


def _apply_random_processing(pixels: Array, rng: Generator) -> Array:
    """Vary local contrast, sharpness, shading and noise, as detectors and their post-processing do."""
    pixels = pixels + rng.uniform(-0.4, 0.5) * (rng.random() < 0.6) * (pixels - cv2.blur(pixels, (21, 21)))
    pixels += rng.uniform(-0.7, 0.7) * (pixels - cv2.blur(pixels, (3, 3))) + rng.uniform(0, 0.05) * _draw_field(rng, 3)
    return np.asarray(pixels + rng.uniform(0, 0.015) * rng.standard_normal(pixels.shape, np.float32), np.float32)


def _add_cover(pixels: Array, masks: Array, rng: Generator) -> tuple[Array, Array]:
    """Draw a uniform rectangle or ellipse on some samples. Return the pixels and the targets for covered parts."""
    if rng.random() > 0.3:
        return pixels, np.zeros(len(HIDDEN_PARTS) // 2)
    distance_x = abs(_X - rng.random()) / rng.uniform(0.03, 0.32)
    distance_y = abs(_Y - rng.random()) / rng.uniform(0.03, 0.25)
    cover = (np.maximum(distance_x, distance_y) if rng.random() < 0.85 else np.hypot(distance_x, distance_y)) < 1
    grey = rng.choice([0, 1, rng.random()], p=[0.5, 0.3, 0.2])
    pixels = np.where(cover, np.float32(grey), pixels)
    # The pleura lies just outside a lung's mask, and the posterior recess below it.
    parts = np.stack([cv2.dilate(part.view(np.uint8), np.ones((7, 7), np.uint8)) > 0 for part in split_lungs(masks)])
    parts[2::3, 4:] |= parts[2::3, :-4].copy()
    return pixels, _compute_targets(parts, cover, _COVERED_RAMP)


def _apply_random_window(pixels: Array, rng: Generator) -> Array:
    """Return grey values from 0 to 255 with a random gamma and contrast, around the service's own normalisation."""
    pixels = pixels.clip(0, 1)
    centre_median = np.median(pixels[22:106:3, 22:106:3]).clip(0.1, 0.9)
    pixels **= float(np.log(rng.uniform(0.5, 0.72)) / np.log(centre_median))
    return np.asarray(255 * ((pixels - 0.62) * rng.uniform(0.75, 1.2) + 0.62).clip(0, 1), np.float32)
