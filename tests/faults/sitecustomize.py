"""Injects faults that cannot be caused from outside. Python runs this at start-up if its directory is on PYTHONPATH."""

import os
import signal
import sys
import time
from pathlib import Path


def inject_decoder_faults():
    """Make a file that ends in `FAULT:name` fail its decoder. `FAULT:name:path` fails only once, and deletes `path`."""
    from demur.imaging import reader

    read_image = reader.read_image
    faults = {
        "crash": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hang": lambda: time.sleep(600),
        "bug": lambda: {}["Planted^Patient"],
    }

    def read_with_fault(data, *arguments, **options):
        content, marker, fault = data.rpartition(b"FAULT:")
        if not marker:
            return read_image(data, *arguments, **options)
        name, _, trigger_path = fault.decode().partition(":")
        if trigger_path and not Path(trigger_path).exists():
            return read_image(content, *arguments, **options)
        if trigger_path:
            Path(trigger_path).unlink()
        return faults[name]()

    reader.read_image = read_with_fault


def inject_gpu_failure(path):
    """Substitute ONNX Runtime's CPU provider for CUDA, and fail every run once `path` exists."""
    from demur.inference import onnxruntime_engine

    run = onnxruntime_engine.CudaEngine._run
    onnxruntime_engine.PROVIDER = "CPUExecutionProvider"
    onnxruntime_engine._BATCH_SIZES = (1, 2)

    def run_with_fault(engine, batch):
        if path.exists():
            raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
        return run(engine, batch)

    onnxruntime_engine.CudaEngine._run = run_with_fault


if "demur.processes.decoder_main" in sys.orig_argv:
    inject_decoder_faults()
elif os.environ.get("GPU_LOST"):
    inject_gpu_failure(Path(os.environ["GPU_LOST"]))
