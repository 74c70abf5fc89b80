"""A pool of decoder processes, each of which is replaced when it fails."""

import heapq
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from demur.errors import Code, InputError, RequestError
from demur.imaging.codecs import JPEG_2000_THREADS
from demur.imaging.limits import MAX_FILE_BYTES, MAX_PIXELS
from demur.imaging.reader import DecodedImage
from demur.inference.job import Job
from demur.inputs.files import InputFile
from demur.processes.parent import ProcessExitError, RpcProcess, RpcTimeoutError
from demur.schemas.preprocessing import Preprocessing

_MIN_POOL_SIZE = 2  # so that a file that hangs one decoder does not block all other files
_MAX_OVERTAKES = 100  # how many first files of later requests can be decoded before a request's later file
_MAX_ATTEMPTS = 2
_LARGE_FILE_BYTES = 2 * MAX_PIXELS  # the largest radiograph. Larger files share one memory budget
_DECODER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OPJ_NUM_THREADS": str(JPEG_2000_THREADS),  # Pillow has no other way to pass it to OpenJPEG
    # glibc then reuses a radiograph's buffers for the next file. New pages cost more than the copy into them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


@dataclass(frozen=True)
class DecodeRequest:
    """The arguments of `read_image`, except the file's bytes."""

    preprocessing_configs: Sequence[Preprocessing]
    min_side_px: int


@dataclass(frozen=True, order=True)
class _WaitingThread:
    priority: int  # the lowest is admitted first
    arrival_index: int
    admitted: threading.Event = field(compare=False)


class DecoderProcess:
    """One decoder process, which is restarted when it exits."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._process: RpcProcess | None = None
        self._restart_if_exited()

    def wait_until_ready(self) -> None:
        """Block until the decoder has loaded. Raises `ProcessExitError` if it cannot start."""
        self._ensure_process().wait_until_ready()

    def decode(self, file: InputFile, request: DecodeRequest) -> DecodedImage:
        """Decode `file`. A crash is attributed to the file only if it recurs in a new process."""
        crash_count = 0
        for _ in range(_MAX_ATTEMPTS):
            try:
                image: DecodedImage = self._ensure_process().call(
                    request, [file.size], file.iter_chunks(), self._timeout_s
                )
            except ProcessExitError as error:
                crash_count += error.has_crashed
            except RpcTimeoutError:
                detail = f"Decoding took longer than the limit of {self._timeout_s:g} s."
                raise InputError(Code.DECODING_TIMEOUT, detail) from None
            else:
                return image
            finally:
                self._restart_if_exited()
        if crash_count == _MAX_ATTEMPTS:
            raise InputError(Code.UNREADABLE_FILE, "The decoder crashed on this file.")
        raise _make_unavailable_error()

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    def _ensure_process(self) -> RpcProcess:
        """Return the running process, or start a new one. Raises `ProcessExitError` if none can start."""
        if self._process is None or not self._process.is_running:
            self.close()
            # After Ctrl-C the server still needs its decoders to finish the open requests.
            self._process = RpcProcess("demur.processes.decoder_main", _DECODER_ENVIRONMENT, new_session=True)
        return self._process

    def _restart_if_exited(self) -> None:
        """Start a replacement that loads in the background. If none can start, the next file tries again."""
        with suppress(ProcessExitError):
            self._ensure_process()


def _make_unavailable_error() -> RequestError:
    detail = "A decoder was killed or could not start, possibly because memory is low. Send the input again later."
    return RequestError(Code.UNAVAILABLE, detail)


class DecoderPool:
    """A thread-safe pool that lends each decoder to one thread at a time."""

    def __init__(self, max_size: int, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._idle_decoders = [DecoderProcess(timeout_s)]
        self._slot_count = max(max_size, _MIN_POOL_SIZE)
        self._free_slot_count = self._slot_count
        self._waiting_threads: list[_WaitingThread] = []  # a heap
        self._arrival_counter = itertools.count()
        self._reserved_bytes = 0
        self._is_closed = False
        self._condition = threading.Condition()

    def wait_until_ready(self) -> None:
        """Block until one decoder has loaded. A second then starts in the background, and the rest on demand."""
        try:
            self._idle_decoders[0].wait_until_ready()
        except ProcessExitError:
            raise _make_unavailable_error() from None
        self._idle_decoders.insert(0, DecoderProcess(self._timeout_s))

    def decode(
        self,
        file: InputFile,
        file_index: int,
        job: Job,
        preprocessing_configs: Sequence[Preprocessing],
        min_side_px: int,
    ) -> DecodedImage:
        """Run `read_image` on `file` in a decoder process. `file_index` is the file's index in its request.

        Raises `InputError` for a fault of the file, `RequestError` for one of the host and `RemoteError` for a bug.
        """
        with ExitStack() as stack:
            with job.time_stage("queue"):
                if file.size > _LARGE_FILE_BYTES:
                    stack.enter_context(self._reserve_bytes(min(file.size, MAX_FILE_BYTES)))
                decoder = stack.enter_context(self._acquire_decoder(file_index))
            with job.time_stage("decoding"):
                return decoder.decode(file, DecodeRequest(preprocessing_configs, min_side_px))

    def close(self) -> None:
        """Wait for the files that were submitted, then stop every process."""
        with self._condition:
            self._is_closed = True
            self._condition.wait_for(lambda: self._free_slot_count == self._slot_count)
            while self._idle_decoders:
                self._idle_decoders.pop().close()

    @contextmanager
    def _reserve_bytes(self, size: int) -> Iterator[None]:
        """Reserve `size` bytes of the budget that all decoders share. A small zip can hold a large file for each."""
        with self._condition:
            self._condition.wait_for(lambda: self._reserved_bytes + size <= MAX_FILE_BYTES)
            self._reserved_bytes += size
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= size
                self._condition.notify_all()

    @contextmanager
    def _acquire_decoder(self, file_index: int) -> Iterator[DecoderProcess]:
        """Wait for a free decoder, and hold it for the block.

        A request's first file has priority, so that a long exam does not delay a single radiograph. At most
        `_MAX_OVERTAKES` of them overtake a later file, so that the exam is not starved.
        """
        admitted = threading.Event()
        with self._condition:
            if self._is_closed:
                raise RuntimeError("The decoder pool is closed.")
            arrival_index = next(self._arrival_counter)
            priority = arrival_index + (_MAX_OVERTAKES if file_index else 0)
            heapq.heappush(self._waiting_threads, _WaitingThread(priority, arrival_index, admitted))
            self._admit_next_thread()
        admitted.wait()
        with self._condition:
            decoder = self._idle_decoders.pop() if self._idle_decoders else DecoderProcess(self._timeout_s)
        try:
            yield decoder
        finally:
            with self._condition:
                self._idle_decoders.append(decoder)
                self._free_slot_count += 1
                self._admit_next_thread()
                self._condition.notify_all()

    def _admit_next_thread(self) -> None:
        if self._free_slot_count and self._waiting_threads:
            self._free_slot_count -= 1
            heapq.heappop(self._waiting_threads).admitted.set()
