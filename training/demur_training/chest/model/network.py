"""AdURA-Net, the ensemble that a chest bundle exports, and the plain classifier that serves as a teacher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional as F

from demur_training.chest.model.block import AdaptiveDeformableBlock

# The evidence head's initial bias. After the softplus it gives S = 5, the gate's threshold, with a non-zero gradient.
INITIAL_EVIDENCE_BIAS = 1.25


@dataclass(frozen=True)
class AduraOutputs:
    """What `AduraNet` returns. A field is None if the network lacks the head or block that computes it."""

    logits: Tensor  # (batch, labels)
    evidence: Tensor | None  # (batch, findings, 2): for the negative class, then for the positive class
    block_maps: Tensor | None  # (batch, channels, size / 4, size / 4): the block's output, without the residual
    offsets: Tensor | None  # (batch, 18, size / 4, size / 4), in pixels of the stem's output
    feature_maps: Tensor  # (batch, features, size / 32, size / 32): the input of the global average pooling

    @property
    def uncertainty(self) -> Tensor:
        """(batch, findings): u = 2 / S, where S is the Dirichlet strength. The paper abstains if u > 0.4."""
        if self.evidence is None:
            raise ValueError("uncertainty requires an evidence head, but the network has evidence_count=0.")
        return 2 / (self.evidence + 1).sum(-1)


def standardise_images(images: Tensor) -> Tensor:
    """Map grey values in 0..255 to the scale that ImageNet weights expect."""
    return (images - 127.5) / 64


def resize_maps(maps: Tensor, size: int) -> Tensor:
    return maps if maps.shape[-1] == size else F.interpolate(maps, (size, size), mode="bilinear", antialias=True)


class AduraNet(nn.Module):
    """AdURA-Net: a DenseNet with an adaptive deformable block after its stem, a classifier and an evidence head.

    The input is a (batch, 1, size, size) float tensor of grey values in 0..255, with a size of at least 64.
    The output is an `AduraOutputs`, which `AduraLoss` takes.

    Args:
        label_count: The number of labels, each with one logit.
        backbone: The name of a timm DenseNet, such as "densenet121", "densenet161" or "densenet201".
        evidence_count: The evidence head covers this many of the first labels: all by default, and 0 omits the head.
        block: Whether to add the adaptive deformable block. `add_block` can add it later.
        pretrained: Whether to download ImageNet weights for the backbone. The block is then a residual that starts at
            zero, which preserves the pretrained features. Otherwise it replaces the stem's output, as in the paper.
    """

    def __init__(
        self,
        label_count: int,
        *,
        backbone: str = "densenet121",
        evidence_count: int | None = None,
        block: bool = True,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        densenet: Any = timm.create_model(backbone, pretrained=pretrained, in_chans=1, num_classes=0)
        layers = list(densenet.features)
        self.stem = nn.Sequential(*layers[:3])
        self.stem_channels: int = layers[0].out_channels
        self.block: AdaptiveDeformableBlock | None = None
        self.body = nn.Sequential(*layers[3:])
        for transition in self.body[1:-2:2]:
            # Move the 1x1 convolution after the average pooling: they commute, and it then costs a quarter as much.
            convolution = transition.conv
            del transition.conv
            transition.conv = convolution
        self.classifier = nn.Linear(densenet.num_features, label_count)
        evidence_count = label_count if evidence_count is None else evidence_count
        self.evidence = nn.Linear(densenet.num_features, 2 * evidence_count) if evidence_count else None
        if self.evidence is not None:
            nn.init.constant_(self.evidence.bias, INITIAL_EVIDENCE_BIAS)
        if block:
            self.add_block(residual=pretrained)

    def add_block(self, *, residual: bool, channels: int | None = None) -> AdaptiveDeformableBlock:
        """Add a new block and return it. A `residual` block may cover only the stem's first `channels`."""
        self.block = AdaptiveDeformableBlock(channels or self.stem_channels, residual=residual)
        return self.block

    def get_dense_blocks(self) -> list[Any]:
        return list(self.body)[:-1:2]

    def get_dense_layers(self) -> list[Any]:
        return [layer for dense_block in self.get_dense_blocks() for layer in dense_block.values()]

    @property
    def widths(self) -> list[int]:
        """The channel count of the bottlenecks in each of the four dense blocks."""
        return [dense_block["denselayer1"].conv1.out_channels for dense_block in self.get_dense_blocks()]

    def replace_bottlenecks(self, widths: Sequence[int]) -> None:
        """Give each dense block new, randomly initialised bottlenecks with its channel count in `widths`."""
        for dense_block, width in zip(self.get_dense_blocks(), widths, strict=True):
            for layer in dense_block.values():
                layer.conv1 = nn.Conv2d(layer.conv1.in_channels, width, 1, bias=False)
                layer.norm2 = BatchNormAct2d(width)
                layer.conv2 = nn.Conv2d(width, layer.conv2.out_channels, 3, padding=1, bias=False)

    def load_teacher_weights(self, teacher: Teacher) -> None:
        """Copy the backbone and the classifier from a teacher with the same backbone."""
        densenet: Any = teacher.model
        for layer, teacher_layer in zip([*self.stem, *self.body], densenet.features, strict=True):
            layer.load_state_dict(teacher_layer.state_dict())
        self.classifier.load_state_dict(densenet.classifier.state_dict())

    def forward(self, images: Tensor) -> AduraOutputs:
        """Return the outputs for (batch, 1, size, size) `images` with grey values in 0..255."""
        maps, block_maps, offsets = self.run_stem_and_block(images)
        feature_maps = self.body(maps.contiguous(memory_format=torch.channels_last) if self.training else maps)
        features = feature_maps.mean((2, 3))
        evidence = None
        if self.evidence is not None:
            evidence = F.softplus(self.evidence(features).float()).unflatten(1, (-1, 2))
        return AduraOutputs(self.classifier(features).float(), evidence, block_maps, offsets, feature_maps)

    def run_stem_and_block(self, images: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the body's input, the block's output and the block's offsets."""
        maps = self.stem(standardise_images(images))
        if self.block is None:
            return maps, None, None
        bypassed_channels = self.stem_channels - self.block.channels
        block_maps, offsets = self.block(maps[:, :-bypassed_channels] if bypassed_channels else maps)
        padded = F.pad(block_maps, (0, 0, 0, 0, 0, bypassed_channels)) if bypassed_channels else block_maps
        body_input = maps + padded.to(maps) if self.block.residual else padded.to(maps)
        return body_input, block_maps, offsets


class Ensemble(nn.Module):
    """The network that a chest bundle exports: one AdURA-Net, or several with their outputs averaged."""

    def __init__(self, members: Sequence[AduraNet]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.networks = list(members)  # the same modules, typed

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the ONNX outputs by name: `logits`, `features`, `maps` and, with an evidence head, `evidence`."""
        member_outputs: list[AduraOutputs] = [network(images) for network in self.networks]
        # Class activation maps: each label's logit without its bias, before the global average pooling.
        activation_maps = [
            F.conv2d(outputs.feature_maps, network.classifier.weight[:, :, None, None])
            for network, outputs in zip(self.networks, member_outputs, strict=True)
        ]
        combined = {
            "logits": _compute_mean([outputs.logits for outputs in member_outputs]),
            "features": torch.cat([outputs.feature_maps.mean((2, 3)) for outputs in member_outputs], dim=1),
            "maps": _compute_mean(activation_maps),
        }
        if evidence := [outputs.evidence for outputs in member_outputs if outputs.evidence is not None]:
            combined["evidence"] = _compute_mean(evidence)
        return combined


def _compute_mean(tensors: list[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0]) / len(tensors)


class Teacher(nn.Module):
    """A plain timm classifier with ImageNet weights. It resizes its input to `size`; `options` go to timm."""

    def __init__(self, backbone: str, label_count: int, size: int, **options: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.size = size
        self.model = timm.create_model(backbone, pretrained=True, in_chans=1, num_classes=label_count, **options)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(standardise_images(resize_maps(images, self.size)))
        return logits.float()

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (batch, labels) logits and the (batch, labels, height, width) class activation maps."""
        maps = self._classify_positions(self._compute_features(images))
        return maps.mean((2, 3)), maps

    def _compute_features(self, images: Tensor) -> Tensor:
        """Return the backbone's (batch, height, width, channels) features."""
        model: Any = self.model
        features: Tensor = model.forward_features(standardise_images(resize_maps(images, self.size)))
        if features.ndim == 4:
            return features.permute(0, 2, 3, 1)
        patches = features[:, model.num_prefix_tokens :]  # a transformer's tokens
        return torch.unflatten(patches, 1, (math.isqrt(patches.shape[1]), -1))

    def _classify_positions(self, features: Tensor) -> Tensor:
        model: Any = self.model
        maps: Tensor = model.get_classifier()(features)
        return maps.permute(0, 3, 1, 2).float()


class LogMeanExpTeacher(Teacher):
    """A teacher whose odds are the mean of each position's odds, so that one small region can decide a logit."""

    def __init__(self, backbone: str, label_count: int, size: int, **options: Any) -> None:
        super().__init__(backbone, label_count, size, **options)
        for name, parameter in self.model.named_parameters():
            if name.startswith("head.norm"):  # it follows the backbone's own pooling, and gets no gradient
                parameter.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        logits, _ = self.predict(images)
        return logits

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self._compute_features(images)
        maps = self._classify_positions(F.layer_norm(features, features.shape[-1:]))
        return maps.logsumexp((2, 3)) - math.log(maps[0, 0].numel()), maps


@torch.no_grad()
def initialise_to_prevalence(classifier: nn.Linear, labels: Tensor) -> None:
    """Set each bias to its label's log odds and shrink the weights.

    Otherwise the first steps would distort the pretrained features only to learn that findings are rare.
    """
    prevalence = ((labels == 1).sum(0) + 0.5) / ((labels >= 0).sum(0) + 1)
    classifier.weight.mul_(0.1)
    classifier.bias.copy_(prevalence.logit())
