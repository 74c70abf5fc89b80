"""A U-Net that segments the lungs and the heart, and detects lung parts that are cut off or covered."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.tasks.chest.anatomy import HIDDEN_PARTS, INPUT_SIZE, MASK_NAMES

_WIDTHS = (16, 32, 48, 64, 96)


def _create_layer(input_channels: int, output_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(input_channels, output_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


class AnatomyNet(nn.Module):
    """Maps (batch, 1, 128, 128) grey values, 0 to 255, to the logits `masks` and `hidden`."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            nn.Sequential(_create_layer(previous, width, 2), _create_layer(width, width))
            for previous, width in zip((1, *_WIDTHS), _WIDTHS, strict=False)
        )
        decoder_widths = _WIDTHS[-2::-1]
        self.projections = nn.ModuleList(
            nn.Conv2d(previous, width, 1) for previous, width in zip(_WIDTHS[:0:-1], decoder_widths, strict=True)
        )
        self.decoder = nn.ModuleList(_create_layer(width, width) for width in decoder_widths)
        self.mask_head = nn.Conv2d(_WIDTHS[0], 4 * len(MASK_NAMES), 3, padding=1)
        cell_count = (INPUT_SIZE >> len(_WIDTHS)) ** 2
        self.hidden_head = nn.Sequential(
            nn.Flatten(), nn.Linear(cell_count * _WIDTHS[-1], 128), nn.ReLU(), nn.Linear(128, len(HIDDEN_PARTS))
        )

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features = (pixels - 127.5) / 64
        skips = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        hidden = self.hidden_head(skips.pop())
        for projection, layer in zip(self.projections, self.decoder, strict=True):
            features = layer(functional.interpolate(projection(features), scale_factor=2.0) + skips.pop())
        return {"masks": functional.pixel_shuffle(self.mask_head(features), 2), "hidden": hidden}


def compute_mask_loss(logits: Tensor, masks: Tensor, weights: Tensor) -> Tensor:
    """Return cross-entropy plus Dice loss, averaged over the masks with the (batch, 3) `weights`."""
    predicted = logits.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean((2, 3))
    dice = (2 * (predicted * masks).sum((2, 3)) + 1) / ((predicted.square() + masks.square()).sum((2, 3)) + 1)
    return ((2 * entropy + 1 - dice) * weights).sum() / weights.sum().clamp(min=1)


def compute_hidden_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy over the `targets` that are not NaN."""
    is_known = ~torch.isnan(targets)
    entropy = functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
    return (entropy * is_known).sum() / is_known.sum().clamp(min=1)
