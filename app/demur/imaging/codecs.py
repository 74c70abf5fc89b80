"""Decodes one frame of a DICOM file's pixel data, in any still-image transfer syntax."""

import io
import logging
import os
import struct
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Jpeg2KImagePlugin
from pydicom import Dataset, encaps, pixels, uid

from demur.errors import Code, InputError, translate_decoding_errors
from demur.imaging.dicom.dataset import get_frame_count, get_number, get_text, get_transfer_syntax
from demur.imaging.dicom.rle import decode_rle_frame
from demur.imaging.limits import check_size

_SYNTAX_PREFIX = "1.2.840.10008.1.2.4."
_LOSSY_JPEG_SYNTAXES = {_SYNTAX_PREFIX + suffix for suffix in ("50", "51")}
_LOSSLESS_JPEG_SYNTAXES = {_SYNTAX_PREFIX + suffix for suffix in ("57", "70")}
_JPEG_XL_SYNTAXES = {_SYNTAX_PREFIX + suffix for suffix in ("110", "111", "112")}
_LOSSLESS_JPEG_2000_SYNTAXES = {_SYNTAX_PREFIX + suffix for suffix in ("90", "201", "202")}
JPEG_2000_THREADS = 4
_START_OF_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # 0xF7 is JPEG-LS
_SIZ = b"\xff\x4f\xff\x51"
_COD = b"\xff\x52"
_COC = b"\xff\x53"
_SOD = b"\xff\x93"  # JPEG 2000 markers
_MAX_SAMPLES_PER_PIXEL = 4
_STRIP_ROWS = 256  # rows per colour conversion, which takes 24 bytes a pixel
_MIN_GREY_FRACTION = 0.3  # a colour frame with fewer grey pixels may have a wrong colour space tag

Frame = NDArray[Any]


def silence_codecs() -> None:
    """Disable the decoders' warnings and logs, which quote tag values, for the whole process.

    Demur calls this only in its own processes. An application that imports Demur can call it to the same effect.
    """
    warnings.filterwarnings("ignore", module="pydicom|PIL")
    pydicom.config.logger.disabled = True
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def load_codecs() -> None:
    """Load the codec libraries now. imagecodecs otherwise loads each during the first request that needs it."""
    for name in ("jpeg8", "jpegls", "jpeg2k", "packbits"):
        getattr(imagecodecs, f"{name}_decode")


def make_frame_reader(dataset: Dataset) -> Callable[[int], Frame]:
    """Return a function from a frame index to 8- or 16-bit pixels: grey (rows, columns) or RGB (rows, columns, 3)."""
    decoders = _list_frame_decoders(dataset)

    def read_frame(index: int) -> Frame:

        frame = _decode_frame(decoders[0], index)
        if frame.ndim == 3 and (grey_fraction := _measure_grey_fraction(frame)) < _MIN_GREY_FRACTION:
            # A wrong colour space turns black into green. If another gives a grey image, the tag is wrong.
            for alternative in (_decode_frame(decoder, index) for decoder in decoders[1:]):
                if _measure_grey_fraction(alternative) > max(_MIN_GREY_FRACTION, 2 * grey_fraction):
                    frame = alternative
        return frame

    return read_frame


def _list_frame_decoders(dataset: Dataset) -> list[Callable[[int], Frame]]:
    """Return a frame decoder for the declared colour space, followed by one for each alternative."""
    syntax = get_transfer_syntax(dataset)
    photometric = get_text(dataset, "PhotometricInterpretation")
    if syntax in _LOSSY_JPEG_SYNTAXES:
        frames = _split_encoded_frames(dataset)

        def decode_as_declared(index: int) -> Frame:
            # The stream's markers declare YCbCr. Only an RGB stream without them needs the colour space set.
            is_unmarked_rgb = photometric == "RGB" and b"JFIF" not in frames[index][:16]
            colour_space = "RGB" if is_unmarked_rgb else None
            return np.asarray(imagecodecs.jpeg8_decode(_validate_jpeg_size(frames[index]), colorspace=colour_space))

        def make_decoder(input_space: str) -> Callable[[int], Frame]:
            return lambda index: imagecodecs.jpeg8_decode(frames[index], colorspace=input_space, outcolorspace="RGB")

        return [decode_as_declared, make_decoder("YCbCr"), make_decoder("RGB")]
    read_samples = _make_sample_reader(dataset)

    def convert_from_ybr(index: int) -> Frame:
        frame = read_samples(index)
        if frame.shape[2:] != (3,) or frame.dtype != np.uint8:
            return frame
        strips = np.array_split(frame, len(frame) // _STRIP_ROWS + 1)
        return np.concatenate([pixels.convert_color_space(strip, "YBR_FULL", "RGB") for strip in strips])

    return [convert_from_ybr, read_samples] if photometric.startswith("YBR_FULL") else [read_samples, convert_from_ybr]


def _make_sample_reader(dataset: Dataset) -> Callable[[int], Frame]:
    """Return a function from a frame index to the stored samples, without colour conversion."""
    syntax = get_transfer_syntax(dataset)
    if syntax in uid.UncompressedTransferSyntaxes:
        options: dict[str, Any] = {"raw": True, "view_only": True, "correct_unused_bits": False}
        return lambda index: pixels.get_decoder(syntax).as_array(dataset, index=index, **options)[0]
    decode = _select_codec(syntax, dataset)
    frames = _split_encoded_frames(dataset)
    return lambda index: decode(frames[index])


def _select_codec(syntax: uid.UID, dataset: Dataset) -> Callable[[bytes], Frame]:
    """Return the function that decodes one encoded frame of `syntax`. Raises `InputError` if there is none."""
    if syntax == uid.RLELossless:
        return partial(_decode_rle, dataset)
    if syntax in _LOSSLESS_JPEG_SYNTAXES:
        return lambda data: imagecodecs.jpeg8_decode(_validate_jpeg_size(data))
    if syntax in uid.JPEGLSTransferSyntaxes:
        return lambda data: imagecodecs.jpegls_decode(_validate_jpeg_size(data))
    if syntax in uid.JPEG2000TransferSyntaxes:
        return lambda data: imagecodecs.jpeg2k_decode(Jpeg2000Frame.from_bytes(data).data, numthreads=JPEG_2000_THREADS)
    if syntax in _JPEG_XL_SYNTAXES:
        # The decoder rejects a stream that does not fit the output buffer.
        sample_count = min(get_number(dataset, "SamplesPerPixel", 1), _MAX_SAMPLES_PER_PIXEL)
        buffer_size = int(get_number(dataset, "Rows") * get_number(dataset, "Columns") * sample_count * 4)
        return lambda data: imagecodecs.jpegxl_decode(data, index=0, out=np.empty(buffer_size, np.uint8).data)  # type: ignore[arg-type]
    raise InputError(Code.UNSUPPORTED_ENCODING, f"Demur cannot decode the transfer syntax {syntax.name}.")


def _decode_rle(dataset: Dataset, data: bytes) -> Frame:
    """Decode an RLE frame. The stream declares no size or type, so both come from the tags of `dataset`."""
    rows = int(get_number(dataset, "Rows"))
    columns = int(get_number(dataset, "Columns"))
    sample_count = int(get_number(dataset, "SamplesPerPixel", 1))
    _check_frame_size(rows, columns, sample_count)
    return decode_rle_frame(data, (rows, columns, sample_count), pixels.utils.pixel_dtype(dataset).newbyteorder("="))


def _split_encoded_frames(dataset: Dataset) -> list[bytes]:
    """Return the bytes of each frame. Raises `InputError` if there are fewer than NumberOfFrames."""
    expected_count = get_frame_count(dataset)
    with translate_decoding_errors("pixel data"):
        frames = list(encaps.generate_frames(io.BytesIO(dataset.PixelData), number_of_frames=expected_count))
    if len(frames) < expected_count:
        raise InputError(
            Code.INCOMPLETE_FILE, f"The file is incomplete: it holds {len(frames)} of {expected_count} frames."
        )
    return frames


def _decode_frame(decoder: Callable[[int], Frame], index: int) -> Frame:
    """Run `decoder` on frame `index`, validate the result and return it in native byte order."""
    with translate_decoding_errors("pixel data"):
        frame = decoder(index)
    if frame.dtype.kind not in "iu" or frame.itemsize > 2:
        raise InputError(Code.UNSUPPORTED_ENCODING, f"Pixels are {frame.dtype.name}; Demur reads 8 and 16 bits.")
    if frame.ndim not in (2, 3) or frame.size == 0:
        raise InputError(Code.UNREADABLE_FILE, f"The pixel data holds an array of {frame.shape}, and no image.")
    if frame.ndim == 3:  # drop the alpha channel
        frame = frame[..., :3] if frame.shape[2] >= 3 else frame[..., 0]
    return frame.astype(frame.dtype.newbyteorder("="), copy=False)


def _measure_grey_fraction(rgb: Frame) -> float:
    """Return the fraction of sampled pixels whose channels differ by at most 8 of 256 levels."""
    sample = rgb[:: len(rgb) // 48 + 1, :: rgb.shape[1] // 48 + 1].astype(np.int32)
    return float(np.mean(np.ptp(sample, axis=2) <= 8 * 256 ** (rgb.itemsize - 1)))


def _validate_jpeg_size(data: bytes) -> bytes:
    """Return `data` if its JPEG or JPEG-LS header is within the limits. The codec ignores the DICOM size tags."""
    offset = 2
    while 0 <= (offset := data.find(b"\xff", offset)) < len(data) - 9:
        marker = data[offset + 1]
        if marker in _START_OF_FRAME_MARKERS:
            _check_frame_size(*struct.unpack_from(">HHB", data, offset + 5))
            return data
        # Stray bytes between segments are skipped, as in libjpeg.
        has_length = marker >= 0xC0 and not 0xD0 <= marker <= 0xD9 and marker != 0xFF
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4]) if has_length else 1
    raise InputError(Code.UNREADABLE_FILE, "The JPEG pixel data has no frame header.")


def _check_frame_size(rows: int, columns: int, sample_count: int) -> None:
    check_size(rows, columns)
    if sample_count > _MAX_SAMPLES_PER_PIXEL or min(rows, columns) <= 0:
        raise InputError(Code.UNREADABLE_FILE, f"The pixel data declares {columns} x {rows} x {sample_count} samples.")


@dataclass(frozen=True)
class Jpeg2000Frame:
    """An encoded JPEG 2000 frame and the values in its header (ITU-T T.800, A.5.1 and A.6.1)."""

    data: bytes
    shape: tuple[int, int]
    bits: int
    signed: bool
    levels: int  # resolution levels that can be skipped: 0 unless it is grey, reversible and a single tile

    @staticmethod
    def from_bytes(data: bytes) -> Jpeg2000Frame:
        """Parse the header in `data`. Raises `InputError` if it is missing or exceeds the size limits."""
        start = data.find(_SIZ)
        if not 0 <= start <= len(data) - 45:
            raise InputError(Code.UNREADABLE_FILE, "The JPEG 2000 pixel data has no header.")
        right, bottom, left, top, *tile, sample_count, depth, subsampling = struct.unpack_from(
            ">6I8xHBH", data, start + 8
        )
        _check_frame_size(bottom - top, right - left, sample_count)
        offset = start + 2
        coding_styles = []
        while offset < len(data) and (marker := data[offset : offset + 2]) != _SOD:
            if marker in (_COD, _COC):
                coding_styles.append(data[offset : offset + 14])
            offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
        is_single_grey_tile = (
            (left, top, sample_count, subsampling) == (0, 0, 1, 0x0101) and tile[0] >= right and tile[1] >= bottom
        )
        is_reversible = len(coding_styles) == 1 and coding_styles[0][:2] == _COD and coding_styles[0][13:] == b"\x01"
        levels = coding_styles[0][9] if is_single_grey_tile and is_reversible else 0
        return Jpeg2000Frame(data, (bottom - top, right - left), (depth & 0x7F) + 1, depth > 0x7F, levels)

    def decode_reduced(self, level_count: int) -> Frame:
        """Decode the stored values at 1 / 2**`level_count` of the resolution, which skips most of the decoding."""
        rows, columns = (-(-side >> level_count) for side in self.shape)
        with translate_decoding_errors("pixel data"):
            image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(self.data[self.data.find(_SIZ) :]))
            # Pillow rounds the reduced size to the nearest, where the standard rounds it up.
            image._size = (columns << level_count, rows << level_count)
            image.reduce = level_count
            scaled = np.asarray(image)
        # Pillow makes the values unsigned, and shifts them left to fill their type.
        unsigned = (scaled >> (8 * scaled.itemsize - self.bits)).astype(np.int32)
        return np.asarray(unsigned - (self.signed << (self.bits - 1)))


def get_reducible_frame(dataset: Dataset) -> Jpeg2000Frame | None:
    """Return the frame of a lossless JPEG 2000 file that can be decoded at a lower resolution, or None."""
    syntax = get_transfer_syntax(dataset)
    is_tagged_lossless = syntax in uid.JPEG2000TransferSyntaxes and get_text(dataset, "LossyImageCompression") == "00"
    if syntax not in _LOSSLESS_JPEG_2000_SYNTAXES and not is_tagged_lossless:
        return None
    frame = Jpeg2000Frame.from_bytes(_split_encoded_frames(dataset)[0])
    return frame if frame.levels and frame.bits <= 16 else None
