"""Decodes PNG, JPEG and other raster images as a viewer displays them."""

import io
import re
from typing import Any, cast, override

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import (
    ExifTags,
    Image,
    ImageFile,
    ImageOps,
    ImageSequence,
    MpoImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from demur.errors import Code, InputError, translate_decoding_errors
from demur.imaging.limits import MAX_PIXELS, check_size

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")
_WHITE_IS_ZERO = 0
_REDUCED_OR_MASK_BITS = 0b101  # of the TIFF tag NewSubfileType
_REDUCED_SUBFILE_TYPE = 2
_MP_ENTRY_TAG = 0xB002  # the list of images in a multi-picture JPEG
_PNG_BIT_DEPTH_OFFSET = 24
_LUMA_BIN_COUNT = 32


def to_grey(image: NDArray[Any]) -> NDArray[Any]:
    """Convert an RGB image to grey. A grey image is returned unchanged."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image


def find_off_tint_pixels(rgb: NDArray[np.uint8], tolerance: int) -> NDArray[np.bool_]:
    """Return which of the (n, 3) pixels deviate from the mean chroma at their luma by more than `tolerance`.

    In a tinted image each luma has one colour, so no pixel deviates.
    """
    luma, *chromas = cv2.cvtColor(rgb[None], cv2.COLOR_RGB2YCrCb)[0].T
    luma_bin = luma // (256 // _LUMA_BIN_COUNT)
    bin_sizes = np.bincount(luma_bin, minlength=_LUMA_BIN_COUNT).clip(min=1)
    mean_chromas = [
        (np.bincount(luma_bin, chroma, minlength=_LUMA_BIN_COUNT) / bin_sizes).astype(np.float32) for chroma in chromas
    ]
    return np.asarray(
        (abs(chromas[0] - mean_chromas[0][luma_bin]) > tolerance)
        | (abs(chromas[1] - mean_chromas[1][luma_bin]) > tolerance)
    )


def is_still_gif(data: bytes) -> bool:
    """Return whether `data` is a GIF of one frame. A truncated GIF is not, since it may be the start of a clip."""
    if not data.startswith(b"GIF8") or is_truncated_gif(data):
        return False
    image = _open_image(io.BytesIO(data))
    with translate_decoding_errors("image"):
        return not getattr(image, "is_animated", False)


def is_truncated_gif(data: bytes) -> bool:
    """Return whether `data` is a GIF without its trailer."""
    return data.startswith(b"GIF8") and not data.rstrip(b"\0\r\n").endswith(b"\0;")


def read_raster_image(data: bytes) -> NDArray[Any]:
    """Decode a raster image at its stored bit depth, and apply its EXIF orientation.

    Returns grey values as (rows, columns), or RGB as (rows, columns, 3). Raises `InputError` if the file is damaged,
    truncated or too large, or holds more than one image.
    """
    stream = _EofTrackingStream(data)
    image = _open_image(stream)
    with translate_decoding_errors("image"):
        page_index = _select_only_image(image)
        check_size(image.height, image.width)
        tiff_tags = getattr(image, "tag_v2", {})
        is_16_bit_tiff = tiff_tags.get(TiffImagePlugin.BITSPERSAMPLE, ())[:1] == (16,)
        is_16_bit_png = image.format == "PNG" and data[_PNG_BIT_DEPTH_OFFSET] == 16
        _load_upright(image, stream)
        if (is_16_bit_tiff or is_16_bit_png) and image.mode.startswith("RGB"):
            return _decode_48_bit_rgb(data, page_index)
        if not image.mode.startswith(("I", "F")):
            expanded = image.convert("RGBA") if image.has_transparency_data else image
            return np.asarray(expanded.convert("L" if expanded.mode in ("1", "L") else "RGB"))
        grey = np.asarray(image, np.uint16 if image.mode.startswith("I;16") else np.float32)
    if grey.dtype.kind == "f":
        grey = np.nan_to_num(grey, posinf=0, neginf=0)
    # Pillow applies this tag up to 8 bits only.
    is_inverted = tiff_tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return np.subtract(grey.max(), grey) if is_inverted else grey


class _EofTrackingStream(io.BytesIO):
    """Records whether a reader needed bytes past the end. Pillow has no exception type for a truncated file."""

    reached_eof = False

    @override
    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        # A decoder may request MAXBLOCK bytes however few it needs, so a short block shows nothing until it is empty.
        is_short_read = size is not None and len(data) < size and size != ImageFile.MAXBLOCK
        if is_short_read or (not data and self.tell() >= len(self.getvalue())):
            self.reached_eof = True
        return data


def _open_image(stream: io.BytesIO) -> ImageFile.ImageFile:
    """Parse the image header and check the declared size. No pixels are decoded."""
    with translate_decoding_errors("image"):
        try:
            image = Image.open(stream, formats=_FORMATS)
        except Image.DecompressionBombError as error:
            raise InputError(Code.TOO_LARGE, f"The image has more than the limit of {MAX_PIXELS:,} pixels.") from error
        except UnidentifiedImageError as error:
            raise InputError(Code.UNREADABLE_FILE, "The image header is damaged or truncated.") from error
    check_size(image.height, image.width)
    return image


def _load_upright(image: ImageFile.ImageFile, stream: _EofTrackingStream) -> None:
    """Decode the pixels of `image` from `stream`, and apply the EXIF orientation in place."""
    stream.reached_eof = False
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except OSError as error:
        if stream.reached_eof:
            raise InputError(Code.INCOMPLETE_FILE, "The image is incomplete: it ends before its pixels do.") from error
        raise


def _decode_48_bit_rgb(data: bytes, page_index: int) -> NDArray[np.uint16]:
    """Decode 16-bit RGB with OpenCV, because Pillow keeps only the high byte of each sample."""
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB
    encoded = np.frombuffer(data, np.uint8)
    if page_index == 0:
        return np.asarray(cv2.imdecode(encoded, flags), np.uint16)
    _, pages = cv2.imdecodemulti(encoded, flags, range=(page_index, page_index + 1))
    return np.asarray(pages[0], np.uint16)


def _select_only_image(image: ImageFile.ImageFile) -> int:
    """Seek to the file's only full-resolution image and return its index. Raise `InputError` if there are several.

    Thumbnails, pyramid levels and masks are not separate images.
    """
    page_index = 0
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        page_indices = _list_full_resolution_pages(image) or [0]
        page_index = page_indices[0]
        image.seek(page_index)
        # ImageJ can store a stack behind one page header.
        description = str(image.tag_v2.get(TiffImagePlugin.IMAGEDESCRIPTION, ""))
        stack = re.match(r"ImageJ=.*\nimages=(\d{1,9})", description)
        has_several_images = len(page_indices) > 1 or (stack is not None and int(stack[1]) > 1)
    elif isinstance(image, MpoImagePlugin.MpoImageFile):
        entries = (image.mpinfo or {})[_MP_ENTRY_TAG][1:]
        has_several_images = not all("Thumbnail" in entry["Attribute"]["MPType"] for entry in entries)
    else:
        has_several_images = getattr(image, "is_animated", False)
    if has_several_images:
        raise InputError(
            Code.UNSUPPORTED_ENCODING,
            f"The {image.format} file holds several pages or frames. Save each radiograph as a separate file.",
        )
    return page_index


def _list_full_resolution_pages(image: TiffImagePlugin.TiffImageFile) -> list[int]:
    """Return the indices of the pages that are not marked as reduced or as masks. The search stops at the second."""
    page_indices = []
    for index, page in enumerate(ImageSequence.Iterator(image)):
        check_size(0, 0, index + 1)
        tags = cast(TiffImagePlugin.TiffImageFile, page).tag_v2
        is_auxiliary = tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK_BITS
        if not is_auxiliary and tags.get(ExifTags.Base.SubfileType) != _REDUCED_SUBFILE_TYPE:
            page_indices.append(index)
        if len(page_indices) > 1:
            break
    return page_indices
