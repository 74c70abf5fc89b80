"""Detects a file's format from its first bytes. File names and content types are ignored."""

import re
from enum import Enum, auto

from demur.errors import Code, InputError


class FileFormat(Enum):
    DICOM = auto()
    RASTER = auto()
    VIDEO = auto()
    ZIP = auto()


# DICOM comes first: its 128-byte preamble may hold a TIFF header.
_SIGNATURES = [
    (FileFormat.DICOM, rb".{128}DICM"),
    (FileFormat.RASTER, rb"\x89PNG\r\n|\xff\xd8\xff|II\*\x00|MM\x00\*|BM.{4}\x00{4}|RIFF.{4}WEBP"),
    (FileFormat.VIDEO, rb".{4}(ftyp(?!hei|mif1|avif)|moov|mdat|wide)|RIFF.{4}AVI |\x1aE\xdf\xa3|GIF8[79]a"),
    (FileFormat.ZIP, rb"PK(\x03\x04|\x05\x06)"),
    # Without a preamble, a data set starts with a low element of group 0002 or 0008.
    (FileFormat.DICOM, rb"[\x02\x08]\x00[\x00-\x20]\x00"),
]
HEAD_BYTES = 132


def detect_format(data: bytes) -> FileFormat | None:
    """Return the format whose signature `data` starts with, or None."""
    head = data[:HEAD_BYTES]
    return next((file_format for file_format, pattern in _SIGNATURES if re.match(pattern, head, re.DOTALL)), None)


def require_format(data: bytes) -> FileFormat:
    """Return the format of `data`. Raises `InputError` if it is empty or has an unsupported format."""
    if not data:
        raise InputError(Code.EMPTY_INPUT, "The file is empty.")
    file_format = detect_format(data)
    if file_format is None:
        raise InputError(
            Code.UNSUPPORTED_FORMAT,
            "The file is not DICOM, an image (PNG, JPEG, TIFF, BMP, WebP), "
            "a video (MP4, MOV, AVI, WebM, MKV, GIF) or a zip.",
        )
    return file_format
