"""Preprocesses a radiograph as published networks expect it."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.imaging.dicom.display import BitDepth
from demur.imaging.radiograph.pixel_sources import PixelSource, RasterPixelSource, subsample_grid
from demur.schemas.preprocessing import RadiographMethod, RadiographPreprocessing

_MID_GREY = 127.5

Float32Array = NDArray[np.float32]
CropBox = tuple[float, float, float, float]


def preprocess_published_radiograph(
    source: PixelSource, config: RadiographPreprocessing
) -> tuple[Float32Array, CropBox]:
    """Return (size, size) values from 0 to 255, and the box that they cover as fractions of the image.

    Wrong pixel tags are overridden as for Demur's own network, because that network screens the same image.
    """
    if config.method is RadiographMethod.TORCHXRAYVISION:
        return _resize_as_torchxrayvision(_scale_stored_values(source), config.size)
    squeeze = config.method is RadiographMethod.SQUEEZE
    (width, height), (rows, columns) = config.compute_resize_and_crop(*source.shape, squeeze=squeeze)
    box = (columns.start / width, rows.start / height, columns.stop / width, rows.stop / height)
    # Only the part that is kept is resized, so a long thin strip costs no more than a square.
    image = Image.fromarray(_render_as_8_bit(source))
    left, top, right, bottom = np.multiply(box, image.size * 2)
    square = image.resize((config.size,) * 2, Image.Resampling.BILINEAR, (left, top, right, bottom))
    return np.asarray(square), box


def _render_as_8_bit(source: PixelSource) -> Float32Array:
    """Return the values of an 8-bit export: a deeper image is windowed, then stretched to 0 to 255."""
    grey = source.render()
    is_8_bit = source.frame.itemsize == 1
    low = 0 if is_8_bit else float(grey.min())
    high = np.iinfo(grey.dtype).max if is_8_bit else float(grey.max())
    return np.asarray((grey - np.float64(low)) * (255 / max(high - low, 1e-30)), np.float32)


def _scale_stored_values(source: PixelSource) -> Float32Array:
    """Scale the range of the stored bits to 0 to 255 without a window. A colour image gives its red channel.

    An image that torchxrayvision rejects or has no range for is rendered as a viewer displays it.
    """
    if isinstance(source, RasterPixelSource):
        return _render_as_8_bit(RasterPixelSource(source.frame[..., 0]) if source.frame.ndim == 3 else source)
    stored = source.downsample(0)
    max_value = 2 ** BitDepth.from_dataset(source.dataset, 8 * source.frame.itemsize).bits - 1
    if stored.min() < 0 or stored.max() > max_value:
        return _render_as_8_bit(source)
    sample = subsample_grid(stored)
    is_inverted = np.sum((sample - sample.mean()) * source.to_brightness(sample)) < 0
    values = stored.astype(np.float32) * np.float32(255 / max_value)
    return 255 - values if is_inverted else values


def _resize_as_torchxrayvision(values: Float32Array, size: int) -> tuple[Float32Array, CropBox]:
    """Reproduce XRayCenterCrop and XRayResizer, which treats pixels outside the image as mid-grey."""
    rows, columns = values.shape
    side = min(rows, columns)
    top = rows // 2 - side // 2
    left = columns // 2 - side // 2
    square = values[top : top + side, left : left + side] - np.float32(_MID_GREY)
    weights = _build_resampling_matrix(side, size)
    resized = weights @ square @ weights.T
    low = float(square.min())
    high = float(square.max())
    if resized.min() <= 0 <= resized.max():
        low = min(low, 0)
        high = max(high, 0)
    box = (left / columns, top / rows, (left + side) / columns, (top + side) / rows)
    return resized.clip(low, high) + np.float32(_MID_GREY), box


def _build_resampling_matrix(side: int, size: int) -> Float32Array:
    """Return the (size, side) matrix of scikit-image's resize on one axis: a Gaussian blur, then interpolation."""
    sigma = max((side / size - 1) / 2, 1e-6)
    radius = int(4 * sigma + 0.5)
    blur = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    centres = (np.arange(size) + 0.5) * side / size - 0.5
    linear_weights = np.maximum(1 - abs(np.arange(side) - centres[:, None]), 0)
    return np.array([np.convolve(row, blur / blur.sum())[radius : radius + side] for row in linear_weights], np.float32)
