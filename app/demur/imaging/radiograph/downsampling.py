"""Downsamples stored values with JPEG 2000's reversible 5/3 low-pass filter (ITU-T T.800, F.4.8.1).

Decoding a reversible JPEG 2000 file at a lower resolution gives exactly these values, so all encodings agree.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.imaging.dicom.display import BitDepth

# How far an edge rings into its neighbours, in output pixels, at any number of levels.
RINGING_PX = 2
_MIN_SIZE_RATIO = 1.25  # the minimum ratio of the output's shorter side to the network's size
_STRIP_ROWS = 256  # so that the intermediate results stay in the CPU cache
_MAX_INT16_BITS = 12  # up to this depth no intermediate result overflows int16


def count_downsampling_levels(shape: tuple[int, int], size: int) -> int:
    """Return how many times an image of `shape` is halved before it is resized to `size`."""
    return max(0, int(min(shape) / (_MIN_SIZE_RATIO * size)).bit_length() - 1)


def is_coarse(depth: BitDepth) -> bool:
    """Return whether the filter's rounding matters at `depth`. At 8 bits it moves a probability by up to 0.04."""
    return depth.bits <= 8


def downsample_precisely(values: NDArray[Any], level_count: int, depth: BitDepth) -> tuple[NDArray[Any], BitDepth]:
    """Downsample `values`, after widening 8-bit values to 12 bits. Returns the result and its depth."""
    if level_count and is_coarse(depth):
        shift = _MAX_INT16_BITS - depth.bits
        values = np.left_shift(values, shift, dtype=np.int16)
        depth = BitDepth(_MAX_INT16_BITS, depth.signed, 2.0**-shift)
    return downsample(values, level_count, depth), depth


def downsample(values: NDArray[Any], level_count: int, depth: BitDepth) -> NDArray[Any]:
    """Return the low-pass band after `level_count` levels. As in a decoder, it is clipped to `depth` only once."""
    if level_count == 0:
        return values
    for _ in range(level_count):
        values = _downsample_once(values, np.int16 if depth.bits <= _MAX_INT16_BITS else np.int32)
    return values.clip(depth.min_value, depth.max_value, out=values)


def _downsample_once(values: NDArray[Any], dtype: type[np.integer[Any]]) -> NDArray[Any]:
    rows, columns = values.shape
    output = np.empty(((rows + 1) // 2, (columns + 1) // 2), dtype)
    for start in range(0, rows, _STRIP_ROWS):
        overlap_rows = min(start, 2)  # the filter reads two rows of the adjacent strips
        strip = values[start - overlap_rows : start + _STRIP_ROWS + 1]
        low = _apply_low_pass(strip, dtype)[overlap_rows // 2 :][: _STRIP_ROWS // 2]
        output[start // 2 :][: len(low)] = cv2.transpose(_apply_low_pass(cv2.transpose(low), dtype))
    return output


def _apply_low_pass(lines: NDArray[Any], dtype: type[np.integer[Any]]) -> NDArray[Any]:
    """Apply the two lifting steps along the first axis, with symmetric extension at both ends."""
    even = lines[::2].astype(dtype)
    odd = lines[1::2].astype(dtype)  # NumPy is much faster on contiguous copies
    if len(odd) == 0:
        return even
    inner_count = len(even) - 1  # the odd samples that have an even one on each side
    detail = np.empty_like(even, shape=(len(even) + 1, *even.shape[1:]))
    predicted = np.add(even[:-1], even[1:], out=detail[1:-1])
    predicted >>= 1
    np.subtract(odd[:inner_count], predicted, out=predicted)
    detail[-1] = odd[-1] - even[-1] if len(odd) > inner_count else detail[-2]
    detail[0] = detail[1]
    low = detail[:-1] + detail[1:]
    low += 2
    low >>= 2
    low += even
    return np.asarray(low)
