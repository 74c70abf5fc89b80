"""Parses a DICOM file, and reads elements that may be absent, empty or damaged."""

import io
import math
import zlib
from functools import cache
from typing import Any

from pydicom import DataElement, Dataset, FileDataset, filereader, uid
from pydicom.multival import MultiValue
from pydicom.sequence import Sequence
from pydicom.tag import BaseTag, Tag

from demur.errors import Code, InputError, translate_decoding_errors
from demur.imaging.limits import MAX_INFLATED_BYTES, check_bytes

_PIXEL_DATA = 0x7FE00010
_FLOAT_PIXEL_DATA = (0x7FE00008, 0x7FE00009)
_UNDEFINED_LENGTH = 0xFFFFFFFF
_ITEM = b"\xfe\xff\x00\xe0"
_END_OF_ITEMS = b"\xfe\xff\xdd\xe0"
_DEFLATED_CHUNK_BYTES = 1 << 14  # inflates to 17 MB at most
_TRUNCATED_MESSAGE = "The file is incomplete: it ends before its pixel data does."
_get_tag = cache(Tag)


def parse_dicom(data: bytes) -> Dataset:
    """Parse a DICOM file into a data set that has complete pixel data and a transfer syntax.

    PixelData is a view of `data`, not a copy. Bytes after the pixel data are not read. Raises `InputError` if the file
    is damaged, truncated or has no pixels.
    """
    stream = io.BytesIO(data)
    pixel_elements: list[tuple[str | None, int]] = []

    def is_at_pixel_data(tag: BaseTag, vr: str | None, length: int) -> bool:
        if tag in _FLOAT_PIXEL_DATA:
            raise InputError(Code.UNSUPPORTED_ENCODING, "Pixels are floating-point; Demur reads 8 and 16 bits.")
        if tag == _PIXEL_DATA:
            pixel_elements.append((vr, length))
        return bool(pixel_elements)

    with translate_decoding_errors("DICOM file"):
        try:
            _check_inflated_size(stream)
            dataset = filereader.read_partial(stream, is_at_pixel_data, force=True)
        except InputError:
            raise
        except Exception as error:
            if stream.tell() >= len(data):
                raise InputError(Code.INCOMPLETE_FILE, _TRUNCATED_MESSAGE) from error
            raise
    if not pixel_elements:
        raise _make_missing_pixels_error(dataset)
    vr, length = pixel_elements[-1]
    source: Any = dataset.buffer  # the stream, or what it inflated to
    start = source.tell() + (12 if vr in ("OB", "OW", "UN") else 8)
    pixel_data = _extract_pixel_data(memoryview(source.getvalue())[start:], length)
    dataset[_PIXEL_DATA] = DataElement(_PIXEL_DATA, vr or "OW", pixel_data, already_converted=True)
    if not get_text(dataset.file_meta, "TransferSyntaxUID"):
        syntax = uid.ImplicitVRLittleEndian if dataset.original_encoding[0] else uid.ExplicitVRLittleEndian
        dataset.file_meta.add_new("TransferSyntaxUID", "UI", syntax)
    return dataset


def _check_inflated_size(stream: io.BytesIO) -> None:
    """Raise `InputError` if a deflated file exceeds `MAX_INFLATED_BYTES`. pydicom inflates without a limit."""
    filereader.read_preamble(stream, force=True)
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        size = 0
        while not inflater.eof and (chunk := stream.read(_DEFLATED_CHUNK_BYTES)):
            size += len(inflater.decompress(chunk))
            check_bytes("inflated DICOM file", size, MAX_INFLATED_BYTES)
    stream.seek(0)


def _make_missing_pixels_error(dataset: FileDataset) -> InputError:
    class_name = get_sop_class_name(dataset)
    if "Storage" in class_name and "Image" not in class_name:
        return InputError(Code.NOT_AN_IMAGE, f"A DICOM file of the class '{class_name}' holds no pixels.")
    return InputError(Code.INCOMPLETE_FILE, "The file has no pixel data: it is only a header, or is truncated.")


def _extract_pixel_data(remaining: memoryview, length: int) -> memoryview:
    """Return the PixelData value at the start of `remaining`. A value of undefined `length` ends in a delimiter."""
    if length == _UNDEFINED_LENGTH:
        length = 0
        while remaining[length : length + 4] == _ITEM:
            length += 8 + int.from_bytes(remaining[length + 4 : length + 8], "little")
        if remaining[length : length + 4] != _END_OF_ITEMS:
            length = bytes(remaining).find(_END_OF_ITEMS)  # some writers get an item's length wrong
    if length == 0:
        raise InputError(Code.INCOMPLETE_FILE, "The file has no pixel data: the element is empty.")
    if not 0 < length <= len(remaining):
        raise InputError(Code.INCOMPLETE_FILE, _TRUNCATED_MESSAGE)
    return remaining[:length]


def get_value(dataset: Dataset, keyword: str) -> Any:
    """Return the element's value, or None. Raises `InputError` if it is damaged, since pydicom parses lazily."""
    tag = _get_tag(keyword)
    if tag not in dataset.keys():  # noqa: SIM118 - most tags are absent, and this is the fastest test for that
        return None
    with translate_decoding_errors(f"DICOM tag {keyword}"):
        return dataset[tag].value


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the element as text, or "" if it is absent. Multiple values are joined by backslashes."""
    raw_value = get_value(dataset, keyword)
    return "\\".join(map(str, raw_value)) if isinstance(raw_value, MultiValue) else str(raw_value or "").strip()


def get_numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return the element's values, or an empty list if it is absent, empty, damaged or not finite numbers."""
    try:
        raw_value = get_value(dataset, keyword)
        values = [float(item) for item in (raw_value if isinstance(raw_value, MultiValue | list) else [raw_value])]
    except InputError, TypeError, ValueError, OverflowError:
        return []
    return values if all(map(math.isfinite, values)) else []


def get_number(dataset: Dataset, keyword: str, default: float = 0) -> float:
    """Return the element's first numeric value, or `default`."""
    return next(iter(get_numbers(dataset, keyword)), default)


def get_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of a sequence element, or an empty list."""
    raw_value = get_value(dataset, keyword)
    return list(raw_value) if isinstance(raw_value, Sequence) else []


def get_sop_class_name(dataset: Dataset) -> str:
    """Return the standard name of the SOP class."""
    return uid.UID(get_text(dataset, "SOPClassUID") or get_text(dataset.file_meta, "MediaStorageSOPClassUID")).name


def get_transfer_syntax(dataset: Dataset) -> uid.UID:
    return uid.UID(get_text(dataset.file_meta, "TransferSyntaxUID"))


def get_frame_count(dataset: Dataset) -> int:
    return max(1, int(get_number(dataset, "NumberOfFrames")))
