"""The service's log. Records pass through a bounded queue, so a blocked standard error never blocks a request."""

import logging
import os
import queue
import select
import threading
from logging.handlers import QueueHandler, QueueListener

_MAX_QUEUED_LINES = 10_000
_MAX_QUEUED_CHARACTERS = 16_000_000  # the audit line of a large request is long
_FLUSH_TIMEOUT_S = 2
_STDERR_FD = 2
# The root logger is left out, because file parsers log the content that they read.
_LOG_LEVELS = {
    "demur": logging.INFO,
    "uvicorn": logging.INFO,
    "asyncio": logging.WARNING,
    "py.warnings": logging.WARNING,
}


def get_dropped_line_count() -> int:
    """Return the number of log lines that were dropped since the service started."""
    handlers = logging.getLogger("demur").handlers
    return sum(handler.dropped_count for handler in handlers if isinstance(handler, QueuedLogHandler))


class QueuedLogHandler(QueueHandler):
    """Queues records for a thread that writes them to standard error. Drops and counts them if the queue is full."""

    def __init__(self) -> None:
        self._records = queue.SimpleQueue[logging.LogRecord]()
        super().__init__(self._records)
        # These two counters are written under the handler's lock, and the listener's only by its thread.
        self._overflow_count = 0
        self._enqueued_characters = 0
        self._listener = _StderrListener(self._records)
        self._listener.start()

    @property
    def dropped_count(self) -> int:
        return self._overflow_count + self._listener.failure_count

    def install(self) -> None:
        """Make this the only handler of the service's loggers and of Python warnings."""
        logging.captureWarnings(True)
        logging.getLogger("python_multipart.multipart").disabled = True  # it quotes the request body
        for name, level in _LOG_LEVELS.items():
            logger = logging.getLogger(name)
            logger.handlers = [self]
            logger.propagate = False
            logger.setLevel(level)

    def enqueue(self, record: logging.LogRecord) -> None:
        queued_characters = self._enqueued_characters - self._listener.handled_characters
        if self._records.qsize() >= _MAX_QUEUED_LINES or queued_characters >= _MAX_QUEUED_CHARACTERS:
            self._overflow_count += 1
            return
        self._enqueued_characters += len(record.message)
        super().enqueue(record)

    def finish(self) -> None:
        """Stop the listener, waiting at most `_FLUSH_TIMEOUT_S` for it to write the queued records."""
        stopper = threading.Thread(target=self._listener.stop, daemon=True)  # `stop` has no timeout
        stopper.start()
        stopper.join(_FLUSH_TIMEOUT_S)


class _StderrListener(QueueListener):
    """Writes records directly to the file descriptor.

    A blocked `StreamHandler` would hold its own lock and that of `sys.stderr`, and the process could not exit.
    """

    handled_characters = 0
    failure_count = 0

    def handle(self, record: logging.LogRecord) -> None:
        try:
            _write_to_stderr(f"{record.message}\n".encode(errors="replace"))
        except OSError:  # the pipe is closed, or the disk is full
            self.failure_count += 1
        self.handled_characters += len(record.message)


def _write_to_stderr(data: bytes) -> None:
    """Write all of `data`, waiting if the descriptor is non-blocking and full."""
    remaining = memoryview(data)
    while remaining:
        try:
            written_bytes = os.write(_STDERR_FD, remaining)
        except BlockingIOError:
            select.select([], [_STDERR_FD], [])
        else:
            remaining = remaining[written_bytes:]
