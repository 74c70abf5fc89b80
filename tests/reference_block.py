"""The adaptive deformable block as published: the reference for the folded block, and the speed baseline."""

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import deform_conv2d


class ReferenceBlock(nn.Module):
    """Computes with the parameters of `block`, whose pyramid must still be the published one."""

    def __init__(self, block):
        super().__init__()
        self.block = block
        self.channels = block.channels
        self.residual = False

    def forward(self, x):
        block = self.block
        offsets = 5 * torch.tanh(block.offsets(x) / 5)
        branches = [
            deform_conv2d(x, offsets, branch.weight, padding=dilation, dilation=dilation)
            for branch, dilation in zip(block.branches, (1, 3, 5, 7), strict=True)
        ]
        branch_weights = block.attention(torch.cat([branch.mean((2, 3)) for branch in branches], dim=1))
        summed = (torch.stack(branches, dim=1) * branch_weights[:, :, None, None, None]).sum(dim=1)
        parts = []
        steps = zip(summed.chunk(4, dim=1), block.pyramid.convs, ((2, 16), (4, 8), (8, 4), (16, 2)), strict=True)
        for group, conv, (pool, factor) in steps:
            upsampled = F.interpolate(F.avg_pool2d(group, pool), scale_factor=factor, mode="nearest")
            parts.append(F.interpolate(F.pixel_unshuffle(conv(upsampled), factor), x.shape[2:], mode="bilinear"))
        return block.pyramid.merge(torch.cat(parts, dim=1)), offsets
