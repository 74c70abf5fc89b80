"""Small files that declare, or unpack to, more than a limit allows."""

import io
import struct
import zipfile
import zlib

import imagecodecs
import numpy as np
from pydicom import uid

from tests.samples import JPEG_XL, encode_image, encode_jpeg, make_cine, make_dicom, make_zip

TINY_PIXELS = np.zeros((16, 16), np.uint8)
OVERSIZED_SIDE_PX = 60_000


def make_oversized_encoder(encode, marker, offset, layout):
    """Wrap `encode` so that its stream declares a huge frame, while the DICOM tags stay small."""

    def encode_oversized(frame):
        stream = bytearray(encode(frame))
        struct.pack_into(layout, stream, stream.index(marker) + offset, OVERSIZED_SIDE_PX, OVERSIZED_SIDE_PX)
        return stream

    return encode_oversized


def make_oversized_png():
    data = bytearray(encode_image(TINY_PIXELS))
    struct.pack_into(">II", data, 16, 9000, 9000)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


def make_oversized_gif():
    data = bytearray(encode_image(TINY_PIXELS, "GIF"))
    struct.pack_into("<HH", data, 6, 12_000, 12_000)
    return bytes(data)


def make_deflate_bomb():
    """Return a valid file header followed by 4 GB of deflated zeros."""
    data = make_dicom(TINY_PIXELS, uid.DeflatedExplicitVRLittleEndian)
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    block = compressor.compress(bytes(10_000_000)) + compressor.flush(zlib.Z_FULL_FLUSH)
    return data[: 144 + int.from_bytes(data[140:144], "little")] + 400 * block + compressor.flush()


def make_zip_with_declared_size(size, member_count):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for index in range(member_count):
            archive.writestr(str(index), make_dicom(TINY_PIXELS))
            archive.infolist()[-1].file_size = size
    return stream.getvalue()


OVERSIZED = {
    "DICOM pixels": lambda: make_dicom(TINY_PIXELS, Rows=OVERSIZED_SIDE_PX, Columns=OVERSIZED_SIDE_PX),
    "DICOM frames": lambda: make_cine(TINY_PIXELS[None], NumberOfFrames=2_000_000_000),
    "deflated DICOM": make_deflate_bomb,
    "JPEG in DICOM": lambda: make_dicom(
        TINY_PIXELS, uid.JPEGBaseline8Bit, make_oversized_encoder(encode_jpeg, b"\xff\xc0", 5, ">HH")
    ),
    "JPEG-LS in DICOM": lambda: make_dicom(
        TINY_PIXELS, uid.JPEGLSLossless, make_oversized_encoder(imagecodecs.jpegls_encode, b"\xff\xf7", 5, ">HH")
    ),
    "JPEG 2000 in DICOM": lambda: make_dicom(
        TINY_PIXELS,
        uid.JPEG2000Lossless,
        make_oversized_encoder(imagecodecs.jpeg2k_encode, b"\xff\x4f\xff\x51", 8, ">II"),
    ),
    "PNG": make_oversized_png,
    "GIF": make_oversized_gif,
    "one file in a zip": lambda: make_zip_with_declared_size(3_000_000_000, 1),
    "unpacked size": lambda: make_zip_with_declared_size(900_000_000, 10),
    "files in a zip": lambda: make_zip({str(index): b"" for index in range(10_001)}),
    "zip nesting": lambda: make_zip({"a": make_zip({"b": make_zip({"c": make_dicom(TINY_PIXELS)})})}),
}


def make_oversized_jpeg_xl():
    return make_dicom(TINY_PIXELS, JPEG_XL, lambda _: imagecodecs.jpegxl_encode(np.zeros((500, 500), np.uint8)))
