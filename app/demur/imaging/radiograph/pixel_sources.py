"""The stored values of a radiograph, from DICOM or a raster image, and their mapping to brightness.

Pixel tags are often wrong. A tag that the pixels contradict is overridden, or the file is rejected.
"""

from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from demur.errors import Code, InputError
from demur.imaging.codecs import Jpeg2000Frame, get_reducible_frame, make_frame_reader
from demur.imaging.dicom import display
from demur.imaging.dicom.dataset import get_number, get_numbers, get_text
from demur.imaging.dicom.display import BitDepth, LookupTable
from demur.imaging.radiograph.borders import apply_crop, find_content_crop, find_padding_mask
from demur.imaging.radiograph.downsampling import downsample_precisely, is_coarse
from demur.imaging.raster import find_off_tint_pixels, to_grey

_SAMPLES_PER_SIDE = 128
_MAX_GREY_CHROMA = 24  # of 255 levels
_MAX_COLOURED_FRACTION = 0.25
_TINT_TOLERANCE = 5
_MAX_OFF_TINT_FRACTION = 0.03
_MIN_HUE_CONCENTRATION = 0.95  # the length of the mean of the hues, as unit vectors
_MAX_OVERLAY_EDGE_FRACTION = 0.1
_MAX_RINGING_FRACTION = 0.002  # more pixels out of range mean that the unused bits hold data
_MIN_WINDOWED_FRACTION = 1 / 3
_MIN_POLARITY_CONTRAST = 0.2  # in standard deviations of the image's brightness


class RasterPixelSource:
    """Pixels that need no display transform."""

    dataset = None

    def __init__(self, image: NDArray[Any]) -> None:
        self.frame = image
        self.shape = (image.shape[0], image.shape[1])
        self._depth = BitDepth(8)  # of the most recent downsampled values

    @cached_property
    def _values_and_depth(self) -> tuple[NDArray[Any], BitDepth]:
        grey = to_grey(self.frame)
        if grey.dtype.kind == "f":
            shifted = np.subtract(grey, grey.min(), dtype=np.float64)
            scale = 1 if 255 <= shifted.max() <= 65535 else 65535 / max(shifted.max(), 1e-30)
            shifted *= scale  # in place: at the pixel limit, each copy is 512 MB
            grey = shifted.round(out=shifted).astype(np.uint16)
        return grey, BitDepth(max(8, int(grey.max()).bit_length()))

    @property
    def is_coloured(self) -> bool:
        """Whether many hues cover much of the image, as in a photograph. A tint or an annotation does not count."""
        if self.frame.ndim == 2:
            return False
        sample = subsample_grid(self.frame).reshape(-1, 3)
        rgb = (sample >> max(0, int(sample.max()).bit_length() - 8)).astype(np.uint8)
        is_colourful = np.ptp(rgb, axis=1) > _MAX_GREY_CHROMA
        if is_colourful.mean() <= _MAX_COLOURED_FRACTION:
            return False
        chroma = rgb[is_colourful] - rgb[is_colourful].mean(axis=1, keepdims=True)
        hues = chroma / np.linalg.norm(chroma, axis=1, keepdims=True)
        has_one_hue = np.linalg.norm(hues.mean(axis=0)) > _MIN_HUE_CONCENTRATION
        return not (has_one_hue and find_off_tint_pixels(rgb, _TINT_TOLERANCE).mean() < _MAX_OFF_TINT_FRACTION)

    def downsample(self, level_count: int) -> NDArray[Any]:
        stored_values, stored_depth = self._values_and_depth
        values, self._depth = downsample_precisely(stored_values, level_count, stored_depth)
        return values

    def get_hidden_mask(self, values: NDArray[Any], level_count: int) -> NDArray[np.bool_] | None:
        return None

    def to_brightness(self, values: NDArray[Any]) -> NDArray[np.float32]:
        return values.astype(np.float32) / np.float32(self._depth.max_value)

    def render(self) -> NDArray[Any]:
        return to_grey(self.frame)


class DicomPixelSource:
    """Grey DICOM values, which are decoded lazily and at the lowest sufficient resolution."""

    is_coloured = False

    def __init__(self, dataset: Dataset, source: NDArray[Any] | Jpeg2000Frame) -> None:
        self.dataset = dataset
        self._source = source
        self.shape = (source.shape[0], source.shape[1])
        self._depth = BitDepth.from_dataset(dataset, 16)  # of the most recent downsampled values

    @cached_property
    def frame(self) -> NDArray[Any]:
        return make_frame_reader(self.dataset)(0) if isinstance(self._source, Jpeg2000Frame) else self._source

    @cached_property
    def _values_and_depth(self) -> tuple[NDArray[Any], BitDepth]:
        return _extract_stored_values(self.frame, self.dataset)

    def downsample(self, level_count: int) -> NDArray[Any]:
        """Return the stored values, downsampled by 2**`level_count`."""
        stream = self._source
        declared_depth = BitDepth.from_dataset(self.dataset, 16)
        if isinstance(stream, Jpeg2000Frame) and 0 < level_count <= stream.levels:
            values = stream.decode_reduced(level_count)
            clipped = values.clip(declared_depth.min_value, declared_depth.max_value)
            if np.mean(values != clipped) < _MAX_RINGING_FRACTION:
                self._depth = declared_depth
                return clipped
        stored_values, stored_depth = self._values_and_depth
        values, self._depth = downsample_precisely(stored_values, level_count, stored_depth)
        return values

    def get_hidden_mask(self, values: NDArray[Any], level_count: int) -> NDArray[np.bool_] | None:
        """Return the mask of display shutters and padding for the downsampled `values`, or None without such tags."""
        hidden = _build_shutter_mask(self.dataset, self.shape, level_count)
        if padding := display.get_padding_range(self.dataset, self._depth):
            padding_mask = find_padding_mask(values, (padding[0] / self._depth.step, padding[1] / self._depth.step))
            return padding_mask if hidden is None else padding_mask | hidden
        return hidden

    def to_brightness(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Map the most recent downsampled `values` to brightness from 0 to 1."""
        return (
            self._build_brightness_table(subsample_grid(values), self._depth)
            .astype(np.float32)
            .take(values, mode="wrap")
        )

    def render(self) -> NDArray[Any]:
        """Return the display values at full resolution, in 16 bits."""
        values, depth = self._values_and_depth
        sample = subsample_grid(values)
        table = self._build_brightness_table(sample, depth)
        if padding := display.get_padding_range(self.dataset, depth):
            padding_brightness = table.take(int(np.clip(padding[0], depth.min_value, depth.max_value)))
            is_bright = padding_brightness > np.median(table.take(sample))
            if not is_bright or find_padding_mask(subsample_grid(values, 512), padding).any():
                table = display.mask_padding(table, depth, self.dataset)
        return display.apply_lookup_table(values, table)

    def _build_brightness_table(self, sample: NDArray[Any], depth: BitDepth) -> LookupTable:
        """Return the brightness of each stored value. `sample` decides whether the window and polarity tags hold."""
        table = display.build_voi_table(self.dataset, depth)
        background_values = (sample.min(), sample.max(), sample[0, 0], sample[-1, -1])
        inner = table.take(sample[~np.isin(sample, background_values, kind="sort")])
        windowed_count = np.sum((inner > 0.001) & (inner < 0.999))
        if windowed_count < _MIN_WINDOWED_FRACTION * inner.size:  # the window misses the data
            table = display.build_voi_table(self.dataset, depth, voi=False)
        should_invert = display.is_inverted(self.dataset)
        if display.has_conflicting_inversion(self.dataset):
            should_invert = _is_negative(table.take(sample))
        return 1 - table if should_invert else table


PixelSource = RasterPixelSource | DicomPixelSource


def make_dicom_pixel_source(dataset: Dataset) -> PixelSource:
    """Return the pixel source of a DICOM radiograph. Decoding is deferred for reducible JPEG 2000."""
    stream = get_reducible_frame(dataset)
    declared_depth = BitDepth.from_dataset(dataset, 16)
    is_grey = get_text(dataset, "PhotometricInterpretation").startswith("MONO")
    if (
        stream
        and is_grey
        and stream.signed == declared_depth.signed
        and stream.bits >= declared_depth.bits
        and not is_coarse(declared_depth)
    ):
        return DicomPixelSource(dataset, stream)
    frame = make_frame_reader(dataset)(0)
    if frame.ndim == 3:
        return RasterPixelSource(frame.view(f"u{frame.itemsize}"))
    if display.is_colour(frame, dataset):
        return RasterPixelSource(display.render_rgb_frame(frame, dataset))
    return DicomPixelSource(dataset, frame)


def subsample_grid(image: NDArray[Any], per_side: int = _SAMPLES_PER_SIDE) -> NDArray[Any]:
    """Return a strided view of `image` with about `per_side` pixels on each side."""
    row_step, column_step = (max(1, side // per_side) for side in image.shape[:2])
    return image[::row_step, ::column_step]


def _extract_stored_values(frame: NDArray[Any], dataset: Dataset) -> tuple[NDArray[Any], BitDepth]:
    """Return the values and their depth. Bits above BitsStored are dropped as an overlay unless they hold data."""
    bits_allocated = 8 * frame.itemsize
    declared_depth = BitDepth.from_dataset(dataset, bits_allocated)
    full_depth = BitDepth(bits_allocated, declared_depth.signed)
    rows = frame[:: max(1, len(frame) // _SAMPLES_PER_SIDE)]
    low_bits = declared_depth.decode_values(rows).astype(np.int32)
    low_steps = np.diff(low_bits, axis=1)
    full_steps = np.diff(full_depth.decode_values(rows).astype(np.int32), axis=1)
    carries = low_steps != full_steps
    # Where a true value carries into a higher bit, its low bits jump. Under an overlay they stay continuous.
    has_jumps = carries.any() and abs(low_steps[carries]).mean() > 2**declared_depth.bits / 8
    has_only_high_bits = carries.any() and np.ptp(low_bits) == 0
    if has_jumps or has_only_high_bits:
        top_bit = int(get_number(dataset, "HighBit")) + 1
        if declared_depth.bits < top_bit <= bits_allocated:
            return declared_depth.decode_values(frame >> (top_bit - declared_depth.bits)), declared_depth
        is_smoother = np.mean(abs(full_steps[carries]) < abs(low_steps[carries])) > 0.5
        has_many_levels = len(np.unique(rows >> declared_depth.bits)) > 2  # more than an overlay or a sign has
        if is_smoother or (has_many_levels and carries.mean() > _MAX_OVERLAY_EDGE_FRACTION):
            return full_depth.decode_values(frame), full_depth
    return declared_depth.decode_values(frame), declared_depth


def _is_negative(brightness: NDArray[Any]) -> bool:
    """Return whether the mediastinum and abdomen are darker than the lungs. Raises `InputError` if it is unclear."""
    grid = cv2.resize(apply_crop(brightness, find_content_crop(brightness)), (20, 20), interpolation=cv2.INTER_AREA)
    mediastinum = grid[4:12, 9:11].mean()
    lungs = grid[4:12, np.r_[4:7, 13:16]].mean()
    abdomen = grid[14:18, 5:15].mean()
    chest = grid[4:10, 4:16].mean()
    contrast = float(mediastinum - lungs + abdomen - chest)
    if abs(contrast) <= _MIN_POLARITY_CONTRAST * grid.std():
        raise InputError(
            Code.UNREADABLE_FILE,
            "PhotometricInterpretation and PresentationLUTShape disagree about the image's inversion.",
        )
    return contrast < 0


def _build_shutter_mask(dataset: Dataset, shape: tuple[int, int], level_count: int) -> NDArray[np.bool_] | None:
    """Return the mask of the display shutters (PS3.3 C.7.6.11), whose coordinates start at 1, or None."""
    shutter_shapes = get_text(dataset, "ShutterShape").upper()
    step = 2**level_count
    if not shutter_shapes:
        return None
    rows, columns = np.ogrid[1 : shape[0] + 1 : step, 1 : shape[1] + 1 : step]
    hidden = np.zeros((rows.size, columns.size), bool)
    sides = ("LeftVertical", "UpperHorizontal", "RightVertical", "LowerHorizontal")
    edges = [edge for side in sides for edge in get_numbers(dataset, f"Shutter{side}Edge")]
    if "RECTANGULAR" in shutter_shapes and len(edges) == 4:
        hidden |= (columns < edges[0]) | (rows < edges[1]) | (columns > edges[2]) | (rows > edges[3])
    circle = get_numbers(dataset, "CenterOfCircularShutter") + get_numbers(dataset, "RadiusOfCircularShutter")
    if "CIRCULAR" in shutter_shapes and len(circle) == 3:
        hidden |= np.hypot(rows - circle[0], columns - circle[1]) > circle[2]
    vertices = get_numbers(dataset, "VerticesOfThePolygonalShutter")
    if "POLYGONAL" in shutter_shapes and len(vertices) >= 6 and len(vertices) % 2 == 0:
        points = ((np.reshape(vertices, (-1, 2))[:, ::-1] - 1) / step).round().clip(-(2**15), 2**15).astype(np.int32)
        hidden |= cv2.fillPoly(np.zeros(hidden.shape, np.uint8), [points], 1) == 0
    return hidden
