"""Selects and opens the engine for a network."""

import logging
from collections.abc import Iterable

from demur.errors import DeviceError
from demur.inference.engine import Device, Engine, Tensors
from demur.inference.onnxruntime_engine import CudaEngine, has_provider
from demur.inference.openvino_engine import CpuEngine
from demur.inference.probe import Probe, record_probe
from demur.schemas.model_card import Precision

__all__ = ["Device", "Engine", "Tensors", "open_engine"]

_logger = logging.getLogger("demur")


def open_engine(
    model: bytes,
    shape: tuple[int, ...],
    device: Device,
    allowed: Iterable[Precision] = (),
    outputs: Iterable[str] = (),
    *,
    probe: Probe | None = None,
) -> Engine:
    """Return a warmed-up engine for inputs of `shape`. If `outputs` is not empty, only those are computed.

    It uses the fastest `allowed` precision that the hardware supports, else f32. A GPU is used only if it reproduces
    `probe`, which is recorded in f32, or the CPU's outputs if there is no probe. Raises `BundleError` if the network
    cannot run, and `DeviceError` if `device` is CUDA and no GPU is usable.
    """
    allowed = list(allowed)
    outputs = list(outputs)
    if device is not Device.CPU and has_provider():
        if not probe:
            with CpuEngine(model, shape, [], outputs) as reference:
                probe = record_probe(reference, shape)
        try:
            return CudaEngine(model, shape, allowed, outputs, probe)
        except DeviceError as error:
            if device is Device.CUDA:
                raise
            _logger.warning("Demur runs this model on the CPU. %s", error)
    elif device is Device.CUDA:
        raise DeviceError("CUDA needs onnxruntime-gpu, which Demur's `gpu` extra installs in place of onnxruntime.")
    return CpuEngine(model, shape, allowed, outputs)
