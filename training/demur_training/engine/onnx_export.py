"""Exports a PyTorch network to ONNX and restores it. The file stores each weight under its PyTorch name."""

import copy
import logging
import warnings
from contextlib import closing

import numpy as np
import onnx
import onnx.inliner
import torch
from numpy.typing import NDArray
from onnx import numpy_helper
from onnxscript.optimizer import remove_unused_nodes
from torch import Tensor, nn

from demur.errors import DemurError
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur_training.engine.deform_op import OPSET, use_custom_op

_TOLERANCE = 2e-3  # of an output's largest value, or of 1 if that is larger


class ExportError(DemurError):
    """The ONNX file does not compute what the PyTorch network does."""


def to_onnx(network: nn.Module, shape: tuple[int, ...], *, custom_op: bool = False) -> bytes:
    """Return `network` as an ONNX file with fp16 kernels and a dynamic batch axis.

    `network` maps (batch, 1, *shape) grey values to named outputs. `custom_op` replaces DeformConv with a function of
    standard operators. Raises `ExportError` if the file's outputs differ from PyTorch's.
    """
    network = copy.deepcopy(network).eval().to(memory_format=torch.contiguous_format)
    # Kernels are stored as fp16. Biases and batch-norm statistics are few, and need the range of f32.
    fp16_names = {name for name, weight in network.named_parameters() if weight.ndim > 1}
    for name in fp16_names:
        weight = network.get_parameter(name).data
        weight.copy_(weight.half())
    probes = torch.from_numpy(_make_probe_images(shape)).float()[:, None]
    with torch.no_grad():
        expected: dict[str, Tensor] = network(probes)
    model = _trace_network(network, probes, list(expected))
    _store_as_fp16(model.graph, fp16_names)
    if custom_op:
        use_custom_op(model)
        # The service swaps the custom op for OpenVINO's own kernel. Other runtimes run its body.
        validate_export(onnx.inliner.inline_local_functions(model).SerializeToString(), shape, expected)
    content: bytes = model.SerializeToString()
    validate_export(content, shape, expected)
    return content


def to_exact_onnx(network: nn.Module, shape: tuple[int, ...]) -> bytes:
    """Return `network`, which takes (batch, *shape), as an ONNX file whose weights are not rounded."""
    probes = torch.from_numpy(_make_probe_images(shape)).float()
    with torch.no_grad():
        expected: dict[str, Tensor] = network.eval()(probes)
    content: bytes = _trace_network(network, probes, list(expected)).SerializeToString()
    validate_export(content, shape, expected)
    return content


def extract_weights(model: bytes) -> dict[str, Tensor]:
    """Return the initializers of the ONNX file `model` by name: the weights and a few other constants."""
    initializers = onnx.load_from_string(model).graph.initializer
    return {initializer.name: torch.tensor(numpy_helper.to_array(initializer)) for initializer in initializers}


def restore_weights(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load `weights` into `network`, and raise `KeyError` if one is missing.

    Batch norm's step counters are skipped: they have no effect, and ONNX does not store them.
    """
    network.load_state_dict({name: weights[name] for name in network.state_dict() if "num_batches" not in name})
    network.eval()


def validate_export(model: bytes, shape: tuple[int, ...], expected: dict[str, Tensor]) -> None:
    """Run `model` on the service's engine, and raise `ExportError` if its outputs differ from `expected`."""
    with closing(open_engine(model, shape, Device.CPU)) as engine:
        runs = [engine.run(probe) for probe in _make_probe_images(shape)]
    for index, outputs in enumerate(runs):
        for name, actual in outputs.items():
            reference = expected[name][index].numpy()
            error = abs(actual - reference).max() / max(1, abs(reference).max())
            if not error <= _TOLERANCE:
                raise ExportError(
                    f"The ONNX file's {name} differ from PyTorch's by {error:.2g}; {_TOLERANCE} is allowed."
                )


def _make_probe_images(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return two images with detail at every scale: random walks along both axes."""
    walks = np.random.default_rng(0).normal(size=(2, *shape))
    walks = walks.cumsum(-1) + walks.cumsum(-2)
    return np.asarray(127.5 + 127.5 * np.tanh(walks / walks.std()), dtype=np.uint8)


def _trace_network(network: nn.Module, probes: Tensor, outputs: list[str]) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # warnings about the exporter's internals
        program = torch.onnx.export(
            network,
            (probes,),
            input_names=["pixels"],
            output_names=outputs,
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            optimize=False,  # it would fuse the batch norms away, and the bundle could not be trained again
            verbose=False,
        )
    assert program is not None
    # The exporter gives a convolution without a bias a zero bias, whose shape is wrong in the 3-D case.
    for node in program.model.graph:
        bias = node.inputs[2] if node.op_type == "Conv" and len(node.inputs) == 3 else None
        if bias is not None and (producer := bias.producer()) and producer.op_type == "Expand":
            node.replace_input_with(2, None)
    remove_unused_nodes(program.model)
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # The exporter's metadata contain stack traces with local paths.
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        item.ClearField("metadata_props")
    graph.ClearField("value_info")
    return model


def _store_as_fp16(graph: onnx.GraphProto, names: set[str]) -> None:
    """Convert the initializers in `names` to fp16, each with a Cast back to f32."""
    names = names & {
        initializer.name for initializer in graph.initializer
    }  # a weight that no output needs is not exported
    for initializer in graph.initializer:
        if initializer.name in names:
            initializer.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(initializer).astype(np.float16), initializer.name)
            )
    for node in graph.node:
        node.input[:] = [f"{name}.f32" if name in names else name for name in node.input]
    for name in sorted(names):
        graph.node.insert(0, onnx.helper.make_node("Cast", [name], [f"{name}.f32"], to=onnx.TensorProto.FLOAT))
