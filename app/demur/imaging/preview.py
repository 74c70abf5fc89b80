"""Encodes pixels as PNG images for a web page."""

import base64
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.imaging.ultrasound.published import to_grey_frames

_DATA_URL_PREFIX = "data:image/png;base64,"


def encode_png(grey: NDArray[np.uint8]) -> bytes:
    """Return `grey` as a PNG file."""
    return cv2.imencode(".png", grey)[1].tobytes()


def encode_preview(pixels: NDArray[Any]) -> str:
    """Return `pixels` as a PNG data URL. The frames of a clip are placed side by side."""
    image = np.concatenate(to_grey_frames(pixels), axis=1) if pixels.ndim > 2 else pixels.round().astype(np.uint8)
    return _DATA_URL_PREFIX + base64.b64encode(encode_png(image)).decode()
