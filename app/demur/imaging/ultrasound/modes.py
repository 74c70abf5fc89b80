"""Detects from the pixels a clip that is not a single B-mode view: a trace, colour Doppler or a split screen."""

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.imaging.raster import find_off_tint_pixels
from demur.schemas.results import ClipExclusionReason

_WIDTH_PX = 160
_HEIGHT_PX = 40
_MAX_SHIFT_PX = 24
_MAX_SPECTRUM_MEDIAN = 32
_MAX_NOTCH_FRACTION = 0.35  # of the sector's height: the deepest notch that a dark near field leaves in one sector
_TINT_TOLERANCE = 28  # in 8-bit Cr and Cb
_MIN_DOPPLER_FRACTION = 0.002


def detect_trace_mode(frames: NDArray[np.uint8], motion_mask: NDArray[np.bool_]) -> ClipExclusionReason | None:
    """Return M-mode or spectral Doppler if the horizontal axis is time, else None. A spectrum is mostly dark."""
    left, top, width, height = cv2.boundingRect(motion_mask.view(np.uint8))
    cropped = frames[:, top : top + height, left : left + width]
    thumbnails = np.array(
        [cv2.resize(frame, (_WIDTH_PX, _HEIGHT_PX), interpolation=cv2.INTER_AREA) for frame in cropped], "f"
    )
    thumbnails = thumbnails[
        np.r_[True, np.diff(thumbnails, axis=0).any(axis=(1, 2))]
    ]  # drop the repeated frames of a low frame rate
    if len(thumbnails) < 4 or not (_is_sweeping(thumbnails) or _is_scrolling(thumbnails)):
        return None
    return (
        ClipExclusionReason.SPECTRAL_DOPPLER
        if np.median(frames[-1][motion_mask]) < _MAX_SPECTRUM_MEDIAN
        else ClipExclusionReason.M_MODE
    )


def _is_sweeping(frames: NDArray[np.float32]) -> bool:
    """Return whether each column changes at only one time, when the cursor passes it."""
    change = np.square(np.diff(frames, axis=0)).sum(axis=1)  # (steps, columns)
    in_two_steps = np.sort(change, axis=0)[-2:].sum(axis=0) > 0.9 * change.sum(axis=0)
    change_steps = np.unique(change.argmax(axis=0)[in_two_steps])
    return len(change_steps) >= 0.6 * len(change) and float(in_two_steps.mean()) > 0.3


def _is_scrolling(frames: NDArray[np.float32]) -> bool:
    """Return whether nearly every frame is the previous frame shifted to the left."""
    overlap_px = _WIDTH_PX - _MAX_SHIFT_PX
    previous = frames[:-1]
    current = frames[1:, :, :overlap_px]
    errors = np.array(
        [
            np.square(previous[:, :, shift : shift + overlap_px] - current).mean(axis=(1, 2))
            for shift in range(_MAX_SHIFT_PX)
        ]
    )
    return bool(np.mean(errors.min(axis=0) < 0.4 * errors[0]) >= 0.8)


def has_colour_flow(frames: NDArray[np.uint8], sector: NDArray[np.bool_]) -> bool:
    """Return whether `sector` has patches of colour that a tint, with one colour per brightness, does not explain."""
    in_sector = np.broadcast_to(sector, frames.shape[:3])[:, ::2, ::2]
    if not in_sector.any():
        return False
    colour_mask = np.zeros(in_sector.shape, np.uint8)
    colour_mask[in_sector] = find_off_tint_pixels(frames[:, ::2, ::2][in_sector], _TINT_TOLERANCE)
    # Eroding removes coloured lines and markers.
    patches = cv2.erode(colour_mask.reshape(-1, in_sector.shape[2]), np.ones((2, 2), np.uint8))
    return bool(patches.sum() > _MIN_DOPPLER_FRACTION * in_sector.sum())


def is_split_screen(motion_mask: NDArray[np.bool_]) -> bool:
    """Return whether there are several sectors, side by side or stacked. One sector widens from a single apex."""
    left, top, width, height = cv2.boundingRect(motion_mask.view(np.uint8))
    cropped = motion_mask[top : top + height, left : left + width]
    depth = np.where(cropped.any(axis=0), cropped.argmax(axis=0), height)  # the first moving row of each column
    notch = depth - np.maximum(np.minimum.accumulate(depth), np.minimum.accumulate(depth[::-1])[::-1])
    is_side_by_side = notch[width // 4 : width - width // 4] > _MAX_NOTCH_FRACTION * height
    span = np.where(cropped.any(axis=1), width - cropped[:, ::-1].argmax(axis=1) - cropped.argmax(axis=1), 0)
    above = np.maximum.accumulate(span)
    below = np.maximum.accumulate(span[::-1])[::-1]
    is_stacked = (span < 0.5 * width) & (np.minimum(above, below) > 0.85 * width)
    return bool(is_side_by_side.any() or is_stacked[height // 3 : height - height // 3].any())
