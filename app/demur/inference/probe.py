"""A fixed input and a network's outputs for it. A model card stores them so that an engine can be verified."""

import numpy as np
from numpy.typing import NDArray

from demur.inference.engine import Engine, Tensors

_PROBE_VALUE_COUNT = 16

Probe = dict[str, list[float]]  # the first values of each output


def make_probe_input(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return ramps with a different slope on each axis. It uses no random generator, so it never changes."""
    axes = np.indices(shape, sparse=True)
    return np.asarray(abs(sum((2 * index + 1) * axis for index, axis in enumerate(axes)) % 510 - 255), np.uint8)


def record_probe(engine: Engine, shape: tuple[int, ...]) -> Probe:
    return summarise_outputs(engine.run(make_probe_input(shape)))


def summarise_outputs(outputs: Tensors) -> Probe:
    """Return the first values of each output."""
    return {name: output.ravel()[:_PROBE_VALUE_COUNT].tolist() for name, output in outputs.items()}


def list_probe_differences(actual: Probe, expected: Probe, tolerance: float) -> list[str]:
    """Return a message for each output whose error exceeds `tolerance` * max(1, its largest expected value)."""
    messages = []
    for name in sorted(actual.keys() & expected.keys()):
        actual_values = np.array(actual[name])
        expected_values = np.array(expected[name])
        relative_error = (
            abs(actual_values - expected_values).max() / max(1, abs(expected_values).max())
            if actual_values.shape == expected_values.shape
            else np.inf
        )
        if not relative_error <= tolerance:
            messages.append(f"its {name} differ by {relative_error:.2g}, and {tolerance} is allowed")
    return messages
