"""Runs an ONNX network on the CPU with OpenVINO, and divides the cores among concurrent runs."""

import math
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.errors import BundleError
from demur.inference.cores import count_available_cores
from demur.inference.engine import Device, Engine, Tensors, resolve_input_shape, select_outputs
from demur.inference.probe import make_probe_input
from demur.schemas.model_card import Precision

_MAX_STREAMS = 8
_SINGLE_STREAM_INPUT_SIZE = 500_000  # input values. One such input uses every core, so streams would only add idle time
_OVERLAPS_BEFORE_STREAMS = 8  # a second compilation costs more than it saves on a few files

Subgraph = tuple[Any, str]  # an OpenVINO model and its inference precision
Runner = Callable[[NDArray[np.float32]], Tensors]  # for one thread at a time


class CpuEngine(Engine):
    """Runs inputs one at a time, because on a CPU a batch is no faster and rounds differently."""

    name = "openvino"
    device = Device.CPU
    graph_version = "1"

    def __init__(self, model: bytes, shape: tuple[int, ...], allowed: list[Precision], outputs: list[str]) -> None:
        import openvino  # slow to import, and not needed by a decoder process or a client

        from demur.inference.deformable.rewrite import rewrite_deformable_convolutions
        from demur.inference.graphs import create_core

        core = create_core()
        try:
            network = core.read_model(model)
            batch_size, full_shape = resolve_input_shape(
                [_list_axis_lengths(port.partial_shape) for port in network.inputs], shape
            )
            results = {
                result.get_friendly_name().rpartition("/sink_port")[0]: result for result in network.get_results()
            }
            output_names = select_outputs(list(results), outputs)
            network = openvino.Model([results[name] for name in output_names], network.get_parameters())
            network.reshape([batch_size or 1, *full_shape])
            rewrite_deformable_convolutions(network)
            self.precision, subgraphs = _select_precision(core, network, allowed)
            stream_count = (
                min(count_available_cores(), _MAX_STREAMS) if math.prod(shape) < _SINGLE_STREAM_INPUT_SIZE else 1
            )
            super().__init__(full_shape, [batch_size or 1], stream_count + 1)
            self._streams = StreamScheduler(partial(_compile_subgraphs, core, subgraphs, output_names), stream_count)
            self._warm_up(make_probe_input(shape))
        except (RuntimeError, openvino.frontend.OpConversionFailure, openvino.frontend.GeneralFailure) as error:
            raise BundleError(f"OpenVINO cannot run the network: {_format_openvino_error(error)}") from error

    def _run(self, batch: NDArray[np.float32]) -> Tensors:
        return self._streams.run(batch)

    def _release(self) -> None:
        self._streams.close()


class StreamScheduler:
    """Gives a single run all cores for the lowest latency, and concurrent runs one stream each for throughput."""

    def __init__(self, compile_runners: Callable[[int], list[Runner]], stream_count: int) -> None:
        """`compile_runners(n)` compiles the network for `n` concurrent runs, and returns one runner for each."""
        self._compile_runners = compile_runners
        self._stream_count = stream_count
        self._exclusive_runners = compile_runners(1)
        self._exclusive_lock = threading.Lock()
        self._idle_runners: list[Runner] = []
        self._free_streams = threading.Semaphore(stream_count)
        self._has_streams = False
        self._running_count = self._overlap_count = 0
        self._lock = threading.Lock()
        self._compiler = ThreadPoolExecutor(1, thread_name_prefix="demur-engine")

    def run(self, batch: NDArray[np.float32]) -> Tensors:
        """Run `batch`. After `_OVERLAPS_BEFORE_STREAMS` overlapping runs, streams are compiled in the background."""
        with self._lock:
            is_overlapping = self._running_count > 0 and self._stream_count > 1
            self._running_count += 1
            self._overlap_count += is_overlapping
            if is_overlapping and self._overlap_count == _OVERLAPS_BEFORE_STREAMS:
                self._compiler.submit(self._enable_streams, batch)
        try:
            return self._run_on_stream(batch) if is_overlapping and self._has_streams else self._run_on_all_cores(batch)
        finally:
            with self._lock:
                self._running_count -= 1

    def close(self) -> None:
        """Drop the compiled networks. OpenVINO's threads exit with the last reference to them."""
        self._compiler.shutdown()
        self._exclusive_runners = []
        self._idle_runners = []
        self._compile_runners = lambda count: []

    def _run_on_all_cores(self, batch: NDArray[np.float32]) -> Tensors:
        with self._exclusive_lock:
            return self._exclusive_runners[0](batch)

    def _run_on_stream(self, batch: NDArray[np.float32]) -> Tensors:
        with self._free_streams:
            runner = self._idle_runners.pop()
            try:
                return runner(batch)
            finally:
                self._idle_runners.append(runner)

    def _enable_streams(self, batch: NDArray[np.float32]) -> None:
        """Compile the streams, and use them only if their outputs are bit-identical: load must change no verdict."""
        runners = self._compile_runners(self._stream_count)
        expected = self._run_on_all_cores(batch)
        actual = runners[0](batch)
        if all(np.array_equal(expected[name], actual[name]) for name in expected):
            self._idle_runners = runners
            self._has_streams = True


def _list_axis_lengths(shape: Any) -> list[int | None]:
    return [axis.get_length() if axis.is_static else None for axis in shape] if shape.rank.is_static else []


def _select_precision(core: Any, network: Any, allowed: list[Precision]) -> tuple[Precision, list[Subgraph]]:
    """Return the fastest `allowed` precision that the CPU supports, and the subgraphs to compile.

    The precision is always explicit: by default OpenVINO uses bf16 where it is available, which changes verdicts.
    """
    from demur.inference.graphs import split_after_stem

    if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        if Precision.BF16 in allowed:
            return Precision.BF16, [(network, "bf16")]
        if Precision.BF16_AFTER_STEM in allowed and (stem_and_body := split_after_stem(network)):
            return Precision.BF16_AFTER_STEM, list(zip(stem_and_body, ("f32", "bf16"), strict=True))
    return Precision.F32, [(network, "f32")]


def _compile_subgraphs(
    core: Any, subgraphs: list[Subgraph], output_names: list[str], stream_count: int
) -> list[Runner]:
    config = {
        "NUM_STREAMS": str(stream_count),
        "INFERENCE_NUM_THREADS": count_available_cores(),
        "ENABLE_CPU_PINNING": False,
    }
    compiled = [
        core.compile_model(subgraph, "CPU", config | {"INFERENCE_PRECISION_HINT": precision})
        for subgraph, precision in subgraphs
    ]
    return [
        partial(_infer, [subgraph.create_infer_request() for subgraph in compiled], output_names)
        for _ in range(stream_count)
    ]


def _infer(requests: list[Any], output_names: list[str], batch: NDArray[np.float32]) -> Tensors:
    """Run `requests` in sequence, each on the previous one's outputs, and return copies of the final outputs."""
    tensors = [batch]
    for request in requests:
        request.infer(tensors, share_inputs=True, share_outputs=True)
        tensors = [tensor.data for tensor in request.output_tensors]
    return {name: tensor.astype(np.float32) for name, tensor in zip(output_names, tensors, strict=True)}


def _format_openvino_error(error: Exception) -> str:
    """Return OpenVINO's message without its source locations."""
    lines = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:?", "", str(error)).splitlines()
    summary = [line for line in lines if line.startswith("-- ")]
    return " ".join(line.strip("- ") for line in summary or lines if line.strip())[:600]
