"""Rewrites the chest network's four deformable convolutions for the CPU, where OpenVINO has them in f32 only.

The branches share their offsets and are summed, and sampling is linear. So each tap's four dilations are convolved
first, in any precision, and the result is sampled once: 9 samplings instead of 36, for the same function.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from openvino import opset15 as op

from demur.inference.deformable.taps import CORNERS, DILATIONS, MARGIN, TapLayout


def rewrite_deformable_convolutions(network: Any) -> None:
    """Rewrite a static-shape OpenVINO model in place. Other forms of deformable convolution are left unchanged."""
    blocks = defaultdict(list)
    for node in network.get_ordered_ops():
        if node.get_type_name() == "DeformableConvolution":
            blocks[_get_tensor_key(node.input_value(0)), _get_tensor_key(node.input_value(1))].append(node)
    for branches in blocks.values():  # an ensemble has one for each member
        branches.sort(key=lambda branch: branch.get_attributes()["dilations"])
        if len(branches) == len(DILATIONS) and all(map(_is_branch, branches, DILATIONS, strict=True)):
            products = [_find_only_consumer(branch, "Multiply") for branch in branches]
            if (total := _find_sum_node(products)) is not None:
                _rewrite(branches, products, total)


def _is_branch(node: Any, dilation: int) -> bool:
    """Return whether `node` is a shape-preserving 3x3 branch with `dilation`, a global mean and a scalar product."""
    dilations = [dilation] * 2
    x = node.input_value(0)
    expected_attributes: dict[str, object] = {
        "strides": [1, 1],
        "dilations": dilations,
        "pads_begin": dilations,
        "pads_end": dilations,
        "auto_pad": "explicit",
    }
    expected_attributes |= {"group": 1, "deformable_group": 1, "bilinear_interpolation_pad": True}
    mean = _find_only_consumer(node, "ReduceMean")
    product = _find_only_consumer(node, "Multiply")
    if node.get_attributes() != expected_attributes or node.get_input_size() != 3 or mean is None or product is None:
        return False
    if x.get_element_type().get_type_name() != "f32" or any(
        tensor.get_partial_shape().is_dynamic for tensor in (x, product.input_value(1))
    ):
        return False
    channels = x.shape[1]
    distinct_axes = op.parameter([2, 3, 4, 5])
    return (
        x.shape[0] == 1
        and list(node.input_value(2).shape) == [channels, channels, 3, 3]
        and list(product.input_value(1).shape) == [1, 1, 1, 1]
        and not mean.get_attributes()["keep_dims"]
        and str(op.reduce_mean(distinct_axes, mean.input_value(1)).get_output_partial_shape(0)) == "[2,3]"
    )


def _find_sum_node(terms: list[Any]) -> Any:
    """Return the node that adds `terms` from left to right, or None."""
    total = terms[0]
    for term in terms[1:]:
        addition = _find_only_consumer(term, "Add")
        operands = [_get_tensor_key(operand) for operand in addition.input_values()] if addition is not None else []
        if operands != [_get_tensor_key(total.output(0)), _get_tensor_key(term.output(0))]:
            return None
        total = addition
    return total


def _rewrite(branches: list[Any], products: list[Any], total: Any) -> None:
    """Replace one block. `products` scale each branch by its attention weight, and `total` is their sum."""
    x = branches[0].input_value(0)
    offsets = branches[0].input_value(1)
    _, channels, height, width = x.shape
    layout = TapLayout(height, width)
    kernels = _reshape(op.concat([branch.input_value(2) for branch in branches], 0), -1, channels, channels, 9)
    indices, weights = _build_bilinear_corners(offsets, layout)
    for branch, mean in zip(
        branches, _split(_build_branch_means(x, kernels, indices, weights, layout), 4), strict=True
    ):
        _find_only_consumer(branch, "ReduceMean").output(0).replace(mean)
    attention_weights = _reshape(op.concat([product.input_value(1) for product in products], 0), -1)
    kernels = op.multiply(op.transpose(kernels, [3, 1, 2, 0]), attention_weights)
    total.output(0).replace(_build_weighted_sum(x, kernels, indices, weights, layout).output(0))


def _build_bilinear_corners(offsets: Any, layout: TapLayout) -> tuple[Any, Any]:
    """Return the flat indices that each tap reads and their bilinear weights, both as (tap, corner, pixel)."""
    # Two leading axes of one keep OpenVINO from packing taps or corners as if they were channels.
    lowest, highest = layout.compute_offset_bounds()
    clamped = op.minimum(op.maximum(_reshape(offsets, 1, 1, 9, 2, -1), lowest), highest)
    floored = op.floor(clamped)
    # Indices are summed as integers, because bf16 cannot distinguish adjacent pixels of a large map.
    rows, columns = _split(op.convert(floored, np.int32), 2, axis=3)
    indices = op.add(op.add(op.multiply(rows, np.int32(layout.pitch)), columns), layout.compute_indices())
    down, right = (
        op.absolute(op.subtract(fraction, 1 - sides[:, None]))
        for fraction, sides in zip(
            _split(op.subtract(clamped, floored), 2, axis=3), np.array(CORNERS, np.float32).T, strict=True
        )
    )
    return _reshape(indices, 9, 4, -1), _reshape(op.multiply(down, right), 9, 4, -1)


def _build_branch_means(x: Any, kernels: Any, indices: Any, weights: Any, layout: TapLayout) -> Any:
    """Return each branch's mean as (branch, channel): the map weighted by how much each pixel is sampled."""
    zeros = np.zeros((9, layout.size), np.float32)
    sampling_weights = op.scatter_elements_update(zeros, _reshape(indices, 9, -1), _reshape(weights, 9, -1), 1, "sum")
    sampling_weights = _reshape(sampling_weights, 9, -1, layout.pitch)
    windows = [
        op.slice(sampling_weights, [tap, top, left], [tap + 1, top + layout.height, left + layout.width], [1, 1, 1])
        for tap, top, left in layout.list_windows()
    ]
    sums = op.matmul(_reshape(op.concat(windows, 0), len(windows), -1), _flatten_pixels(x), False, False)
    sums = op.transpose(_reshape(sums, 4, 1, 9, -1), [0, 1, 3, 2])
    return op.reduce_sum(op.multiply(op.divide(kernels, np.float32(layout.height * layout.width)), sums), [2, 3])


def _build_weighted_sum(x: Any, kernels: Any, indices: Any, weights: Any, layout: TapLayout) -> Any:
    """Return the attention-weighted sum of the branches. `kernels` is (tap, out, in, branch)."""
    channels = x.shape[1]
    padded = op.pad(x, [0, 0, MARGIN, MARGIN], [0, 0, layout.bottom_margin, MARGIN], "constant")
    row = _reshape_to_map(_flatten_pixels(padded), 1, layout.size)
    per_tap = (_split(op.transpose(tensor, [0, 2, 1]), 9) for tensor in (indices, weights))
    total = None
    for kernel, step, tap_indices, weight in zip(_split(kernels, 9), layout.list_steps(), *per_tap, strict=True):
        kernel = _reshape(kernel, channels, channels, 1, -1)
        if step < 0:  # the tap moves backwards as the dilation grows
            kernel = op.gather(kernel, [3, 2, 1, 0], 3)
        elif step == 0:  # the centre tap reads the same pixel at every dilation
            kernel = op.reduce_sum(kernel, [3], True)
        padding, dilation = layout.get_padding_and_dilation(step)
        table = _flatten_pixels(op.convolution(row, kernel, [1, 1], padding, padding, dilation))
        sample = op.embedding_bag_packed(table, op.squeeze(tap_indices, 0), op.squeeze(weight, 0))
        total = sample if total is None else op.add(total, sample)
    return _reshape_to_map(total, layout.height, layout.width)


def _find_only_consumer(node: Any, type_name: str) -> Any:
    """Return the single consumer of `node` whose type is `type_name`, or None."""
    consumers = [port.get_node() for port in node.output(0).get_target_inputs()]
    matches = [consumer for consumer in consumers if consumer.get_type_name() == type_name]
    return matches[0] if len(matches) == 1 else None


def _get_tensor_key(tensor: Any) -> tuple[str, int]:
    return tensor.get_node().get_name(), tensor.get_index()


def _reshape(tensor: Any, *shape: int) -> Any:
    return op.reshape(tensor, list(shape), False)


def _split(tensor: Any, part_count: int, axis: int = 0) -> Any:
    return op.split(tensor, axis, part_count).outputs()


def _flatten_pixels(maps: Any) -> Any:
    """Reshape to (pixel, channel), which is OpenVINO's memory layout for a feature map."""
    return _reshape(op.transpose(maps, [0, 2, 3, 1]), -1, maps.shape[1])


def _reshape_to_map(pixels: Any, height: int, width: int) -> Any:
    return op.transpose(_reshape(pixels, 1, height, width, -1), [0, 3, 1, 2])
