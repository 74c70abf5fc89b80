"""Fingerprints of an image's pixels, which identify it in another file format."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

_HASH_SIDE = 16  # a perceptual hash has a bit for each of 16 x 16 spatial frequencies
HASH_BYTES = _HASH_SIDE**2 // 8


def compute_perceptual_hash(pixels: NDArray[Any]) -> bytes:
    """Return the signs of the lowest DCT coefficients of a preprocessed radiograph. Re-encoding changes few of them."""
    reduced = cv2.resize(pixels.astype(np.float32), (2 * _HASH_SIDE, 2 * _HASH_SIDE), interpolation=cv2.INTER_AREA)
    return np.packbits(cv2.dct(reduced)[:_HASH_SIDE, :_HASH_SIDE] > 0).tobytes()


def truncate_digest(digest: bytes) -> int:
    """Return the fingerprint of a network input from its SHA-256 `digest`, of which records keep 64 bits."""
    return int.from_bytes(digest[:8], signed=True)
