"""A cine from any container: timed frames that are downsampled as they are decoded, and the cardiac period."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.errors import Code, InputError

# Nothing later than this is decoded. It holds three beats at 45 a minute.
SPAN_MS = 4200.0
# Frames are downsampled to this longer side, which keeps a sector of half the frame above 224 px.
WORKING_PX = 480
PERIOD_RANGE_MS = (270.0, 2000.0)  # 220 to 30 beats a minute
_THUMBNAIL_PX = 40
_DELAY_STEP_MS = 10.0
_DRIFT_SIGMA_MS = 200.0

TissueBox = tuple[float, float, float, float]  # left, top, right, bottom, as fractions of the frame


@dataclass(frozen=True)
class Cine:
    times_ms: NDArray[np.float64]  # (frames,), from 0
    frame: Callable[[int], NDArray[np.uint8]]  # (rows, columns, 3) RGB, with square pixels
    native_count: int  # the number of frames that the file has in that time, which can exceed len(times_ms)
    stored: Callable[[list[int]], Iterable[NDArray[np.uint8]]]  # the RGB frames at ascending indices, not resized
    pixel_aspect: float  # a stored pixel's height over its width
    period_ms: float | None = None  # one heart cycle, where the tags give it
    tissue: TissueBox | None = None

    def read_native_frames(self, indices: list[int]) -> Iterable[NDArray[np.uint8]]:
        """Return the full-size frames at the ascending `indices`, with square pixels."""
        return (resample_to_square_pixels(frame, self.pixel_aspect) for frame in self.stored(indices))

    def find_nearest_frames(self, times_ms: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the index of the frame nearest to each of `times_ms`."""
        return np.asarray(abs(self.times_ms - times_ms[:, None]).argmin(axis=1))

    def stack_frames(self, indices: NDArray[np.intp]) -> NDArray[np.uint8]:
        """Return the frames at `indices` as one array. Raises `InputError` if they differ in size."""
        frames = [self.frame(int(index)) for index in indices]
        if len({frame.shape for frame in frames}) > 1:
            raise InputError(Code.UNREADABLE_FILE, "The clip's frames differ in size.")
        return np.stack(frames)


def downsample_frame(frame: NDArray[Any], pixel_aspect: float = 1) -> NDArray[Any]:
    """Resize to square pixels and a longer side of at most `WORKING_PX`. `pixel_aspect` is height over width."""
    height = frame.shape[0] * pixel_aspect
    width = frame.shape[1]
    scale = min(1, WORKING_PX / max(height, width))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def resample_to_square_pixels(frame: NDArray[Any], pixel_aspect: float) -> NDArray[Any]:
    """Scale the height of `frame` by `pixel_aspect`, a pixel's height over its width."""
    rows, columns = frame.shape[:2]
    return frame if pixel_aspect == 1 else cv2.resize(frame, (columns, max(1, round(rows * pixel_aspect))))


def estimate_period_ms(frames: NDArray[np.uint8], times_ms: NDArray[np.float64]) -> float | None:
    """Return the shortest delay in ms after which the frames nearly repeat, or None if they never do.

    This is the YIN pitch detector on frames: the mean squared difference at each delay, divided by its running mean.
    """
    size = (_THUMBNAIL_PX, _THUMBNAIL_PX)
    thumbnails = np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA).ravel() for frame in frames])
    # Subtract each pixel's running mean. Breathing and probe drift would make two beats match better than one.
    smoothing_weights = np.exp(-0.5 * ((times_ms - times_ms[:, None]) / _DRIFT_SIGMA_MS) ** 2)
    centred = thumbnails - smoothing_weights / smoothing_weights.sum(axis=1, keepdims=True) @ thumbnails
    gram = centred @ centred.T
    distances = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
    # A delay counts only while a quarter of a second of the clip still overlaps itself.
    delays = np.arange(_DELAY_STEP_MS, min(PERIOD_RANGE_MS[1], times_ms[-1] - 250), _DELAY_STEP_MS)
    if len(delays) == 0:
        return None
    delayed_distances = [
        np.interp(start + delays, times_ms, row, right=np.nan) for start, row in zip(times_ms, distances, strict=True)
    ]
    difference = np.nanmean(delayed_distances, axis=0)
    relative = difference / np.maximum(np.cumsum(difference) / np.arange(1, len(delays) + 1), 1e-9)
    inner = np.arange(1, len(delays) - 1)
    minima = inner[(difference[inner] < difference[inner - 1]) & (difference[inner] <= difference[inner + 1])]
    minima = minima[(delays[minima] >= PERIOD_RANGE_MS[0]) & (relative[minima] < 0.9)]
    if len(minima) == 0:
        return None
    # Two beats match about as well as one, so take the first minimum that is nearly the lowest.
    lowest = relative[minima].min()
    return float(delays[minima[relative[minima] <= lowest + 0.5 * (1 - lowest)][0]])
