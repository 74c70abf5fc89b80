"""Shared parts of the imported networks that are built on torchvision's ConvNeXt."""

from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.convnext import CNBlock, ConvNeXt, LayerNorm2d

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def normalise_pixels(pixels: Tensor) -> Tensor:
    """Standardise `pixels` of shape (batch, 3, ...) and range 0 to 255 with ImageNet's statistics."""
    shape = (3, *[1] * (pixels.ndim - 2))
    mean = pixels.new_tensor(_IMAGENET_MEAN).view(shape)
    deviation = pixels.new_tensor(_IMAGENET_DEVIATION).view(shape)
    return (pixels / 255 - mean) / deviation


def remove_transposes(network: ConvNeXt) -> None:
    """Replace the ConvNeXt's channels-last layers in place with equivalents that need no transpose."""
    for stage in network.features:
        for index, layer in enumerate(stage):
            if isinstance(layer, CNBlock):
                stage[index] = _ChannelsFirstBlock(layer)
            elif isinstance(layer, LayerNorm2d):
                stage[index] = _ChannelNorm(layer)


class _ChannelNorm(nn.Module):
    """Layer normalisation over the channels of (batch, channels, rows, columns)."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(dim=1, keepdim=True)
        standardized = centred / ((centred**2).mean(dim=1, keepdim=True) + self.norm.eps).sqrt()
        return standardized * self.norm.weight[:, None, None] + self.norm.bias[:, None, None]


class _ChannelsFirstBlock(nn.Module):
    """A ConvNeXt block whose two Linear layers are 1 x 1 convolutions."""

    def __init__(self, block: CNBlock) -> None:
        super().__init__()
        self.depthwise, _, norm, self.widen, _, self.narrow, _ = block.block
        self.norm = _ChannelNorm(norm)
        self.scale = block.layer_scale

    def forward(self, x: Tensor) -> Tensor:
        expanded = functional.conv2d(self.norm(self.depthwise(x)), self.widen.weight[..., None, None], self.widen.bias)
        narrow = functional.conv2d(functional.gelu(expanded), self.narrow.weight[..., None, None], self.narrow.bias)
        return x + narrow.mul(self.scale)
