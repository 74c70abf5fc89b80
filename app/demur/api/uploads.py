"""Parses a request body into in-memory files. FastAPI's form parser would spool patient data to disk.

A part is received only when the predictor asks for the next file, and is freed once it has been decoded.
"""

import asyncio
import io
import os
import time
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from demur.api.admission import Reservation
from demur.errors import Code, RequestError
from demur.imaging.limits import MAX_FILES, check_bytes
from demur.inference.job import Job
from demur.inputs.files import CHUNK_BYTES, UPLOAD_NAME, InputFile, locate_upload
from demur.settings import Settings

_FORM_DATA = b"multipart/form-data"
_RELATED = b"multipart/related"
_MIN_BYTES_PER_S = 10_000
_MIN_CHUNK_BYTES = 1 << 14  # smaller chunks are merged, to bound the per-object overhead


def get_declared_bytes(request: Request, settings: Settings) -> int:
    """Return the Content-Length, or 0 if there is none. Raises a 413 error if it exceeds the limit."""
    declared = int(request.headers.get("content-length", 0))
    check_bytes("request", declared, settings.max_body_bytes)
    return declared


def make_disconnect_error() -> RequestError:
    return RequestError(Code.CLIENT_LEFT, "The client left before it was answered.")


class Upload:
    """The body of one request. `complete` is set when its last byte has arrived."""

    def __init__(self, request: Request, settings: Settings, reservation: Reservation, job: Job) -> None:
        self._request = request
        self._settings = settings
        self._reservation = reservation
        self._job = job
        self._buffers = weakref.WeakSet[ChunkBuffer]()
        self.complete = asyncio.Event()

    def iter_files(self) -> AsyncGenerator[InputFile]:
        """Return the uploaded files: one per part of a multipart body, otherwise the raw body."""
        media_type, parameters = parse_options_header(self._request.headers.get("content-type"))
        # A raw body with a manually set multipart content type has no boundary parameter.
        if media_type.lower() in (_FORM_DATA, _RELATED) and b"boundary" in parameters:
            return self._iter_parts(_MultipartReader(media_type.lower(), parameters[b"boundary"], self._create_buffer))
        return self._iter_raw_body()

    def close(self) -> None:
        """Free every buffer now. An exception's traceback would keep them until the next garbage collection."""
        for buffer in self._buffers:
            buffer.chunks.clear()

    def _create_buffer(self) -> ChunkBuffer:
        self._buffers.add(buffer := ChunkBuffer())
        return buffer

    async def _iter_raw_body(self) -> AsyncGenerator[InputFile]:
        self._reservation.check_capacity(get_declared_bytes(self._request, self._settings))
        body = self._create_buffer()
        async for chunk in self._iter_chunks():
            body.add(chunk)
        yield body.to_file(UPLOAD_NAME)

    async def _iter_parts(self, multipart: _MultipartReader) -> AsyncGenerator[InputFile]:
        async for chunk in self._iter_chunks():
            multipart.write(chunk)
            while multipart.parts:
                yield self._release_on_collection(multipart.parts.popleft())
        multipart.close()

    def _release_on_collection(self, file: _UploadedFile) -> InputFile:
        weakref.finalize(file.buffer, self._reservation.release, file.size)
        return file

    async def _iter_chunks(self) -> AsyncIterator[bytes]:
        """Yield the body chunks. Waiting uses up the timeout and data restores it, so slow uploads time out too."""
        timeout_s = remaining_s = self._settings.upload_timeout_s
        received_bytes = 0
        while not self.complete.is_set():
            start = time.monotonic()
            try:
                with self._job.time_stage("upload"):
                    async with asyncio.timeout(remaining_s):
                        message = await self._request.receive()
            except TimeoutError:
                raise RequestError(Code.UPLOAD_TIMEOUT, f"The upload stalled for {timeout_s:g} s.") from None
            if message["type"] == "http.disconnect":
                raise make_disconnect_error()
            chunk: bytes = message.get("body", b"")
            remaining_s = min(timeout_s, remaining_s - (time.monotonic() - start) + len(chunk) / _MIN_BYTES_PER_S)
            received_bytes += len(chunk)
            check_bytes("request", received_bytes, self._settings.max_body_bytes)
            self._reservation.reserve(len(chunk))
            if not message.get("more_body"):
                self.complete.set()
            yield chunk


class _MultipartReader:
    """An incremental multipart parser. `parts` holds the complete parts that have not been consumed."""

    def __init__(self, media_type: bytes, boundary: bytes, create_buffer: Callable[[], ChunkBuffer]) -> None:
        self.parts: deque[_UploadedFile] = deque()
        self._create_buffer = create_buffer
        self._is_form = media_type == _FORM_DATA
        self._part_count = 0
        self._ended = False
        self._content = self._create_buffer()
        self._header = [b"", b""]
        self._disposition = b""
        self._preamble_tail: bytes | None = b"\r\n"  # None once the first boundary has been seen
        self._boundary = boundary
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": lambda data, start, end: self._extend_header(0, data[start:end]),
                    "on_header_value": lambda data, start, end: self._extend_header(1, data[start:end]),
                    "on_header_end": self._finish_header,
                    "on_part_data": self._extend_content,
                    "on_part_end": self._finish_part,
                    "on_end": self._finish_body,
                },
            )
        except FormParserError as error:
            raise _build_malformed_error() from error

    def write(self, chunk: bytes) -> None:
        if self._preamble_tail is not None:  # MIME allows a preamble, which the parser does not
            _, delimiter, rest = (self._preamble_tail + chunk).partition(b"\r\n--" + self._boundary)
            self._preamble_tail = None if delimiter else (self._preamble_tail + chunk)[-len(self._boundary) - 4 :]
            chunk = delimiter[2:] + rest
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise _build_malformed_error() from error

    def close(self) -> None:
        if self._preamble_tail is not None:
            raise _build_malformed_error()
        if not self._ended:
            raise RequestError(
                Code.MALFORMED_REQUEST, "The multipart body is incomplete: its last boundary is missing."
            )

    def _extend_header(self, index: int, data: bytes) -> None:
        self._header[index] += data

    def _finish_header(self) -> None:
        if self._header[0].lower() == b"content-disposition":
            self._disposition = self._header[1]
        self._header = [b"", b""]

    def _extend_content(self, data: bytes, start: int, end: int) -> None:
        self._content.add(data[start:end])

    def _finish_part(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        if self._is_form and b"filename" not in parameters and parameters.get(b"name") != b"file":
            # Ignoring a field such as tau would return verdicts under options that the caller did not choose.
            raise RequestError(Code.INVALID_PARAMETER, "Form parts must be files. Options go in the query: ?tau=0.3.")
        self._part_count += 1
        if self._part_count > MAX_FILES:
            raise RequestError(Code.TOO_LARGE, f"The request holds more than the limit of {MAX_FILES:,} files.")
        name = parameters.get(b"filename", b"").decode(errors="replace").replace("\\", "/")
        file = self._content.to_file(name or f"{UPLOAD_NAME}-{self._part_count}")
        # Demur's client sends each file's directory, and whether a directory scan found the file.
        directory = parameters.get(b"directory", b"").decode(errors="replace") or None
        from_directory_scan = parameters.get(b"found") == b"true"
        self.parts.append(locate_upload(file, directory, from_directory_scan))
        self._content = self._create_buffer()
        self._disposition = b""

    def _finish_body(self) -> None:
        self._ended = True


def _build_malformed_error() -> RequestError:
    return RequestError(Code.MALFORMED_REQUEST, "The body is not valid multipart data with the boundary that it names.")


class ChunkBuffer:
    """An uploaded file, stored as the chunks that were received. Growing one array is slower than receiving."""

    def __init__(self) -> None:
        self.chunks = [b""]
        self.starts = [0]
        self.size = 0

    def add(self, chunk: bytes) -> None:
        if len(self.chunks[-1]) < _MIN_CHUNK_BYTES:
            self.chunks[-1] += chunk
        else:
            self.chunks.append(chunk)
            self.starts.append(self.size)
        self.size += len(chunk)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_BufferReader(self))

    def to_file(self, name: str) -> _UploadedFile:
        return _UploadedFile(name, self.size, self.open, buffer=self)


@dataclass(frozen=True, kw_only=True)
class _UploadedFile(InputFile):
    buffer: ChunkBuffer

    def iter_chunks(self, max_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Return the received chunks without copying them, whatever their size."""
        return iter(self.buffer.chunks)


class _BufferReader(io.RawIOBase):
    """A seekable raw stream over a `ChunkBuffer`."""

    def __init__(self, source: ChunkBuffer) -> None:
        self._source = source
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._source.size}
        self._offset = max(0, origins[whence] + offset)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        index = bisect_right(self._source.starts, self._offset) - 1
        chunk_offset = self._offset - self._source.starts[index]
        view = memoryview(self._source.chunks[index])[chunk_offset : chunk_offset + len(buffer)]
        buffer[: len(view)] = view
        self._offset += len(view)
        return len(view)
