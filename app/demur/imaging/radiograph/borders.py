"""Detects uniform borders and padding around a radiograph."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Crop = tuple[int, int, int, int]  # left, top, right, bottom in pixels; right and bottom are exclusive

_SEGMENT_COUNT = 32  # a line is evaluated by its segment means, which are robust to noise
_MAX_OUTLIER_SEGMENTS = 2  # segments that may contain a letter or a corner
# Fractions of the interquartile range at the centre of the image.
_UNIFORM_TOLERANCE = 0.04
_MIN_PADDING_STEP = 0.25
_NOISE_PEAK_SIGMAS = 3
_MAX_BLURRED_LINES = 8  # how far a JPEG block or downsampling blurs a border's edge
_MIN_CONTENT_FRACTION = 1 / 8  # of each side. Less is a mark on a blank image, not a radiograph in a border
_LINES_PER_PASS = 32
_MIN_PANEL_AREA = 0.05  # fraction of the image
_MIN_PANEL_CONTRAST = 0.05  # fraction of the grey range


def find_content_crop(values: NDArray[Any]) -> Crop:
    """Return the crop that remains when uniform lines are trimmed from all four sides.

    Exactly uniform lines are trimmed first, so the later steps give the same result with and without such a border.
    """
    rows, columns = values.shape
    crop = (0, 0, columns, rows)
    for trim in (_trim_uniform_lines, _trim_noisy_lines, _trim_blurred_edges):
        left, top, right, bottom = trim(values, crop)
        if right - left < _MIN_CONTENT_FRACTION * columns or bottom - top < _MIN_CONTENT_FRACTION * rows:
            break
        crop = left, top, right, bottom
    return crop


def apply_crop(values: NDArray[Any], crop: Crop) -> NDArray[Any]:
    """Return the view of `values` inside `crop`."""
    left, top, right, bottom = crop
    return values[top:bottom, left:right]


def has_panels(brightness: NDArray[np.float32]) -> bool:
    """Return whether two large areas each have exactly one grey value, as in a viewer's window.

    A radiograph has at most one such area, the air, apart from saturated white.
    """
    sample = brightness[:-1:4, :-1:4]
    right = brightness[:-1:4, 1::4]
    below = brightness[1::4, :-1:4]
    if sample.size == 0:
        return False
    is_flat = (sample == right) & (sample == below) & (sample < 0.9 * sample.max())
    greys, counts = np.unique(sample[is_flat], return_counts=True)
    large_greys = greys[counts >= _MIN_PANEL_AREA * sample.size]
    return len(large_greys) > 1 and float(np.ptp(large_greys)) > _MIN_PANEL_CONTRAST * float(np.ptp(sample))


def find_padding_mask(values: NDArray[Any], padding: tuple[float, float]) -> NDArray[np.bool_]:
    """Return a mask of the regions in the `padding` range that touch the image edge and end in a step.

    Dense anatomy can saturate at the same value, but with a gradual transition. If most transitions in the image are
    gradual, nothing is masked.
    """
    is_padding_value = (padding[0] <= values) & (values <= padding[1])
    if is_padding_value.all() or not is_padding_value.any():
        return is_padding_value
    label_count, labels = cv2.connectedComponents(is_padding_value.view(np.uint8))
    near, far = (cv2.dilate(labels.astype(np.float32), np.ones((side, side), np.uint8)) for side in (5, 7))
    is_outer_ring = (near == 0) & (far > 0)
    min_step = _MIN_PADDING_STEP * float(np.ptp(np.percentile(values[~is_padding_value][::7], (25, 75))))
    is_step = (values[is_outer_ring] < padding[0] - min_step) | (values[is_outer_ring] > padding[1] + min_step)
    votes = np.bincount(far[is_outer_ring].astype(np.intp), np.where(is_step, 1, -1), minlength=label_count)
    touches_edge = (
        np.bincount(np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]), minlength=label_count) > 0
    )
    return np.asarray((touches_edge & (votes > 0) & (votes.sum() > 0)).take(np.asarray(labels, np.intp)))


def _trim_uniform_lines(values: NDArray[Any], crop: Crop) -> Crop:
    return _trim_lines(values, crop, lambda lines: (lines == lines[:, :1]).all(axis=1))


def _trim_noisy_lines(values: NDArray[Any], crop: Crop) -> Crop:
    """Trim the lines that are uniform apart from noise or a letter."""
    image = apply_crop(values, crop)
    rows, columns = image.shape
    centre = image[rows // 4 : rows - rows // 4 : 3, columns // 4 : columns - columns // 4 : 3]
    tolerance = _UNIFORM_TOLERANCE * float(np.ptp(np.percentile(centre, (25, 75))))

    def is_border(lines: NDArray[Any]) -> NDArray[np.bool_]:
        # The residual white noise in a segment mean can up to double the tolerance.
        noise = _compute_row_medians(abs(np.diff(lines, axis=1, append=0))) * (_SEGMENT_COUNT / lines.shape[1]) ** 0.5
        return np.asarray(_measure_unevenness(lines) < (_NOISE_PEAK_SIGMAS * noise).clip(tolerance, 2 * tolerance))

    return _trim_lines(values, crop, is_border)


def _trim_blurred_edges(values: NDArray[Any], crop: Crop) -> Crop:
    """Trim the lines that mix border and content and are less than half content, as measured by their variation."""
    for side in range(4):
        lines = _get_lines_from_side(apply_crop(values, crop), side)
        unevenness = _measure_unevenness(lines[: min(_MAX_BLURRED_LINES, len(lines) // 32) + 1])
        crop = _shrink_crop(crop, side, int(np.argmax(unevenness >= unevenness[-1] / 2)))
    return crop


def _trim_lines(values: NDArray[Any], crop: Crop, is_border: Callable[[NDArray[Any]], NDArray[np.bool_]]) -> Crop:
    """Shrink `crop` on every side for as long as `is_border` holds for the outermost line."""
    previous_crop = None
    while crop != previous_crop:
        previous_crop = crop
        for side in range(4):
            if (lines := _get_lines_from_side(apply_crop(values, crop), side)[:_LINES_PER_PASS]).size:
                crop = _shrink_crop(crop, side, int(np.cumprod(is_border(lines)).sum()))
    return crop


def _get_lines_from_side(image: NDArray[Any], side: int) -> NDArray[Any]:
    """Return the lines parallel to `side`, an index into a `Crop`, from the outside in."""
    return (image.T, image, image.T[::-1], image[::-1])[side]


def _shrink_crop(crop: Crop, side: int, line_count: int) -> Crop:
    edges = list(crop)
    edges[side] += line_count if side < 2 else -line_count
    left, top, right, bottom = edges
    return left, top, right, bottom


def _measure_unevenness(lines: NDArray[Any]) -> NDArray[np.float32]:
    """Return for each line the largest deviation of a segment mean from their median, apart from the outliers."""
    means = cv2.resize(lines.astype(np.float32), (_SEGMENT_COUNT, len(lines)), interpolation=cv2.INTER_AREA)
    deviations = np.sort(abs(means - _compute_row_medians(means)[:, None]), axis=1)
    return np.asarray(deviations[:, -1 - _MAX_OUTLIER_SEGMENTS])


def _compute_row_medians(lines: NDArray[Any]) -> NDArray[Any]:
    """Return `np.median(lines, axis=1)`, in a third of its time."""
    ordered = np.sort(lines, axis=1)
    length = lines.shape[1]
    return np.asarray((ordered[:, (length - 1) // 2] + ordered[:, length // 2]) / 2)
