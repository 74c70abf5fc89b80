"""Input size limits. Each is checked against a header, before memory is allocated."""

from demur.errors import Code, InputError

MIN_SIDE_PX = 224  # of a served radiograph's longer side, as stored
MAX_PIXELS = 64_000_000
MAX_FRAMES = 10_000
MAX_FILE_BYTES = 1_000_000_000
MAX_INFLATED_BYTES = 400_000_000  # of a deflated DICOM file, which declares no size
MAX_UNPACKED_BYTES = 8_000_000_000
MAX_FILES = 10_000
MAX_ZIP_DEPTH = 2
MAX_ZIP_INDEX_BYTES = 500 * MAX_FILES


def check_bytes(subject: str, size: int, limit: int) -> None:
    """Raise `InputError` if `size` exceeds `limit` bytes. `subject` names the input in the message."""
    if size > limit:
        raise InputError(Code.TOO_LARGE, f"The {subject} is larger than the limit of {limit / 1e6:,.0f} MB.")


def check_size(rows: int, columns: int, frame_count: int = 1) -> None:
    """Raise `InputError` if a frame exceeds `MAX_PIXELS` or `frame_count` exceeds `MAX_FRAMES`."""
    if rows * columns > MAX_PIXELS:
        raise InputError(Code.TOO_LARGE, f"The image is {columns} x {rows} pixels; the limit is {MAX_PIXELS:,} pixels.")
    if frame_count > MAX_FRAMES:
        raise InputError(Code.TOO_LARGE, f"The clip has {frame_count:,} frames; the limit is {MAX_FRAMES:,}.")
