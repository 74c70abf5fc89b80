"""The base class of the engines: queues inputs, runs queued inputs as one batch, and validates the outputs."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import StrEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from demur.errors import BundleError, InferenceError
from demur.schemas.model_card import Precision

Tensors = dict[str, NDArray[np.float32]]


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class InferenceFuture(Future[Tensors]):
    """The outputs for one input, without the batch axis. An input that is cancelled in the queue is not run."""

    started = 0.0  # by `time.perf_counter`


class Engine(ABC):
    """Runs one network. All methods are thread-safe."""

    name: str
    device: Device
    precision: Precision
    graph_version: str  # changes with the engine's graph rewrites, because they change the rounding
    output_shapes: dict[str, tuple[int, ...]]  # without the batch axis
    usable = True  # False after a device failure that only a restart can clear

    def __init__(self, input_shape: tuple[int, ...], batch_sizes: Sequence[int], thread_count: int) -> None:
        """`input_shape` has no batch axis. A batch is padded to the next of the ascending `batch_sizes`."""
        self._input_shape = input_shape
        self._batch_sizes = batch_sizes
        self._queue: deque[tuple[InferenceFuture, NDArray[Any]]] = deque()
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(thread_count, thread_name_prefix="demur-engine")

    def submit(self, pixels: NDArray[Any]) -> InferenceFuture:
        """Queue one input, and return the future of its outputs."""
        return self.submit_all([pixels])[0]

    def submit_all(self, inputs: Iterable[NDArray[Any]]) -> list[InferenceFuture]:
        """Queue `inputs` atomically, so that an engine that batches runs them together."""
        queued = [(InferenceFuture(), pixels.reshape(self._input_shape)) for pixels in inputs]
        with self._lock:
            for _ in queued:
                self._executor.submit(self._run_queued)
            self._queue += queued
        return [run for run, _ in queued]

    def run(self, pixels: NDArray[Any]) -> Tensors:
        """Run one input and block until its outputs are ready."""
        return self.submit(pixels).result()

    def close(self) -> None:
        """Finish the submitted inputs, then release the threads and the compiled network."""
        self._executor.shutdown()
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _warm_up(self, pixels: NDArray[Any]) -> Tensors:
        (outputs,) = self._run_batch([pixels.reshape(self._input_shape)])
        self.output_shapes = {name: output.shape for name, output in outputs.items()}
        return outputs

    def _run_queued(self) -> None:
        """Run the inputs that are queued now. It does not wait for more, so an idle engine adds no latency."""
        batch: list[tuple[InferenceFuture, NDArray[Any]]] = []
        with self._lock:
            while self._queue and len(batch) < self._batch_sizes[-1]:
                run, pixels = self._queue.popleft()
                if run.set_running_or_notify_cancel():
                    run.started = time.perf_counter()
                    batch.append((run, pixels))
        if batch:
            self._complete(batch)

    def _complete(self, batch: list[tuple[InferenceFuture, NDArray[Any]]]) -> None:
        """Run `batch`, and set the result or the exception of each future."""
        try:
            rows = self._run_batch([pixels for _, pixels in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0][0].set_exception(self._diagnose(error))
            else:  # one input or the batch size may be the cause, so retry each input alone
                for entry in batch:
                    self._complete([entry])
            return
        for (run, _), outputs in zip(batch, rows, strict=True):
            if all(np.isfinite(output).all() for output in outputs.values()):
                run.set_result(outputs)
            else:
                run.set_exception(InferenceError("The model gave a value that is not finite, so there is no verdict."))

    def _run_batch(self, inputs: list[NDArray[Any]]) -> list[Tensors]:
        """Run `inputs` as one padded batch, and return the outputs of each."""
        size = next(size for size in self._batch_sizes if size >= len(inputs))
        padding = inputs[-1:] * (size - len(inputs))
        outputs = self._run(np.stack(inputs + padding, dtype=np.float32))
        if size == 1:  # a graph may have squeezed the batch axis away
            outputs = {name: output if output.shape[:1] == (1,) else output[None] for name, output in outputs.items()}
        if unbatched := [name for name, output in outputs.items() if output.shape[:1] != (size,)]:
            raise BundleError(f"The network's output {unbatched[0]} does not have a row for each input.")
        return [{name: output[row, ...] for name, output in outputs.items()} for row in range(len(inputs))]

    def _diagnose(self, error: Exception) -> Exception:
        """Return the exception to raise for a run that failed with `error`."""
        return error

    @abstractmethod
    def _run(self, batch: NDArray[np.float32]) -> Tensors: ...

    @abstractmethod
    def _release(self) -> None: ...


def resolve_input_shape(
    declared_shapes: Sequence[Sequence[int | None]], shape: tuple[int, ...]
) -> tuple[int | None, tuple[int, ...]]:
    """Return the network's fixed batch size or None, and `shape` with the leading unit axes that it requires.

    `declared_shapes` has one shape per network input, with None for a dynamic axis. Raises `BundleError` unless there
    is one input and `shape` fits it.
    """
    if len(declared_shapes) != 1:
        raise BundleError(f"The network has {len(declared_shapes)} inputs. Demur runs networks with one.")
    batch_size, *axes = declared_shapes[0] or [None] * (len(shape) + 1)
    full_shape = (1,) * (len(axes) - len(shape)) + shape
    if len(full_shape) != len(axes) or any(
        axis not in (None, length) for axis, length in zip(axes, full_shape, strict=True)
    ):
        expected = ", ".join(str(axis or "any") for axis in declared_shapes[0])
        raise BundleError(f"The network takes the shape ({expected}), which is no batch of inputs of shape {shape}.")
    return batch_size, full_shape


def select_outputs(available: list[str], requested: list[str]) -> list[str]:
    """Return `requested`, or all of `available` if it is empty. Raises `BundleError` for an unknown name."""
    if missing := [name for name in requested if name not in available]:
        raise BundleError(f"The network has no output named {missing[0]}. It has {', '.join(available)}.")
    return requested or available
