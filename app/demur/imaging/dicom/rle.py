"""Decodes DICOM RLE Lossless frames (PS3.5 Annex G) with the PackBits codec of imagecodecs."""

import struct
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from demur.errors import Code, InputError

_HEADER = struct.Struct("<16I")  # the segment count, then 15 segment offsets
_MAX_RUN_BYTES = 128


def decode_rle_frame(data: bytes, shape: tuple[int, int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Decode one frame to an array of `shape`, which is (rows, columns, samples).

    Each segment holds one byte of one sample for every pixel, most significant byte first. Bytes after the last pixel
    are padding, which some encoders write. Raises `InputError` if the segments do not match `shape` and `dtype`.
    """
    rows, columns, sample_count = shape
    pixel_count = rows * columns
    segment_count, *offsets = _HEADER.unpack_from(data)
    expected_count = sample_count * dtype.itemsize
    if segment_count != expected_count or segment_count > len(offsets):
        detail = f"The RLE frame has {segment_count} segments; the pixel tags require {expected_count}."
        raise InputError(Code.UNREADABLE_FILE, detail)
    boundaries = [*offsets[:segment_count], len(data)]
    buffer = np.empty(2 * pixel_count + _MAX_RUN_BYTES, np.uint8)  # bounds what a segment can expand to
    frame = np.empty((sample_count, pixel_count), f"u{dtype.itemsize}")
    for index in range(segment_count):
        encoded = data[boundaries[index] : boundaries[index + 1]]
        byte_count = len(imagecodecs.packbits_decode(encoded, out=buffer.data))
        if byte_count < pixel_count:
            detail = f"RLE segment {index + 1} decodes to {byte_count} bytes; the pixel tags require {pixel_count}."
            raise InputError(Code.UNREADABLE_FILE, detail)
        sample_index, byte_index = divmod(index, dtype.itemsize)
        if byte_index == 0:
            frame[sample_index] = buffer[:pixel_count]
        else:
            frame[sample_index] <<= 8
            frame[sample_index] |= buffer[:pixel_count]
    return np.ascontiguousarray(frame.T).view(dtype).reshape(shape)
