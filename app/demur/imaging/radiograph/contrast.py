"""Normalises the tone and sharpness of a radiograph, to undo the post-processing of its scanner or viewer."""

import cv2
import numpy as np
from numpy.typing import NDArray

FloatImage = NDArray[np.float32]

# Both are typical of the centre of NIH ChestX-ray14's training images at 320 px.
_TARGET_MEDIAN = 0.62
_BAND_MAGNITUDES = (2.3, 3.05, 4.8, 8.2, 16.0)  # grey levels, for each level of the Laplacian pyramid, finest first

_TAIL_FRACTION = 0.005
# How far black and white may lie outside the range of the image centre, in multiples of that range.
_BLACK_MARGIN = 1.5
_WHITE_MARGIN = 0.5
_MEDIAN_LIMITS = (0.1, 0.9)


def normalise_contrast(square: FloatImage) -> FloatImage:
    """Return unrounded grey values from 0 to 255, for an image of any range in which white is highest.

    Stretches the range, applies the gamma that maps the median to `_TARGET_MEDIAN`, and attenuates each frequency band
    that is stronger than typical. That undoes exposure, gamma and sharpening. Histogram matching would undo more
    curves, but the histogram's shape is itself a sign of disease.
    """
    black, _, white = _compute_quantiles(square)
    low, median, high = _compute_quantiles(_crop_centre(square))
    if high > low:  # padding and markers may lie far outside the anatomy's values
        black = max(black, low - _BLACK_MARGIN * (high - low))
        white = min(white, high + _WHITE_MARGIN * (high - low))
    span = max(white - black, 1e-12)
    gamma = float(np.log(_TARGET_MEDIAN) / np.log(np.clip((median - black) / span, *_MEDIAN_LIMITS)))
    toned = 255 * ((square - black) / span).clip(0, 1) ** gamma
    return _limit_bands(toned).clip(0, 255)


def _crop_centre(image: FloatImage) -> FloatImage:
    """Return the central two thirds of each axis, which hold little but anatomy."""
    rows, columns = (slice(side // 6, side - side // 6) for side in image.shape)
    return image[rows, columns]


def _compute_quantiles(image: FloatImage) -> list[float]:
    """Return the lower tail quantile, the median and the upper tail quantile."""
    values = np.sort(image[::2, ::2], axis=None)
    return [
        float(values[round(fraction * (len(values) - 1))]) for fraction in (_TAIL_FRACTION, 0.5, 1 - _TAIL_FRACTION)
    ]


def _limit_bands(image: FloatImage, level: int = 0) -> FloatImage:
    """Attenuate the Laplacian bands from `level` on. None is amplified, since that would turn noise into detail."""
    if level == len(_BAND_MAGNITUDES):
        return image
    size = image.shape[::-1]
    smaller = np.asarray(cv2.pyrDown(image), np.float32)
    band = image - cv2.pyrUp(smaller, dstsize=size)
    typical_magnitude = _BAND_MAGNITUDES[level]
    gain = typical_magnitude / max(typical_magnitude, float(np.abs(_crop_centre(band)).mean()))
    return np.asarray(cv2.pyrUp(_limit_bands(smaller, level + 1), dstsize=size) + gain * band, np.float32)
