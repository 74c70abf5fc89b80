"""The radiograph files that the benchmarks time."""

import io
import os
from functools import cache
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pydicom
from pydicom import uid

from tests.samples import encode_rle, make_dicom, read_public_file


def make_enlarged_radiograph(rows, columns):
    """Return a real radiograph, resized to `rows` x `columns` in 12 bits."""
    stored = pydicom.dcmread(io.BytesIO(read_public_file("RG1_UNCR.dcm"))).pixel_array
    resized = cv2.resize(4095 - (stored / 30_000).clip(0, 1) * 4095, (columns, rows), interpolation=cv2.INTER_CUBIC)
    return resized.clip(0, 4095).round().astype(np.uint16)


@cache
def make_typical_radiographs():
    """Return typical radiograph files by name. The baseline JPEG is included only if DEMUR_DATA is set."""
    pixels = make_enlarged_radiograph(2500, 2048)
    encodings = {
        "uncompressed": (uid.ExplicitVRLittleEndian, None),
        "lossless JPEG": (
            uid.JPEGLosslessSV1,
            lambda frame: imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=12),
        ),
        "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        "RLE": (uid.RLELossless, encode_rle),
        "lossless JPEG 2000": (
            uid.JPEG2000Lossless,
            lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", bitspersample=12),
        ),
    }
    files = {f"2500x2048 {name}": make_dicom(pixels, *encoding, BitsStored=12) for name, encoding in encodings.items()}
    files["1955x1841 lossy JPEG 2000"] = read_public_file("RG1_J2KI.dcm")
    if data := os.environ.get("DEMUR_DATA"):
        files["1024x1024 baseline JPEG"] = Path(data, "dicom", "cr_chest_jpeg.dcm").read_bytes()
    return files
