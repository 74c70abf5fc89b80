"""Detects ONNX graphs that would load and run, but give wrong scores."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from demur.errors import BundleError, DemurError

# Operators that leave the differences between pixel values unchanged, given constant other inputs.
_GAIN_PRESERVING_OPERATORS = {"Add", "Sub", "Cast", "Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Tile"}
# Covers 255, 127.5, and 255 times ImageNet's deviation, which exporters fold into one constant of about 58.
_MIN_RESCALING_DIVISOR = 30


def require_inference_mode(model: onnx.ModelProto, path: Path) -> None:
    """Raise BundleError if a node normalises by the batch's statistics, or drops values at random."""
    constants = _collect_constants(model.graph)
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            # Before opset 14, the optional outputs select training mode.
            has_training_flag = any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)
            if has_training_flag or any(node.output[1:]):
                raise _make_training_mode_error(path, "batch normalisation")
        elif node.op_type == "Dropout" and any(_read_constant(constants, name) for name in node.input[2:]):
            raise _make_training_mode_error(path, "dropout")


def require_single_rescaling(model: onnx.ModelProto, input_name: str, divisor: float, path: Path) -> None:
    """Raise DemurError if the graph rescales 8-bit values itself, after Demur has divided them by `divisor`."""
    graph_divisor = _measure_input_divisor(model.graph, input_name)
    if min(divisor, graph_divisor) >= _MIN_RESCALING_DIVISOR:
        raise DemurError(
            f"{path} divides its input by {graph_divisor:.4g} itself, and these options divide it by {divisor:.4g} "
            "before that. Give --scale 1, and no --mean or --deviation that the graph already applies."
        )


def _measure_input_divisor(graph: onnx.GraphProto, input_name: str) -> float:
    """Return the factor by which the elementwise operators before the first layer divide the input."""
    constants = _collect_constants(graph)
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input if node.op_type != "Shape" else ():
            consumers[name].append(node)
    divisor = 1.0
    tensor_name = input_name
    while len(consumers[tensor_name]) == 1:
        (node,) = consumers[tensor_name]
        if node.op_type in ("Mul", "Div"):
            first, second = node.input
            operand = _read_constant(constants, first if node.op_type == "Mul" and second == tensor_name else second)
            if operand is None or not operand.any():
                break
            magnitude = float(np.abs(operand.astype(float)).mean())
            divisor *= magnitude if node.op_type == "Div" else 1 / magnitude
        elif node.op_type not in _GAIN_PRESERVING_OPERATORS:
            break
        tensor_name = node.output[0]
    return divisor


def _collect_constants(graph: onnx.GraphProto) -> dict[str, Any]:
    """Return the initializers and the values of Constant nodes, by tensor name. Casts of them are included."""
    constants: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = helper.get_attribute_value(node.attribute[0])
        elif node.op_type in ("Cast", "CastLike", "Identity") and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def _read_constant(constants: dict[str, Any], name: str) -> NDArray[Any] | None:
    if name not in constants:
        return None
    value = constants[name]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _make_training_mode_error(path: Path, layer_name: str) -> BundleError:
    return BundleError(
        f"{path} has {layer_name} in training mode, so its scores are not those of the trained network. "
        "Export it again in inference mode: in PyTorch, call model.eval() first."
    )
