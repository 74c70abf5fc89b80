"""Converts stored DICOM values to display values (PS3.3 C.11): modality LUT, VOI LUT, then one inversion.

The steps are computed once for every possible stored value, so the image needs a single table lookup.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, pixels, uid

from demur.errors import translate_decoding_errors
from demur.imaging.dicom.dataset import get_items, get_number, get_numbers, get_text, get_transfer_syntax, get_value

LookupTable = NDArray[np.float64]


@dataclass(frozen=True)
class BitDepth:
    """The bit count and signedness of a stored value, which occupies the low bits of a pixel."""

    bits: int
    signed: bool = False
    step: float = 1  # the stored value of one count: below 1 if the values were widened to more bits

    @staticmethod
    def from_dataset(dataset: Dataset, bits_allocated: int) -> BitDepth:
        """Read BitsStored and PixelRepresentation. An invalid BitsStored is replaced by `bits_allocated`."""
        bits = int(get_number(dataset, "BitsStored"))
        return BitDepth(
            bits if 0 < bits < bits_allocated else bits_allocated, get_number(dataset, "PixelRepresentation") == 1
        )

    @property
    def min_value(self) -> int:
        return -(self.signed << (self.bits - 1))

    @property
    def max_value(self) -> int:
        return self.min_value + (1 << self.bits) - 1

    def decode_values(self, raw_pixels: NDArray[Any]) -> NDArray[Any]:
        """Return the stored values in `raw_pixels`, with the sign applied and without the unused (overlay) bits."""
        unused_bits = 8 * raw_pixels.itemsize - self.bits
        values = raw_pixels.view(f"{'i' if self.signed else 'u'}{raw_pixels.itemsize}")
        if unused_bits and not self.min_value <= values.min() <= values.max() <= self.max_value:
            return np.asarray(values << unused_bits >> unused_bits)
        return values

    def list_values(self) -> LookupTable:
        """Return every possible value in bit-pattern order, so that a negative value indexes a table from its end."""
        return np.roll(np.arange(self.min_value, self.max_value + 1, dtype=np.float64), self.min_value) * self.step


def is_colour(frame: NDArray[Any], dataset: Dataset) -> bool:
    return frame.ndim == 3 or get_text(dataset, "PhotometricInterpretation") == "PALETTE COLOR"


def render_frame(frame: NDArray[Any], dataset: Dataset) -> NDArray[Any]:
    """Apply the display tags. Returns 16-bit grey (rows, columns) with white highest, or 8-bit RGB for colour."""
    if is_colour(frame, dataset):
        return render_rgb_frame(frame, dataset)
    depth = BitDepth.from_dataset(dataset, 8 * frame.itemsize)
    table = build_voi_table(dataset, depth)
    return apply_lookup_table(frame, mask_padding(1 - table if is_inverted(dataset) else table, depth, dataset))


def render_rgb_frame(frame: NDArray[Any], dataset: Dataset) -> NDArray[np.uint8]:
    """Apply the display tags, and return 8-bit RGB of shape (rows, columns, 3)."""
    if frame.ndim == 3:
        if frame.itemsize == 1:
            return frame.view(np.uint8)
        excess_bits = max(0, BitDepth.from_dataset(dataset, 16).bits - 8)
        return np.asarray(frame >> excess_bits, np.uint8)
    if not is_colour(frame, dataset):
        return np.asarray(cv2.cvtColor((render_frame(frame, dataset) >> 8).astype(np.uint8), cv2.COLOR_GRAY2RGB))
    indices = frame.view(f"u{frame.itemsize}")
    with translate_decoding_errors("colour palette"):
        palette = pixels.apply_color_lut(np.arange(256**frame.itemsize, dtype=indices.dtype), dataset)[:, :3]
    # Some scanners declare 16-bit entries and fill only the low byte.
    return np.asarray(np.asarray(palette >> 8 if palette.max() > 255 else palette, np.uint8)[indices])


def apply_lookup_table(frame: NDArray[Any], table: LookupTable) -> NDArray[np.uint16]:
    """Map each pixel through `table`, whose brightness from 0 to 1 is scaled to 16 bits."""
    levels = np.resize((table * 65535).round().astype(np.uint16), 256**frame.itemsize)
    return np.asarray(cv2.LUT(frame.view(f"u{frame.itemsize}"), levels))


def is_inverted(dataset: Dataset) -> bool:
    """Return whether the tags request an inversion. MONOCHROME1 and INVERSE together mean a single one."""
    return (
        get_text(dataset, "PhotometricInterpretation") == "MONOCHROME1" or _get_presentation_shape(dataset) == "INVERSE"
    )


def has_conflicting_inversion(dataset: Dataset) -> bool:
    """Return whether PhotometricInterpretation and PresentationLUTShape disagree about the inversion."""
    pair = (get_text(dataset, "PhotometricInterpretation"), _get_presentation_shape(dataset))
    return pair in (("MONOCHROME1", "IDENTITY"), ("MONOCHROME2", "INVERSE"))


def _get_presentation_shape(dataset: Dataset) -> str:
    return get_text(dataset, "PresentationLUTShape").upper()


def get_padding_range(dataset: Dataset, depth: BitDepth) -> tuple[float, float] | None:
    """Return the inclusive range of the declared padding values, or None."""
    declared = get_numbers(dataset, "PixelPaddingValue") + get_numbers(dataset, "PixelPaddingRangeLimit")
    # A negative value is often written as if it were unsigned.
    values = [tag_value - 65536 if depth.signed and tag_value > 32767 else tag_value for tag_value in declared]
    return (min(values), max(values)) if values else None


def mask_padding(table: LookupTable, depth: BitDepth, dataset: Dataset) -> LookupTable:
    """Return `table` with the declared padding values mapped to black."""
    if padding := get_padding_range(dataset, depth):
        stored = depth.list_values()
        return np.where((padding[0] <= stored) & (stored <= padding[1]), 0, table)
    return table


@np.errstate(all="ignore")
def build_voi_table(dataset: Dataset, depth: BitDepth, *, voi: bool = True) -> LookupTable:
    """Return the brightness of each stored value, from 0 to 1, before any inversion.

    The VOI transform is the VOI LUT, else the first window with its function. Without either, or if `voi` is False, the
    full value range is mapped linearly.
    """
    stored = depth.list_values()
    values = _apply_sequence_lut(stored, dataset, "ModalityLUTSequence")
    if values is None:
        values = stored * (get_number(dataset, "RescaleSlope") or 1) + get_number(dataset, "RescaleIntercept")
    centre = get_numbers(dataset, "WindowCenter")
    width = get_number(dataset, "WindowWidth")
    if voi and (mapped := _apply_sequence_lut(values, dataset, "VOILUTSequence")) is not None:
        values = mapped
    elif voi and centre and width > 1e-6:
        return np.nan_to_num(_apply_window(values - centre[0], width, get_text(dataset, "VOILUTFunction").upper()))
    return np.nan_to_num((values - float(values.min())) / max(float(np.ptp(values)), 1e-12))


def _apply_window(from_centre: LookupTable, width: float, function: str) -> LookupTable:
    """Apply a VOI LUT function (PS3.3 C.11.2.1.2) to values that are relative to the window centre."""
    if function == "SIGMOID":
        return np.asarray((1 + np.tanh(2 * from_centre / width)) / 2)
    if function == "LINEAR_EXACT" or width <= 1:
        return (from_centre / width + 0.5).clip(0, 1)
    return ((from_centre + 0.5) / (width - 1) + 0.5).clip(0, 1)


def _apply_sequence_lut(values: LookupTable, dataset: Dataset, keyword: str) -> LookupTable | None:
    """Map `values` through the first valid LUT of the sequence `keyword`. Returns None if it has none."""
    for lut in get_items(dataset, keyword):
        descriptor = get_numbers(lut, "LUTDescriptor")
        if len(descriptor) != 3:
            continue
        entry_count, first_value, _ = descriptor
        entries = get_value(lut, "LUTData")
        if isinstance(entries, bytes):
            word_dtype = ">u2" if get_transfer_syntax(dataset) == uid.ExplicitVRBigEndian else "<u2"
            dtype = np.dtype(word_dtype if len(entries) >= 2 * (entry_count or 65536) else "u1")
            table = np.frombuffer(entries, dtype, len(entries) // dtype.itemsize).astype(np.float64)
        else:
            table = np.array(get_numbers(lut, "LUTData"))
        if len(table) > 1:
            if first_value > values.max():  # a negative first value, written as if it were unsigned
                first_value -= 65536
            return np.asarray(table.take((values.round() - first_value).astype(np.intp), mode="clip"))
    return None
