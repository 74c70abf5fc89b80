"""`Job`: cancellation and timing of one prediction."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from demur.errors import CodedError, RequestError
from demur.inference.engine import Engine, InferenceFuture, Tensors


class Job:
    def __init__(self, hold: Callable[[int], None] = lambda size: None) -> None:
        """`hold` is called with the size of data that will stay in memory until the job ends, and may raise."""
        self.hold = hold
        self.seconds = defaultdict[str, float](float)  # by stage, summed over the files
        self.finished_file_count = 0
        self._cancellation: CodedError | None = None
        self._runs: set[InferenceFuture] = set()
        self._lock = threading.Lock()

    def cancel(self, error: CodedError) -> None:
        """Cancel the queued inference runs. Later calls raise `RequestError` with the first `error` given."""
        with self._lock:
            self._cancellation = self._cancellation or error
            for run in self._runs:
                run.cancel()

    def raise_if_cancelled(self) -> None:
        """Raise `RequestError` if the job has been cancelled."""
        if self._cancellation:
            raise RequestError(self._cancellation.code, self._cancellation.detail)

    def count_finished_file(self) -> None:
        with self._lock:
            self.finished_file_count += 1

    def infer(self, engine: Engine, inputs: Iterable[NDArray[Any]]) -> list[Tensors]:
        """Return the outputs of `engine` for each of `inputs`. On a GPU they run as one batch."""
        self.raise_if_cancelled()
        start = time.perf_counter()
        runs = engine.submit_all(inputs)
        with self._lock:
            self._runs.update(runs)
        try:
            self.raise_if_cancelled()
            outputs = [run.result() for run in runs]
        except CancelledError:
            self.raise_if_cancelled()
            raise
        finally:
            for run in runs:
                run.cancel()
            with self._lock:
                self._runs.difference_update(runs)
        with self._lock:
            first_started_at = min((run.started for run in runs), default=start)
            self.seconds["queue"] += first_started_at - start
            self.seconds["inference"] += time.perf_counter() - first_started_at
        return outputs

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Time the block as the stage `name`. Raises `RequestError` if the job has been cancelled."""
        self.raise_if_cancelled()
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self.seconds[name] += time.perf_counter() - start
