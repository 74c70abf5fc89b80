"""Disables the telemetry of dependencies. Importing `demur` does this before it imports any of them."""

import os
import sys


def disable_telemetry() -> None:
    """Disable the telemetry of ONNX Runtime, Hugging Face Hub and OpenVINO."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # None makes the import fail, and OpenVINO then uses its no-op stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
