"""Reads ONNX into OpenVINO, with graph rewrites for speed and for deterministic rounding."""

from typing import Any

import numpy as np
import openvino
from openvino import opset8 as op
from openvino import passes
from openvino.frontend.onnx import ConversionExtension


def create_core() -> Any:
    """Return an OpenVINO core with Demur's operator conversions registered."""
    core = openvino.Core()
    # OpenVINO does not expand ONNX functions, so the exported custom operator needs a conversion.
    core.add_extension(ConversionExtension("DeformConv3x3", "demur", _convert_deformable_convolution))
    core.add_extension(ConversionExtension("Gemm", _convert_gemm))
    return core


def split_after_stem(network: Any) -> tuple[Any, Any] | None:
    """Split `network` into its stem, up to the first max-pool of each ensemble member, and its body.

    Returns None if a path from the input to an output passes through no max-pool.
    """
    network = network.clone()
    folding = passes.Manager()
    # Without folding, the body would still depend on the input for its batch size.
    folding.register_pass(passes.ConstantFolding())
    folding.run_passes(network)
    pools = []
    stem: set[str] = set()
    body: set[str] = set()
    for node in network.get_ordered_ops():
        name = node.get_name()
        type_name = node.get_type_name()
        sources = {source.get_node().get_name() for source in node.input_values()}
        if sources & body or type_name == "Result":
            if sources & stem:
                return None
            body.add(name)
        elif sources & stem and type_name == "MaxPool":
            if any(indices.get_target_inputs() for indices in node.outputs()[1:]):
                return None
            pools.append(node.output(0))
            body.add(name)
        elif sources & stem or type_name == "Parameter":
            stem.add(name)
    body_inputs = [
        op.parameter(pool_output.get_partial_shape(), pool_output.get_element_type()) for pool_output in pools
    ]
    for pool_output, body_input in zip(pools, body_inputs, strict=True):
        for consumer in pool_output.get_target_inputs():
            consumer.replace_source_output(body_input.output(0))
    return openvino.Model(pools, network.get_parameters()), openvino.Model(network.get_results(), body_inputs)


def _convert_gemm(node: Any) -> Any:
    """Build alpha * A B + beta * C with a 1x1 convolution. OpenVINO's MatMul rounds by its thread count."""
    a, b, *addends = (node.get_input(index) for index in range(node.get_input_size()))
    element_type = a.get_element_type()

    def scale(tensor: Any, attribute: str) -> Any:
        factor = node.get_attribute(attribute, 1.0)
        return tensor if factor == 1 else op.multiply(tensor, op.convert(op.constant(np.float32(factor)), element_type))

    a = op.transpose(a, [1, 0]) if node.get_attribute("transA", 0) else a
    b = b if node.get_attribute("transB", 0) else op.transpose(b, [1, 0])
    product = op.convolution(op.unsqueeze(a, [2, 3]), op.unsqueeze(b, [2, 3]), [1, 1], [0, 0], [0, 0], [1, 1])
    total = scale(op.squeeze(product, [2, 3]), "alpha")
    if addends and addends[0].get_node().get_type_name() != "NullNode":  # an input that is named "" is absent
        total = op.add(total, scale(addends[0], "beta"))
    return total.outputs()


def _convert_deformable_convolution(node: Any) -> Any:
    x, weight, offsets = (node.get_input(index) for index in range(3))
    dilations = [int(node.get_attribute("dilation"))] * 2
    convolution = op.deformable_convolution(
        x, offsets, weight, [1, 1], dilations, dilations, dilations, bilinear_interpolation_pad=True
    )
    return convolution.outputs()
