"""The adaptive deformable block, with its pooling pyramid folded.

As published, the pyramid pools each of four channel groups, upsamples it, convolves it, unshuffles it,
resizes it, and merges all 5,440 channels with a 3x3 convolution. Every step is linear, so one small
convolution at the pooled size and one matrix product per axis give the same result.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from demur.inference.deformable.taps import DILATIONS
from demur_training.chest.model.deform import DeformableBranches

POOL_SIZES = (2, 4, 8, 16)
UPSAMPLING_FACTORS = (16, 8, 4, 2)
MAX_OFFSET_PX = 5.0

type Kernels = list[tuple[Tensor, Tensor]]


class PublishedPyramid(nn.Module):
    """The pyramid with the paper's parameters. Calling it returns the equivalent folded kernels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        group = channels // len(POOL_SIZES)
        self.convs = nn.ModuleList(nn.Conv2d(group, group, 3, padding=1) for _ in POOL_SIZES)
        self.widths = [group * factor**2 for factor in UPSAMPLING_FACTORS]
        self.merge = nn.Conv2d(sum(self.widths), channels, 3, padding=1)

    def forward(self) -> tuple[Kernels, Tensor]:
        """Return each group's 3x3 kernel and bias onto (tap row, tap column, channel), and the merge's bias."""
        kernels = []
        merges = self.merge.weight.split(self.widths, dim=1)
        with torch.autocast(self.merge.weight.device.type, enabled=False):
            for conv, merge, factor in zip(self.convs, merges, UPSAMPLING_FACTORS, strict=True):
                merge = merge.unflatten(1, (-1, factor, factor))  # (out, group, row phase, column phase, 3, 3)
                # neighbours[p, k, n]: at phase p, tap k of the fine grid is in pooled neighbour n.
                fine_positions = torch.arange(factor).view(-1, 1) + torch.arange(-1, 2)
                neighbours = F.one_hot(fine_positions // factor + 1, 3).to(merge)
                unshuffled = torch.einsum("gckl,pkm,qln->gpqcmn", conv.weight, neighbours, neighbours)
                weight = torch.einsum("ogpqyx,gpqcmn->yxocmn", merge, unshuffled).flatten(0, 2)
                kernels.append((weight, torch.einsum("ogpqyx,g->yxo", merge, conv.bias).flatten()))
        assert self.merge.bias is not None
        return kernels, self.merge.bias


class FoldedPyramid(nn.Module):
    """The pyramid as folded kernels, which have a tenth of the published parameters. They are initialised to zero."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        shape = (9 * channels, channels // len(POOL_SIZES), 3, 3)
        self.weights = nn.ParameterList(torch.zeros(shape) for _ in POOL_SIZES)
        self.biases = nn.ParameterList(torch.zeros(9 * channels) for _ in POOL_SIZES)
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self) -> tuple[Kernels, Tensor]:
        return list(zip(self.weights, self.biases, strict=True)), self.bias


class AdaptiveDeformableBlock(nn.Module):
    """The paper's block. Its output has its input's shape, and is initially zero if it is a `residual`."""

    def __init__(self, channels: int, *, residual: bool) -> None:
        super().__init__()
        self.channels = channels
        self.residual = residual
        self.offsets = nn.Conv2d(channels, 18, 1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)
        self.branches = DeformableBranches(channels)
        self.attention = nn.Sequential(
            nn.Linear(len(DILATIONS) * channels, channels // 4),
            nn.ReLU(),
            nn.Linear(channels // 4, len(DILATIONS)),
            nn.Softmax(dim=1),
        )
        self.pyramid: nn.Module = FoldedPyramid(channels) if residual else PublishedPyramid(channels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the block's output, without the residual connection, and the offsets for Eq. 8."""
        offsets = MAX_OFFSET_PX * torch.tanh(self.offsets(x) / MAX_OFFSET_PX)
        return self._merge(self.branches(x, offsets, self.attention)), offsets

    @torch.no_grad()
    def fold(self) -> None:
        """Replace the published pyramid parameters with the equivalent folded kernels."""
        kernels, bias = self.pyramid()
        folded = FoldedPyramid(len(bias))
        for index, (weight, tap_bias) in enumerate(kernels):
            folded.weights[index].copy_(weight)
            folded.biases[index].copy_(tap_bias)
        folded.bias.copy_(bias)
        self.pyramid = folded

    def _merge(self, x: Tensor) -> Tensor:
        """Apply the pooling pyramid and its merging convolution to `x`."""
        _, channels, height, width = x.shape
        kernels, bias = self.pyramid()
        column_resized = []
        row_maps = []
        for index, (pool, (weight, tap_bias)) in enumerate(zip(POOL_SIZES, kernels, strict=True)):
            group = x.narrow(1, index * weight.shape[1], weight.shape[1])
            rows = height // pool
            columns = width // pool
            taps = F.conv2d(F.avg_pool2d(group, pool), weight, tap_bias, padding=1)
            taps = taps.reshape(-1, 3, 3, channels, rows, columns).permute(0, 3, 1, 4, 2, 5)
            taps = taps.reshape(-1, channels, 3 * rows, 3 * columns)
            column_resized.append(taps @ torch.as_tensor(_build_resize_matrix(columns, width), device=x.device).to(x))
            row_maps.append(_build_resize_matrix(rows, height))
        row_map = torch.as_tensor(np.concatenate(row_maps).T.copy(), device=x.device).to(x)
        return torch.add(row_map @ torch.cat(column_resized, dim=2), bias.view(-1, 1, 1))


@cache
def _build_resize_matrix(pooled_size: int, full_size: int) -> NDArray[np.float64]:
    """Return a (3 * pooled_size, full_size) matrix: a bilinear resize, then each tap's zero-padded shift."""
    source = (np.arange(full_size) + 0.5) * pooled_size / full_size - 0.5
    resize = np.maximum(0, 1 - abs(source.clip(0, pooled_size - 1) - np.arange(pooled_size)[:, None]))
    padded = np.pad(resize, ((0, 0), (1, 1)))
    return np.concatenate([padded[:, tap : tap + full_size] for tap in range(3)])
