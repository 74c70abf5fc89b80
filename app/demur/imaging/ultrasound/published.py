"""Preprocesses a cine as published networks expect it: windows of native frames, masked to the sector."""

from collections.abc import Callable, Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.schemas.preprocessing import ClipMethod, ClipPreprocessing

_WINDOW_COUNT = 4
_VIEW_SPAN_FRAMES = 60
_VIEW_MARGIN = 0.1  # of the central square, on each side

Pixels = NDArray[np.uint8]


def preprocess_published_clip(
    frame_count: int,
    read_native_frames: Callable[[list[int]], Iterable[Pixels]],
    sector: NDArray[np.bool_],
    config: ClipPreprocessing,
) -> Pixels | None:
    """Return BGR inputs of shape (inputs, *config.input_shape), or None if `frame_count` is too low.

    `read_native_frames` returns the full-size RGB frames at a list of ascending indices.
    """
    windows = _select_frame_indices(frame_count, config)
    if windows is None:
        return None
    unique_indices, positions = np.unique(windows, return_inverse=True)
    frames = []
    mask = sector.astype(np.uint8)
    for frame in read_native_frames(unique_indices.tolist()):
        if mask.shape != frame.shape[:2]:
            mask = np.asarray(cv2.resize(mask, frame.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT))
        frames.append(_resize_to_square(cv2.copyTo(frame, mask), config)[..., ::-1])
    return np.ascontiguousarray(np.moveaxis(np.stack(frames)[positions], -1, 1))


def preprocess_view_frames(
    frame_count: int, read_stored_frames: Callable[[list[int]], Iterable[Pixels]], config: ClipPreprocessing
) -> Pixels:
    """Return the view classifier's BGR inputs.

    As in its authors' code, the pixel aspect ratio is ignored, and there is no mask, which lowers its accuracy.
    """
    indices = np.linspace(0, min(frame_count, _VIEW_SPAN_FRAMES) - 1, config.frames).astype(np.intp)
    frames = [
        _resize_central_square(frame, config.size, _VIEW_MARGIN)[..., ::-1]
        for frame in read_stored_frames(np.unique(indices).tolist())
    ]
    return np.ascontiguousarray(np.moveaxis(np.stack(frames), -1, 1))


def to_grey_frames(pixels: Pixels) -> Pixels:
    """Return grey (frames, size, size) for the pixels of any method. Of several windows, the first is used."""
    if pixels.ndim == 3:
        return pixels
    frames = np.moveaxis(pixels[0], 0, -1) if pixels.ndim == 5 else np.moveaxis(pixels, 1, -1)
    return np.stack([cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in frames]).astype(np.uint8)


def _select_frame_indices(frame_count: int, config: ClipPreprocessing) -> NDArray[np.intp] | None:
    """Return native frame indices as (windows, frames), or (frames,) for a per-frame network; None if too few."""
    if config.by_frame:
        return np.linspace(0, frame_count - 1, config.frames).round().astype(np.intp)
    window = np.arange(config.frames) * config.step
    if frame_count < config.frames * config.step and config.method is not ClipMethod.PANECHO:
        return None
    last_start = 0 if config.method is ClipMethod.ECHONET_AS else max(frame_count - 1 - window[-1], 0)
    starts = np.unique(np.linspace(0, last_start, _WINDOW_COUNT).round().astype(np.intp))
    return np.asarray(np.minimum(starts[:, None] + window, frame_count - 1))


def _resize_central_square(frame: cv2.typing.MatLike, size: int, margin: float = 0) -> cv2.typing.MatLike:
    """Return a cubic resize of the central square of `frame`, less the fraction `margin` on each side."""
    rows, columns = frame.shape[:2]
    side = min(rows, columns)
    side -= 2 * round(margin * side)
    top = (rows - side) // 2
    left = (columns - side) // 2
    return cv2.resize(frame[top : top + side, left : left + side], (size, size), interpolation=cv2.INTER_CUBIC)


def _resize_to_square(frame: cv2.typing.MatLike, config: ClipPreprocessing) -> cv2.typing.MatLike:
    if config.method is ClipMethod.ECHONET_AS:
        return _resize_central_square(frame, config.size)
    rows, columns = frame.shape[:2]
    resized_size, centre_slices = config.compute_resize_and_crop(
        rows, columns, squeeze=config.method is not ClipMethod.CROP
    )
    return cv2.resize(frame, resized_size, interpolation=cv2.INTER_AREA)[centre_slices]
