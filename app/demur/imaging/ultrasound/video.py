"""Decodes video files and the video streams inside DICOM files."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.errors import Code, InputError, translate_decoding_errors
from demur.imaging.limits import check_size
from demur.imaging.raster import is_truncated_gif
from demur.imaging.ultrasound.cine import SPAN_MS, Cine, downsample_frame

_OPTIONS_VARIABLE = "OPENCV_FFMPEG_CAPTURE_OPTIONS"
# Only these containers, and no protocol: a playlist must never make FFmpeg open a path or a URL.
_RESTRICTED_OPTIONS = "format_whitelist;mov,avi,matroska,gif,mpegts,mpeg,mpegvideo,h264,hevc|protocol_whitelist;none"
_ENVIRONMENT_LOCK = threading.Lock()
_MIN_FRAME_INTERVAL_MS = 15
_DAMAGED_MESSAGE = "The video is damaged, truncated or in an unsupported codec."


def read_video(data: bytes, pixel_aspect: float = 1) -> Cine:
    """Decode the first `SPAN_MS` of a video. Raises `InputError` if it is damaged, truncated or too large."""
    if _read_declared_length(data) > len(data) or is_truncated_gif(data):
        raise InputError(Code.INCOMPLETE_FILE, "The video is incomplete: it is shorter than its header says.")
    times_ms: list[float] = []
    frames: list[NDArray[np.uint8]] = []
    with _open_capture(data) as capture:
        check_size(int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)), int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)))
        nominal_step_ms = 1000 / max(1, capture.get(cv2.CAP_PROP_FPS))
        time_ms = 0.0
        frame_count = 0
        while (not times_ms or time_ms - times_ms[0] < SPAN_MS) and capture.grab():
            frame_count += 1
            check_size(0, 0, frame_count)
            timestamp_ms = capture.get(cv2.CAP_PROP_POS_MSEC)
            has_timestamp = timestamp_ms > time_ms or frame_count == 1  # a raw stream has none
            time_ms = timestamp_ms if has_timestamp else time_ms + nominal_step_ms
            if not times_ms or time_ms - times_ms[-1] >= _MIN_FRAME_INTERVAL_MS:
                times_ms.append(time_ms)
                frames.append(
                    np.asarray(
                        cv2.cvtColor(downsample_frame(_decode_grabbed_frame(capture), pixel_aspect), cv2.COLOR_BGR2RGB)
                    )
                )
    if not frames:
        raise InputError(Code.UNREADABLE_FILE, _DAMAGED_MESSAGE)

    def read_stored_frames(indices: list[int]) -> Iterator[NDArray[np.uint8]]:
        """Decode the video again, because all full-size frames would not fit in memory."""
        with _open_capture(data) as native_capture:
            for step_count in np.diff([-1, *indices]):
                if not all(native_capture.grab() for _ in range(step_count)):
                    raise InputError(Code.UNREADABLE_FILE, _DAMAGED_MESSAGE)
                yield np.asarray(cv2.cvtColor(_decode_grabbed_frame(native_capture), cv2.COLOR_BGR2RGB))

    return Cine(np.array(times_ms) - times_ms[0], frames.__getitem__, frame_count, read_stored_frames, pixel_aspect)


@contextmanager
def _open_capture(data: bytes) -> Iterator[cv2.VideoCapture]:
    """Open `data` with restricted FFmpeg options. OpenCV reads them only from the environment, which is restored."""
    stream = io.BytesIO(data)
    with _ENVIRONMENT_LOCK:
        previous_options = os.environ.get(_OPTIONS_VARIABLE)
        os.environ[_OPTIONS_VARIABLE] = _RESTRICTED_OPTIONS
        try:
            with translate_decoding_errors("video"):
                capture = cv2.VideoCapture(stream, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])  # type: ignore[call-overload]
        finally:
            if previous_options is None:
                del os.environ[_OPTIONS_VARIABLE]
            else:
                os.environ[_OPTIONS_VARIABLE] = previous_options
    try:
        yield capture
    finally:
        capture.release()


def _decode_grabbed_frame(capture: cv2.VideoCapture) -> NDArray[np.uint8]:
    with translate_decoding_errors("video"):
        succeeded, frame = capture.retrieve()
    if not succeeded:
        raise InputError(Code.UNREADABLE_FILE, _DAMAGED_MESSAGE)
    return np.asarray(frame)


def _read_declared_length(data: bytes) -> int:
    """Return the length in bytes that the container declares. FFmpeg reads a truncated file without an error."""
    if data.startswith(b"RIFF"):
        return 8 + int.from_bytes(data[4:8], "little")
    if data.startswith(b"\x1aE\xdf\xa3") and (segment := data.find(b"\x18S\x80g", 0, 256)) > 0:
        width = 9 - int.from_bytes(data[segment + 4 : segment + 5]).bit_length()
        unknown_size = 2 ** (7 * width) - 1  # stands for "unknown" in a live recording
        size = int.from_bytes(data[segment + 4 : segment + 4 + width]) & unknown_size
        return 0 if size == unknown_size else segment + 4 + width + size
    end = 0
    while data[end + 4 : end + 8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"moof"):
        size = int.from_bytes(data[end : end + 4])
        end += max(8, int.from_bytes(data[end + 8 : end + 16]) if size == 1 else size or len(data) - end)
    return end
