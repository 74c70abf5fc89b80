"""Runs an ONNX network on an NVIDIA GPU, with ONNX Runtime."""

import importlib.util
import math
import re
import sys
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.errors import DeviceError
from demur.inference.engine import Device, Engine, Tensors, resolve_input_shape, select_outputs
from demur.inference.probe import Probe, list_probe_differences, make_probe_input, summarise_outputs
from demur.schemas.model_card import Precision

PROVIDER = "CUDAExecutionProvider"
_BATCH_SIZES = (1, 2, 4, 8, 16)  # few, because cuDNN repeats its kernel search for each shape
_MAX_BATCH_VALUES = 10_000_000  # input values, to bound GPU memory: four clips of 16 x 224 x 224 x 3
_TOLERANCES = {Precision.F32: 2e-3, Precision.TF32: 2e-2}  # of an output's largest value, or of 1 if that is larger
# ONNX Runtime keeps arithmetic on shapes on the CPU by design. These operators never work on shapes.
_COMPUTE_OPERATORS = re.compile(
    "Conv|Gemm|MatMul|Einsum|Pool|Normalization|GridSample|Resize|Attention|Softmax|LSTM|GRU|[eE]lu"
)
_INPUT_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}  # the others have NumPy's names


def has_provider() -> bool:
    """Return whether ONNX Runtime is installed with the CUDA provider."""
    if importlib.util.find_spec("onnxruntime") is None:
        return False
    import onnxruntime

    return PROVIDER in onnxruntime.get_available_providers()


class CudaEngine(Engine):
    """Runs the queued inputs as one batch, padded to a size that was verified at start-up."""

    name = "onnxruntime"
    device = Device.CUDA
    graph_version = "1"

    def __init__(
        self, model: bytes, shape: tuple[int, ...], allowed: list[Precision], outputs: list[str], probe: Probe
    ) -> None:
        """Raise `DeviceError` unless the whole network runs on the GPU and reproduces the outputs in `probe`."""
        self.precision = Precision.TF32 if Precision.TF32 in allowed else Precision.F32
        self._session = _open_session(model, self.precision)
        inputs = self._session.get_inputs()
        declared = [[axis if isinstance(axis, int) else None for axis in port.shape] for port in inputs]
        batch_size, full_shape = resolve_input_shape(declared, shape)
        self._input_name = inputs[0].name
        self._input_dtype = _INPUT_TYPES.get(inputs[0].type, inputs[0].type[7:-1])
        self._output_names = select_outputs([output.name for output in self._session.get_outputs()], outputs)
        sizes = [size for size in _BATCH_SIZES if size == 1 or size * math.prod(shape) <= _MAX_BATCH_VALUES]
        # One thread, so that whatever arrives during a batch waits together for the next.
        super().__init__(full_shape, [batch_size] if batch_size else sizes, thread_count=1)
        self._probe_input = make_probe_input(shape).reshape(full_shape)
        try:
            actual = summarise_outputs(self._warm_up(self._probe_input))
        except Exception as error:
            raise DeviceError(f"The first run on the GPU failed: {error}") from error
        if mismatches := list_probe_differences(actual, probe, _TOLERANCES[self.precision]):
            raise DeviceError(f"The GPU does not compute what the model should: {'; '.join(mismatches)}.")
        self._batch_sizes = [self._batch_sizes[0], *self._verify_batch_sizes(actual)]

    def _verify_batch_sizes(self, expected: Probe) -> list[int]:
        """Return the larger batch sizes up to the first that fails or lets one input affect another's outputs."""
        verified_sizes = []
        for size in self._batch_sizes[1:]:
            try:
                rows = self._run_batch([255 - self._probe_input] * (size - 1) + [self._probe_input])
            except Exception:  # the graph supports only one input, or GPU memory is low
                break
            if list_probe_differences(summarise_outputs(rows[-1]), expected, _TOLERANCES[self.precision]):
                break
            verified_sizes.append(size)
        return verified_sizes

    def _run(self, batch: NDArray[np.float32]) -> Tensors:
        outputs = self._session.run(self._output_names, {self._input_name: batch.astype(self._input_dtype, copy=False)})
        return {name: np.asarray(output, np.float32) for name, output in zip(self._output_names, outputs, strict=True)}

    def _diagnose(self, error: Exception) -> Exception:
        """Rerun the probe. If it fails too, the CUDA context is lost: mark the engine unusable and return why."""
        try:
            self._run_batch([self._probe_input])
        except Exception:
            self.usable = False
            return DeviceError(f"The GPU has failed, and Demur has to be restarted: {error}")
        return error

    def _release(self) -> None:
        self._session = None


def _open_session(model: bytes, precision: Precision) -> Any:
    """Open a CUDA session. Raises `DeviceError` if there is no GPU or a compute operator would run on the CPU."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options = {"use_tf32": str(int(precision is Precision.TF32))}
    try:
        # preload_dlls() prints each missing library, and standard output may be carrying JSON.
        with redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(model, settings, [(PROVIDER, options)], enable_fallback=False)
    except Exception as error:
        raise DeviceError(f"ONNX Runtime cannot run the network on a GPU: {error}") from error
    # Without a usable GPU, ONNX Runtime may only warn and go on with the CPU.
    if PROVIDER not in session.get_providers():
        raise DeviceError("ONNX Runtime found no usable GPU. Check the driver with nvidia-smi.")
    cpu_partitions = (
        partition for partition in session.get_provider_graph_assignment_info() if partition.ep_name != PROVIDER
    )
    if cpu_operators := {
        node.op_type
        for partition in cpu_partitions
        for node in partition.get_nodes()
        if _COMPUTE_OPERATORS.search(node.op_type)
    }:
        raise DeviceError(f"ONNX Runtime would run these operators on the CPU: {', '.join(sorted(cpu_operators))}.")
    return session
