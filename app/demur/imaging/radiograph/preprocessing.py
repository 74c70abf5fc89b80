"""Preprocesses a radiograph to the input of a chest network."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.imaging.dicom.header import ImageHeader
from demur.imaging.radiograph.borders import Crop, apply_crop, find_content_crop, has_panels
from demur.imaging.radiograph.contrast import normalise_contrast
from demur.imaging.radiograph.downsampling import RINGING_PX, count_downsampling_levels
from demur.imaging.radiograph.pixel_sources import PixelSource, subsample_grid
from demur.imaging.radiograph.published import preprocess_published_radiograph
from demur.imaging.radiograph.rendering import (
    DisplayPreprocessing,
    count_display_levels,
    get_pixel_aspect,
    render_for_display,
)
from demur.schemas.preprocessing import RadiographMethod, RadiographPreprocessing

_MAX_HIDDEN_FRACTION = 0.95  # tags that hide more than this are wrong
_MIN_COARSE_CONTRAST = 12  # grey levels: a third of the minimum among 2,000 NIH radiographs
_MIN_HALVING_RATIO = 5  # of the shorter side to the network's size


@dataclass(frozen=True)
class PreprocessedRadiograph:
    pixels: NDArray[Any]  # grey values from 0 to 255; (size, size) unless it is for display
    box: tuple[float, float, float, float] = (0, 0, 1, 1)  # left, top, right, bottom, as fractions of the whole image
    has_panels: bool = False  # it has flat panels, as a viewer's window does, that cropping did not remove
    is_featureless: bool = False  # a texture or a blank image, without the large shapes of a body


@dataclass(frozen=True)
class Radiograph:
    preprocessed: dict[RadiographPreprocessing, PreprocessedRadiograph]
    shape: tuple[int, int]  # rows and columns as stored
    is_coloured: bool
    header: ImageHeader
    pixel_aspect: float  # a stored pixel's height over its width

    @property
    def pixels(self) -> NDArray[Any]:
        """The pixels for the first preprocessing configuration."""
        return next(iter(self.preprocessed.values())).pixels


def preprocess_radiograph(
    source: PixelSource, configs: list[RadiographPreprocessing], header: ImageHeader
) -> Radiograph:
    """Preprocess `source` once for each distinct configuration."""
    prepared = {config: _preprocess_with_config(source, config) for config in dict.fromkeys(configs)}
    return Radiograph(prepared, source.shape, source.is_coloured, header, get_pixel_aspect(source.dataset))


def _preprocess_with_config(source: PixelSource, config: RadiographPreprocessing) -> PreprocessedRadiograph:
    if isinstance(config, DisplayPreprocessing):
        brightness, hidden = _downsample_and_window(source, count_display_levels(source.shape, config.size))
        return PreprocessedRadiograph(render_for_display(source, brightness, hidden, config.size))
    match config.method:
        case RadiographMethod.DEMUR_1:
            return PreprocessedRadiograph(_preprocess_demur_1(source.render(), config.size))
        case RadiographMethod.DEMUR_2:
            return _preprocess_demur_2(source, config.size)
        case _:
            return PreprocessedRadiograph(*preprocess_published_radiograph(source, config))


def _preprocess_demur_2(source: PixelSource, size: int) -> PreprocessedRadiograph:
    """Downsample, window, crop, resize to `size` x `size` and normalise the contrast."""
    for level_count in range(count_downsampling_levels(source.shape, size), -1, -1):
        brightness, hidden = _downsample_and_window(source, level_count)
        crop = _find_crop(brightness, hidden)  # in display values, whatever the stored values are
        if min(apply_crop(brightness, crop).shape) >= size:
            break
    left, top, right, bottom = (np.array(crop) / (brightness.shape[::-1] * 2)).tolist()
    margin = RINGING_PX if level_count else 0
    brightness = apply_crop(brightness, crop)
    contains_panels = hidden is None and has_panels(brightness)
    if margin:  # replicate the inner pixels: cropping would shift the image against the same one without a border
        brightness = np.pad(brightness[margin:-margin, margin:-margin], margin, mode="edge")
    if hidden is not None:
        kernel = np.ones((4 * margin + 1,) * 2, np.uint8)
        masked = cv2.dilate(apply_crop(hidden, crop).astype(np.uint8), kernel) > 0
        brightness[masked] = brightness.min(where=~masked, initial=1)
    pixels = normalise_contrast(_resize_to_square(brightness, size))
    lacks_structure = float(cv2.resize(pixels, (8, 8), interpolation=cv2.INTER_AREA).std()) < _MIN_COARSE_CONTRAST
    return PreprocessedRadiograph(pixels, (left, top, right, bottom), contains_panels, lacks_structure)


def _downsample_and_window(
    source: PixelSource, level_count: int
) -> tuple[NDArray[np.float32], NDArray[np.bool_] | None]:
    """Return the brightness after `level_count` levels, and the mask of shutters and padding if it is plausible."""
    values = source.downsample(level_count)
    hidden = source.get_hidden_mask(values, level_count)
    if hidden is not None and not 0 < hidden.mean() < _MAX_HIDDEN_FRACTION:
        hidden = None
    return source.to_brightness(values), hidden


def _find_crop(values: NDArray[Any], hidden: NDArray[np.bool_] | None) -> Crop:
    """Return the crop of the content inside the bounding box of the pixels that are not `hidden`."""
    if hidden is None:
        return find_content_crop(values)
    x, y, width, height = cv2.boundingRect((~hidden).view(np.uint8))
    left, top, right, bottom = find_content_crop(values[y : y + height, x : x + width])
    return x + left, y + top, x + right, y + bottom


def _resize_to_square(image: NDArray[Any], size: int) -> NDArray[Any]:
    """Resize to `size` x `size`. Unlike a centre crop, this keeps the costophrenic angles."""
    rows, columns = image.shape
    if min(rows, columns) < size < max(rows, columns):  # one side grows and the other shrinks
        image = cv2.resize(image, (min(columns, size), min(rows, size)), interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_AREA if min(image.shape) >= size else cv2.INTER_CUBIC
    return cv2.resize(image, (size, size), interpolation=interpolation)


def _preprocess_demur_1(grey: NDArray[Any], size: int) -> NDArray[np.uint8]:
    """Resize to `size` x `size` and stretch the contrast, which removes bit depth and exposure."""
    if grey.dtype == np.uint8:  # resizing would round it, so a raster image would differ from the same DICOM pixels
        grey = grey * np.uint16(257)
    low, high = _compute_robust_range(grey)
    shorter_side = min(grey.shape)
    while min(grey.shape) >= _MIN_HALVING_RATIO * size:  # OpenCV averages 2 x 2 ten times faster than any other area
        rows, columns = (side // 2 for side in grey.shape)
        grey = cv2.resize(grey[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA)
    square = cv2.resize(grey, (size, size), interpolation=cv2.INTER_AREA if shorter_side >= size else cv2.INTER_CUBIC)
    stretched = (square.astype(np.float32) - low) * (255 / max(high - low, 1e-6))
    return np.asarray(stretched.round().clip(0, 255), np.uint8)


def _compute_robust_range(grey: NDArray[Any]) -> tuple[float, float]:
    """Return the 0.5% and 99.5% quantiles without the two extreme values, which padding and markers have."""
    values = np.sort(subsample_grid(grey), axis=None, kind="stable")
    inner = values[values.searchsorted(values[0], "right") : values.searchsorted(values[-1], "left")]
    if inner.size == 0:
        return float(values[0]), float(values[-1])
    tail = inner.size // 200
    return float(inner[tail]), float(inner[-1 - tail])
