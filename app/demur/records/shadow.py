"""Runs candidate models on requests that have been answered, and records their results.

The candidates run in a separate process at the lowest priority, so that they cannot slow a request or crash the
service. Queued requests wait while any request is open, and are dropped when they exceed the queue's byte limit.
"""

import io
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args

from demur.errors import DemurError
from demur.inputs.files import InputFile
from demur.processes.parent import ProcessExitError, RpcProcess
from demur.processes.protocol import RemoteError
from demur.records.hashing import Hasher
from demur.records.record import get_fingerprints
from demur.records.store import Store
from demur.schemas.options import PredictOptions
from demur.tasks.aggregation import TracedResult

ShadowStatus = Literal["recorded", "dropped", "failed"]
RecordIdentities = dict[frozenset[int], str]  # from the fingerprints of a result's files to its record's identity
_POLL_INTERVAL_S = 0.05
_logger = logging.getLogger("demur")


class ShadowError(DemurError):
    """The shadow models cannot be loaded, or failed on a request. The message holds no patient data."""


class ShadowModel(NamedTuple):
    version: str
    card: dict[str, Any]
    findings: dict[str, list[str]]


@dataclass(frozen=True)
class LoadModelsRequest:
    """The first message to a shadow process. The reply is a list of `ShadowModel`."""

    predictor_arguments: dict[str, Any]
    hasher: Hasher


@dataclass(frozen=True)
class ShadowRunRequest:
    """Asks for the record rows of one request. The content of each file is a payload of the message."""

    files: list[InputFile]
    options: PredictOptions
    record_identities: RecordIdentities


@dataclass
class CapturedRequest:
    """The inputs of one HTTP request, held for the shadow. `chunks` shares its bytes with the upload."""

    options: PredictOptions
    files: list[InputFile] = field(default_factory=list)  # without content, so that they can be pickled
    chunks: list[bytes] = field(default_factory=list)
    record_identities: RecordIdentities = field(default_factory=dict)
    is_released: bool = False


class Shadow:
    """Owns the shadow process, the queue of captured requests and the thread that feeds one to the other."""

    def __init__(
        self, predictor_arguments: dict[str, Any], store: Store, max_queue_bytes: int, is_busy: Callable[[], bool]
    ) -> None:
        """Start the process, and block until it has loaded the models in `predictor_arguments`.

        No queued request is started while `is_busy` returns True. Raises `ShadowError` if loading fails.
        """
        self._predictor_arguments = predictor_arguments
        self._store = store
        self._free_bytes = max_queue_bytes
        self._is_busy = is_busy
        self.status_counts = Counter(dict.fromkeys(get_args(ShadowStatus), 0))  # the request count for each status
        self._queue: queue.SimpleQueue[CapturedRequest | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._process: RpcProcess | None = None
        self.models = self._start_process()
        self._task_names = {model.card["task"] for model in self.models}
        self._thread = threading.Thread(target=self._consume_queue, name="demur-shadow")
        self._thread.start()

    def close(self) -> None:
        """Stop the process and the thread. Queued requests are discarded."""
        with self._lock:
            self._closing.set()
            if process := self._process:
                process.kill()
        self._queue.put(None)
        self._thread.join()

    @contextmanager
    def capture_request(self, options: PredictOptions) -> Iterator[CapturedRequest]:
        """Capture one request. It is queued after the block if it has a result of a task that a candidate serves."""
        request = CapturedRequest(options.model_copy(update={"heat_maps": False, "previews": False}))
        try:
            yield request
        finally:
            if not request.record_identities:
                self._release_request(request)
            elif request.is_released:
                self._release_request(request, "dropped")
            else:
                self._queue.put(request)

    def add_file(self, request: CapturedRequest, file: InputFile) -> None:
        """Add `file` to `request`. If it does not fit in the queue's byte limit, drop the whole request."""
        with self._lock:
            if request.is_released or file.size > self._free_bytes:
                self._release_request(request)
                return
            self._free_bytes -= file.size
            request.files.append(_copy_without_content(file))
            request.chunks += file.iter_chunks()

    def set_results(self, request: CapturedRequest, results: Sequence[TracedResult], identities: Sequence[str]) -> None:
        """Store the record identity of each of `results` whose task a candidate serves."""
        request.record_identities = {
            get_fingerprints(traced): identity
            for traced, identity in zip(results, identities, strict=True)
            if traced.result.kind in self._task_names
        }

    def _release_request(self, request: CapturedRequest, status: ShadowStatus | None = None) -> None:
        """Free the bytes of `request`, and count it under `status` if that is not None."""
        with self._lock:
            self._free_bytes += sum(file.size for file in request.files)
            request.files = []
            request.chunks = []
            request.is_released = True
            if status:
                self.status_counts[status] += 1

    def _consume_queue(self) -> None:
        for request in iter(self._queue.get, None):
            while self._is_busy() and not self._closing.wait(_POLL_INTERVAL_S):
                pass
            if not self._closing.is_set():
                self._release_request(request, self._run_request(request))
        self._stop_process()

    def _run_request(self, request: CapturedRequest) -> ShadowStatus:
        """Run the candidates on `request` and store their rows. Restart the process first if it has exited."""
        message = ShadowRunRequest(request.files, request.options, request.record_identities)
        try:
            if self._process is None or not self._process.is_running:
                self._start_process()
            assert self._process is not None
            with _translate_process_errors():
                rows = self._process.call(message, [file.size for file in request.files], request.chunks)
            self._store.add_records(rows)
        except DemurError as error:
            if not self._closing.is_set():
                _logger.warning("A request has no shadow record. %s", error)
            return "failed"
        is_complete = {row.shadow_of for row in rows} == set(request.record_identities.values())
        return "recorded" if is_complete else "failed"

    def _start_process(self) -> list[ShadowModel]:
        """Start a new process, load the models in it and register their cards in the store."""
        self._stop_process()
        try:
            with _translate_process_errors():
                with self._lock:
                    if self._closing.is_set():
                        raise ProcessExitError
                    self._process = RpcProcess("demur.records.shadow_main")
                message = LoadModelsRequest(self._predictor_arguments, self._store.hasher)
                models: list[ShadowModel] = self._process.call(message)
            for model in models:
                self._store.register_card(model.version, model.card)
        except BaseException:
            self._stop_process()
            raise
        return models

    def _stop_process(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None


def _copy_without_content(file: InputFile) -> InputFile:
    """Return a picklable `InputFile` with the metadata of `file`. An upload is a subclass that holds its buffer."""
    metadata = {attribute.name: getattr(file, attribute.name) for attribute in fields(InputFile)}
    metadata["open"] = io.BytesIO
    return InputFile(**metadata)


@contextmanager
def _translate_process_errors() -> Iterator[None]:
    """Raise `ShadowError` in place of the RPC layer's exceptions."""
    try:
        yield
    except ProcessExitError:
        raise ShadowError("The shadow process has exited, possibly because memory is low.") from None
    except RemoteError as error:
        raise ShadowError(f"The shadow models failed: {', '.join(error.args)}.") from None
