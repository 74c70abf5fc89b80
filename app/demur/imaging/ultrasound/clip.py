"""Preprocesses a cine to the input of an echo network: the grey sector over one cardiac cycle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.imaging.dicom.header import ImageHeader
from demur.imaging.ultrasound.cine import Cine, downsample_frame, estimate_period_ms
from demur.imaging.ultrasound.modes import detect_trace_mode, has_colour_flow, is_split_screen
from demur.imaging.ultrasound.published import preprocess_published_clip, preprocess_view_frames
from demur.imaging.ultrasound.sector import compute_sector_mask, crop_to_sector, find_motion_mask, find_still_sector
from demur.schemas.preprocessing import ClipMethod, ClipPreprocessing
from demur.schemas.results import ClipExclusionReason

CYCLES = 1.1
_MIN_FRAMES = 8
_MIN_DURATION_MS = 300
_MIN_CYCLES = 0.75
# If the frames never repeat, the clip holds about one beat, or 60 beats a minute are assumed.
_DEFAULT_PERIOD_MS = 1000.0
_SAMPLE_FRAME_COUNT = 16
_LATER_FRAME_COUNT = 4


@dataclass(frozen=True)
class Clip:
    pixels: NDArray[np.uint8]  # (frames, size, size), or (inputs, *input_shape) for a published network
    period_ms: float | None
    header: ImageHeader
    view_frames: NDArray[np.uint8] | None = None  # (frames, 3, size, size), if there is a view classifier
    view_probabilities: dict[str, float] | None = None  # set once the classifier has run on `view_frames`


@dataclass(frozen=True)
class ExcludedClip:
    reason: ClipExclusionReason
    header: ImageHeader


def preprocess_clip(cine: Cine, configs: Sequence[ClipPreprocessing], header: ImageHeader) -> Clip | ExcludedClip:
    """Return the network inputs for `cine`, or the reason why it is not a usable B-mode clip.

    `configs` holds the grading network's configuration, then the view classifier's if there is one. With the
    classifier's alone, `pixels` are the view frames.
    """
    clip = _preprocess_b_mode(cine, configs[0], header)
    if len(configs) == 1 or isinstance(clip, ExcludedClip):
        return clip
    return replace(clip, view_frames=preprocess_view_frames(cine.native_count, cine.stored, configs[1]))


def _preprocess_b_mode(cine: Cine, config: ClipPreprocessing, header: ImageHeader) -> Clip | ExcludedClip:
    frame_count = len(cine.times_ms)
    duration_ms = float(cine.times_ms[-1])
    if frame_count == 1:
        return ExcludedClip(ClipExclusionReason.STILL, header)
    if frame_count < _MIN_FRAMES or duration_ms < max(_MIN_DURATION_MS, _MIN_CYCLES * (cine.period_ms or 0)):
        return ExcludedClip(ClipExclusionReason.TOO_SHORT, header)

    def sample_cycle(period_ms: float | None, frames: int) -> NDArray[np.uint8]:
        span_ms = min(duration_ms, CYCLES * (period_ms or _DEFAULT_PERIOD_MS))
        return cine.stack_frames(cine.find_nearest_frames(np.linspace(0, span_ms, frames)))

    sample = sample_cycle(cine.period_ms, _SAMPLE_FRAME_COUNT)
    grey = _convert_to_grey(sample)
    motion_mask = find_motion_mask(grey, cine.tissue)
    if motion_mask is None:
        return ExcludedClip(ClipExclusionReason.NO_MOTION, header)
    sector = compute_sector_mask(motion_mask)
    if mode := detect_trace_mode(grey, sector):
        return ExcludedClip(mode, header)
    if has_colour_flow(sample, sector):
        return ExcludedClip(ClipExclusionReason.COLOUR_DOPPLER, header)
    if is_split_screen(motion_mask):
        return ExcludedClip(ClipExclusionReason.SPLIT_SCREEN, header)
    if config.method is not ClipMethod.CYCLE:
        # A published network's windows extend past the first cycle, where colour may have been switched on.
        if has_colour_flow(sample_cycle(duration_ms, _LATER_FRAME_COUNT + 1)[1:], sector):
            return ExcludedClip(ClipExclusionReason.COLOUR_DOPPLER, header)
        if config.method is ClipMethod.VIEW_FRAMES:
            view_frames = preprocess_view_frames(cine.native_count, cine.stored, config)
            return Clip(view_frames, cine.period_ms, header, view_frames)
        pixels = preprocess_published_clip(cine.native_count, cine.read_native_frames, sector, config)
        return (
            ExcludedClip(ClipExclusionReason.TOO_SHORT, header)
            if pixels is None
            else Clip(pixels, cine.period_ms, header)
        )
    period_ms = cine.period_ms
    if period_ms is None:
        indices = np.unique(cine.find_nearest_frames(np.arange(0, duration_ms, 30.0)))
        period_ms = estimate_period_ms(_convert_to_grey(cine.stack_frames(indices)) * sector, cine.times_ms[indices])
    return Clip(
        crop_to_sector(_convert_to_grey(sample_cycle(period_ms, config.frames)), sector, config.size), period_ms, header
    )


def preprocess_still(grey: NDArray[Any], size: int) -> Clip:
    """Return an image as a clip of one frame, cropped as a cine is, for training a network on stills."""
    if grey.dtype != np.uint8:
        grey = np.asarray(grey.clip(min=0) * (255 / max(float(grey.max()), 1e-6))).round().astype(np.uint8)
    grey = downsample_frame(grey)
    sector = find_still_sector(grey)
    return Clip(
        crop_to_sector(grey[None], np.ones(grey.shape, bool) if sector is None else sector, size), None, ImageHeader()
    )


def _convert_to_grey(frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
    grey = cv2.cvtColor(frames.reshape(-1, *frames.shape[2:]), cv2.COLOR_RGB2GRAY)
    return np.asarray(grey, dtype=np.uint8).reshape(frames.shape[:3])
