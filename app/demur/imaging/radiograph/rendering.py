"""Renders a whole radiograph for a reader: in its own aspect ratio, without cropping or sharpness normalisation."""

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from demur.imaging.dicom.dataset import get_numbers
from demur.imaging.radiograph.pixel_sources import PixelSource, subsample_grid
from demur.schemas.preprocessing import RadiographPreprocessing

_PIXEL_SIZE_KEYWORDS = ("PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio")  # each is height, then width
_MAX_PIXEL_ASPECT = 4  # a tag that gives a more extreme ratio is wrong
_TAIL_FRACTION = 0.0005
_SAMPLES_PER_SIDE = 256


class DisplayPreprocessing(RadiographPreprocessing):
    """Selects `render_for_display`, with `size` as the limit of the longer side. No model card declares it."""


def count_display_levels(shape: tuple[int, int], max_side_px: int) -> int:
    """Return how many times an image of `shape` can be halved while its longer side is at least `max_side_px`."""
    return max(0, (max(shape) // max_side_px).bit_length() - 1)


def render_for_display(
    source: PixelSource, brightness: NDArray[np.float32], hidden: NDArray[np.bool_] | None, max_side_px: int
) -> NDArray[np.uint8]:
    """Return 8-bit grey pixels that cover all of `source`, with a longer side of at most `max_side_px`.

    `brightness` is the windowed image at any resolution, and is modified. Its `hidden` pixels become black.
    """
    sample = subsample_grid(brightness, _SAMPLES_PER_SIDE)
    if hidden is not None and (is_visible := ~subsample_grid(hidden, _SAMPLES_PER_SIDE)).any():
        sample = sample[is_visible]
    # Markers and padding have the two extreme values, which may lie far outside the anatomy's.
    inner = sample[(sample > sample.min()) & (sample < sample.max())]
    black, white = np.quantile(inner, (_TAIL_FRACTION, 1 - _TAIL_FRACTION)) if inner.size else (0, 0)
    if white <= black:
        black = 0
        white = 1
    brightness -= black
    brightness *= 255 / (white - black)
    if hidden is not None:
        brightness[hidden] = 0
    grey = brightness.clip(0, 255, out=brightness).round(out=brightness).astype(np.uint8)
    extent = np.array([source.shape[1], source.shape[0] * get_pixel_aspect(source.dataset)])
    width, height = (extent * min(1, max_side_px / extent.max())).round().clip(min=1).astype(int).tolist()
    return np.asarray(cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def get_pixel_aspect(dataset: Dataset | None) -> float:
    """Return a pixel's height divided by its width, or 1 if no tag gives a plausible ratio."""
    if dataset is None:
        return 1
    for keyword in _PIXEL_SIZE_KEYWORDS:
        match get_numbers(dataset, keyword):
            case [height, width] if 0 < max(height, width) <= _MAX_PIXEL_ASPECT * min(height, width):
                return height / width
    return 1
