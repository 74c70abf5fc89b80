"""The block's four 3x3 deformable convolutions, without modulation, in a form that trains quickly on any device.

The branches share their offsets and are summed, and sampling is linear. So each tap's four dilations are convolved
first, and the result is sampled once. `demur.inference.deformable.rewrite` gives OpenVINO the same form.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demur.inference.deformable.taps import CORNERS, DILATIONS, MARGIN, TapLayout

type Attention = Callable[[Tensor], Tensor]  # from the branches' concatenated global means to their weights


class DeformableBranches(nn.ModuleList):
    """Computes `torchvision.ops.deform_conv2d` at each dilation, and sums the results with attention weights."""

    def __init__(self, channels: int) -> None:
        super().__init__(nn.Conv2d(channels, channels, 3, bias=False) for _ in DILATIONS)

    def forward(self, x: Tensor, offsets: Tensor, attention: Attention) -> Tensor:
        """`offsets` is (batch, 18, height, width): a (dy, dx) pair in pixels for each of the nine taps."""
        kernels: list[Tensor] = list(self.parameters())
        if torch.onnx.is_in_onnx_export():
            return _trace_onnx_branches(x, offsets, kernels, attention)
        canvas = TapLayout(*x.shape[2:])
        stacked = torch.stack(kernels).flatten(3)  # (branch, out, in, tap)
        indices, weights = _compute_corners(offsets, canvas)
        branch_weights = attention(_compute_branch_means(x, stacked, indices, weights, canvas).flatten(1))
        return _compute_weighted_sum(
            x, torch.einsum("nb,boit->tnoib", branch_weights, stacked), indices, weights, canvas
        )


def _trace_onnx_branches(x: Tensor, offsets: Tensor, kernels: list[Tensor], attention: Attention) -> Tensor:
    """Compute the same function with one DeformConv node per branch, for ONNX export."""
    branches = [
        torch.onnx.ops.symbolic(
            "DeformConv",
            (x, kernel, offsets),
            {"dilations": [dilation] * 2, "kernel_shape": [3, 3], "pads": [dilation] * 4},
            dtype=x.dtype,
            shape=x.shape,
        )
        for kernel, dilation in zip(kernels, DILATIONS, strict=True)
    ]
    branch_weights = attention(torch.cat([branch.mean((2, 3)) for branch in branches], dim=1))
    weighted = [branch * branch_weights[:, index, None, None, None] for index, branch in enumerate(branches)]
    return sum(weighted[1:], weighted[0])


def _compute_corners(offsets: Tensor, canvas: TapLayout) -> tuple[Tensor, Tensor]:
    """Return the canvas indices that the taps read and their bilinear weights, both (batch, tap, pixel, corner)."""
    min_offsets, max_offsets = (
        torch.as_tensor(bound, device=offsets.device) for bound in canvas.compute_offset_bounds()
    )
    clamped = (
        offsets.to(torch.promote_types(offsets.dtype, torch.float32))
        .reshape(len(offsets), 9, 2, -1)
        .clamp(min_offsets, max_offsets)
    )
    floored = clamped.floor()
    rows, columns = floored.nan_to_num().long().unbind(2)  # divergence is detected later, from the logits
    indices = (rows * canvas.pitch + columns)[..., None] + torch.as_tensor(
        canvas.compute_indices(), device=clamped.device
    ).mT
    down, right = ((1 - fraction, fraction) for fraction in (clamped - floored).unbind(2))
    return indices, torch.stack([down[row] * right[column] for row, column in CORNERS], dim=3)


def _compute_branch_means(x: Tensor, kernels: Tensor, indices: Tensor, weights: Tensor, canvas: TapLayout) -> Tensor:
    """Return each branch's global mean as (batch, branch, channel), without computing its output.

    The mean of the samples equals the input map weighted by how much each of its pixels is sampled.
    """
    sampled = weights.new_zeros(len(x), 9, canvas.size).scatter_add(2, indices.flatten(2), weights.flatten(2))
    by_tap = sampled.unflatten(2, (-1, canvas.pitch)).unbind(1)
    windows = [
        by_tap[tap][:, top : top + canvas.height, left : left + canvas.width]
        for tap, top, left in canvas.list_windows()
    ]
    sums = torch.stack(windows, dim=1).flatten(2) @ x.flatten(2).mT / (canvas.height * canvas.width)
    return torch.einsum("boit,nbti->nbo", kernels, sums.unflatten(1, (-1, 9)))


def _compute_weighted_sum(x: Tensor, kernels: Tensor, indices: Tensor, weights: Tensor, canvas: TapLayout) -> Tensor:
    """Return the summed branches. `kernels` is (tap, batch, out, in, branch); each image is one convolution group."""
    batch, channels = x.shape[:2]
    padded = F.pad(x, (MARGIN, MARGIN, MARGIN, canvas.bottom_margin))
    row = padded.permute(2, 3, 0, 1).contiguous().view(1, 1, canvas.size, -1).permute(0, 3, 1, 2)
    rows = indices * batch + torch.arange(batch, device=x.device).view(-1, 1, 1, 1)
    samples = []
    for kernel, step, tap_indices, weight in zip(
        kernels, canvas.list_steps(), rows.unbind(1), weights.unbind(1), strict=True
    ):
        kernel = kernel.flatten(0, 1)[:, :, None]
        kernel = kernel.flip(3) if step < 0 else kernel if step else kernel.sum(3, keepdim=True)
        padding, dilation = canvas.get_padding_and_dilation(step)
        table = F.conv2d(row, kernel, None, 1, padding, dilation, batch).permute(0, 2, 3, 1).reshape(-1, channels)
        samples.append(
            F.embedding_bag(
                tap_indices.flatten(0, 1), table.to(weight), mode="sum", per_sample_weights=weight.flatten(0, 1)
            )
        )
    return sum(samples[1:], samples[0]).view(batch, canvas.height, canvas.width, channels).permute(0, 3, 1, 2)
