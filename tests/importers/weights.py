"""Seeded weights with the published key layouts."""

import zlib

import numpy as np
import torch
from torch import nn
from torchvision.models import convnext_tiny
from torchvision.models.video import r2plus1d_18

# The published implementation's logits, in its label order, for the seeded PanEcho weights and inputs below.
PANECHO_OUTPUTS = ["mild_or_moderate", "normal", "severe"]
PANECHO_LOGITS = {1: [-0.77136, -0.11949, 0.56572], 5: [-0.76802, -0.15832, 0.50201]}
VIEW_CLASSES = ["PSLA_EM", "PSLA_cards", "IVC_EM", "IVC_cards", "PSSA", "A4C", "SX", "Lung", "Indeterminate"]


def make_seeded_tensor(key, shape):
    noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith("layer_scale"):
        values = 0.3 + 0.03 * noise
    elif len(shape) > 1:
        values = noise / np.sqrt(np.prod(shape[1:]))
    else:
        values = 1 + 0.1 * noise if key.endswith(("weight", "running_var")) else 0.02 * noise
    return torch.tensor(values, dtype=torch.float32)


def make_seeded_state_dict(network, prefix=""):
    shapes = {prefix + key: tuple(value.shape) for key, value in network.state_dict().items()}
    return {key: make_seeded_tensor(key, shape) if shape else torch.tensor(0) for key, shape in shapes.items()}


def make_panecho_weights():
    with torch.device("meta"):
        images = convnext_tiny()
        images.classifier[2] = nn.Identity()
        parts = {
            "encoder.encoder.model.": images,
            **{f"encoder.transformer.layers.{index}.": nn.TransformerEncoderLayer(768, 8, 768) for index in range(4)},
            "AVStenosis_head.1.": nn.Linear(768, 3),
            "EF_head.1.": nn.Linear(768, 1),
        }
    weights = {
        key: value for prefix, part in parts.items() for key, value in make_seeded_state_dict(part, prefix).items()
    }
    angles = np.arange(16)[:, None] / 10_000 ** (np.arange(0, 768, 2) / 768)
    positions = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(1, 16, 768)
    return weights | {"encoder.time_encoder.pe": torch.tensor(positions, dtype=torch.float32)}


def make_view_weights():
    """Return the content of a view classifier's file, whose bias makes PLAX the likeliest view of any clip."""
    with torch.device("meta"):
        network = convnext_tiny(num_classes=len(VIEW_CLASSES))
    weights = make_seeded_state_dict(network)
    weights["classifier.2.bias"][:2] += 3
    return {"model": {key: weight.half() for key, weight in weights.items()}, "classes": VIEW_CLASSES}


def make_panecho_input(k):
    c, t, y, x = np.indices((3, 16, 224, 224), sparse=True)
    return ((y * (1 + c) + x * (k + t % 3) + 29 * t) % 256).astype(np.uint8)


def make_echonet_network(seed):
    torch.manual_seed(seed)
    network = r2plus1d_18(num_classes=6).eval()
    network.load_state_dict(
        dict(zip(network.state_dict(), make_seeded_state_dict(network, str(seed)).values(), strict=True))
    )
    return network
