"""The grading networks: R(2+1)D for clips, and ResNet for stills. Each comes in full size, and small for a CPU."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet
from torchvision.models.video import resnet as video_resnet

from demur_training.echo.recipes import FULL_SIZE, SMALL, STILLS_FULL_SIZE, STILLS_SMALL

# For grey values in 0..1, from the authors' earlier work on the same clips.
_MEAN = 0.099
_STD = 0.171
_SMALL_WIDTHS = (16, 32, 48, 64)


class EchoNet(nn.Module):
    """A grading network. Its logits are the grades, then any output that the method adds, then the view if learned."""

    def __init__(self, backbone: str, outputs: int, evidential: int = 0) -> None:
        """The first `evidential` outputs are the logs of a Dirichlet's alphas, so that their softmax is its mean."""
        super().__init__()
        self.backbone = backbone
        self.evidential = evidential
        self.body, width = _BODY_BUILDERS[backbone]()
        self.head = nn.Linear(width, outputs)

    @property
    def arguments(self) -> dict[str, str | int]:
        """The constructor's arguments, which the model card stores as `architecture`."""
        return {"backbone": self.backbone, "outputs": self.head.out_features, "evidential": self.evidential}

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return `logits` and `features` for (batch, 1, [frames,] size, size) `pixels` with values in 0..255."""
        pixels = (pixels / 255 - _MEAN) / _STD
        if self.backbone in (FULL_SIZE, STILLS_FULL_SIZE):  # three channels, so that pretrained weights fit
            pixels = torch.cat([pixels] * 3, dim=1)
        features = self.body(pixels).mean(tuple(range(2, pixels.ndim)))
        logits = self.head(features).float()
        if self.evidential:
            logits = torch.cat([F.softplus(logits[:, : self.evidential]).log1p(), logits[:, self.evidential :]], dim=1)
        return {"logits": logits, "features": features}


def _remove_head(network: nn.Module) -> tuple[nn.Module, int]:
    """Return a torchvision network's layers before its pooling, under their names, and their feature count."""
    *layers, _, (_, head) = network.named_children()
    assert isinstance(head, nn.Linear)
    return nn.Sequential(OrderedDict(layers)), head.in_features


def _build_small_clip_body() -> tuple[nn.Module, int]:
    stem_channels = _SMALL_WIDTHS[0]
    layers = [
        video_resnet.Conv2Plus1D(1, stem_channels, stem_channels, stride=2),
        nn.BatchNorm3d(stem_channels),
        nn.ReLU(),
    ]
    for in_channels, width in pairwise(_SMALL_WIDTHS):
        shortcut = nn.Sequential(nn.Conv3d(in_channels, width, 1, stride=2, bias=False), nn.BatchNorm3d(width))
        layers.append(
            video_resnet.BasicBlock(in_channels, width, video_resnet.Conv2Plus1D, stride=2, downsample=shortcut)
        )
    return nn.Sequential(*layers), _SMALL_WIDTHS[-1]


def _build_small_still_body() -> tuple[nn.Module, int]:
    stem_channels = _SMALL_WIDTHS[0]
    layers = [resnet.conv3x3(1, stem_channels, stride=2), nn.BatchNorm2d(stem_channels), nn.ReLU()]
    for in_channels, width in pairwise(_SMALL_WIDTHS):
        shortcut = nn.Sequential(resnet.conv1x1(in_channels, width, stride=2), nn.BatchNorm2d(width))
        layers.append(resnet.BasicBlock(in_channels, width, stride=2, downsample=shortcut))
    return nn.Sequential(*layers), _SMALL_WIDTHS[-1]


_BODY_BUILDERS: dict[str, Callable[[], tuple[nn.Module, int]]] = {
    FULL_SIZE: lambda: _remove_head(video_resnet.r2plus1d_18()),
    SMALL: _build_small_clip_body,
    STILLS_FULL_SIZE: lambda: _remove_head(resnet.resnet18()),
    STILLS_SMALL: _build_small_still_body,
}
