"""Finds the ultrasound sector from motion, since the text around it is static."""

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.imaging.ultrasound.cine import TissueBox

_MAX_BLACK_LEVEL = 3  # lossy compression raises black up to this value


def find_motion_mask(frames: NDArray[np.uint8], tissue: TissueBox | None) -> NDArray[np.bool_] | None:
    """Return a (rows, columns) mask of the large moving regions in grey `frames`, or None if nothing moves."""
    motion = frames.std(axis=0, dtype=np.float32)
    is_moving = motion > max(0.7, 0.04 * float(np.quantile(motion[::4, ::4], 0.98)))
    if tissue is not None:
        rows, columns = is_moving.shape
        left, top, right, bottom = (np.array(tissue) * (columns, rows, columns, rows)).round().astype(int)
        is_moving = np.pad(is_moving[top:bottom, left:right], ((top, rows - bottom), (left, columns - right)))
    return _select_large_regions(is_moving)


def find_still_sector(grey: NDArray[np.uint8]) -> NDArray[np.bool_] | None:
    """Return the mask of the non-black sector in a still image, or None. Text that touches the sector is included."""
    region_mask = _select_large_regions(grey > _MAX_BLACK_LEVEL)
    return None if region_mask is None else compute_sector_mask(region_mask)


def compute_sector_mask(region_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the convex hull of `region_mask`."""
    contours, _ = cv2.findContours(region_mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return np.asarray(
        cv2.fillConvexPoly(np.zeros(region_mask.shape, np.uint8), cv2.convexHull(np.concatenate(contours)), 1) > 0
    )


def _select_large_regions(mask: NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    """Return the filled large regions of `mask`, or None if the regions cover under 2% of it."""
    # The mask also covers the ECG trace, the clock and the counters, but they are thin.
    kernel_size = max(3, max(mask.shape) // 60) | 1
    opened = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, np.ones((kernel_size, kernel_size), np.uint8))
    contours, _ = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) for contour in contours]
    if sum(areas) < 0.02 * mask.size:
        return None
    large_contours = [contour for contour, area in zip(contours, areas, strict=True) if area >= 0.15 * max(areas)]
    return np.asarray(cv2.drawContours(np.zeros_like(opened), large_contours, -1, 1, cv2.FILLED) > 0)


def crop_to_sector(frames: NDArray[np.uint8], sector: NDArray[np.bool_], size: int) -> NDArray[np.uint8]:
    """Return (frames, size, size): the sector centred on black, with its aspect ratio preserved."""
    left, top, width, height = cv2.boundingRect(sector.view(np.uint8))
    side = max(width, height)
    top_padding = (side - height) // 2
    left_padding = (side - width) // 2
    cropped = (frames * sector)[:, top : top + height, left : left + width]
    square = np.pad(
        cropped, ((0, 0), (top_padding, side - height - top_padding), (left_padding, side - width - left_padding))
    )
    interpolation = cv2.INTER_AREA if side > size else cv2.INTER_LINEAR
    return np.stack([cv2.resize(frame, (size, size), interpolation=interpolation) for frame in square]).astype(np.uint8)
