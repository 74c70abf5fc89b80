"""Importer for PanEcho (Holste et al., JAMA 2025). Only the aortic stenosis head is exported."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models import convnext_tiny

from demur.errors import BundleError
from demur.schemas.model_card import EchoCard, EchoNetworkSpec, Provenance
from demur.schemas.preprocessing import ClipMethod, ClipPreprocessing
from demur_training.engine.onnx_export import to_exact_onnx
from demur_training.engine.torch_files import read_torch_file
from demur_training.importers.convnext import normalise_pixels, remove_transposes
from demur_training.importers.weights import compute_sha256, load_prefixed_weights

URL = "https://github.com/CarDS-Yale/PanEcho/releases/download/v1.0/panecho.pt"
SHA256 = "896a279d2e5d669dd762adb2077e948ec38087006d2b4001657b87a132e2da35"
LICENCE = "CC BY-NC-SA 4.0"
TERMS = (
    f"PanEcho's weights are under {LICENCE} (https://creativecommons.org/licenses/by-nc-sa/4.0/), and so is the "
    "bundle: no commercial use, credit Holste et al., JAMA 2025, and share only on the same terms."
)
PREPROCESSING = ClipPreprocessing(method=ClipMethod.PANECHO, frames=16, size=224, resize=256)
GRADES = ["normal", "mild_or_moderate", "severe"]
_HEAD_LABELS = ["mild_or_moderate", "normal", "severe"]  # the authors' order
_EMBEDDING_SIZE = 768


def convert_panecho(path: Path) -> tuple[EchoCard, bytes]:
    """Return the model card and the ONNX graph for the published weight file at `path`."""
    panecho = load_panecho(path)
    remove_transposes(panecho.images)
    model = to_exact_onnx(panecho, PREPROCESSING.input_shape)
    provenance = Provenance(
        trained_on="PanEcho's echocardiograms, from Yale",
        licence=LICENCE,
        credits=["PanEcho: Holste et al., JAMA 2025, https://github.com/CarDS-Yale/PanEcho"],
        sources={"panecho.pt": compute_sha256(path)},
    )
    network = EchoNetworkSpec(
        labels=GRADES, outputs={"logits": (len(GRADES),)}, preparation=PREPROCESSING, fusion="mean"
    )
    return EchoCard(name="panecho", provenance=provenance, network=network), model


class PanEcho(nn.Module):
    """Maps BGR pixels of shape (batch, 3, 16, 224, 224), range 0 to 255, to the logits of `GRADES`."""

    def __init__(self) -> None:
        super().__init__()
        self.images = convnext_tiny()
        self.images.classifier[2] = nn.Identity()
        self.positions = nn.ParameterDict({"pe": torch.zeros(1, PREPROCESSING.frames, _EMBEDDING_SIZE)})
        layer = nn.TransformerEncoderLayer(_EMBEDDING_SIZE, nhead=8, dim_feedforward=_EMBEDDING_SIZE, batch_first=True)
        self.transformer = nn.TransformerEncoder(layer, num_layers=4, enable_nested_tensor=False)
        self.head = nn.Linear(_EMBEDDING_SIZE, len(_HEAD_LABELS))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        # The authors reshape with no permutation, in training too: an "image" is three successive planes, not a frame.
        images = normalise_pixels(pixels).reshape(-1, 3, *pixels.shape[-2:])
        features = self.images(images).reshape(-1, PREPROCESSING.frames, _EMBEDDING_SIZE)
        logits = self.head(self.transformer(features + self.positions["pe"]).mean(dim=1))
        return {"logits": logits[:, [_HEAD_LABELS.index(grade) for grade in GRADES]]}


def load_panecho(path: Path) -> PanEcho:
    """Load the network from the published weight file at `path`, in eval mode."""
    source = f"{path} is not PanEcho's weight file"
    weights = read_torch_file(path).get("weights")
    if not isinstance(weights, Mapping):
        raise BundleError(f"{source}: it has no state dict under the key 'weights'.")
    with torch.device("meta"):  # skips random initialization, which takes seconds
        network = PanEcho().eval()
    network.to_empty(device="cpu")
    load_prefixed_weights(network.images, weights, "encoder.encoder.model.", source)
    load_prefixed_weights(network.positions, weights, "encoder.time_encoder.", source)
    load_prefixed_weights(network.transformer, weights, "encoder.transformer.", source)
    load_prefixed_weights(network.head, weights, "AVStenosis_head.1.", source)
    return network
