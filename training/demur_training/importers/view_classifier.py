"""Importer for the echo view classifier of Moore et al., which any echo bundle can carry as an auxiliary network."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models import convnext_tiny

from demur.errors import BundleError
from demur.schemas.model_card import AuxiliaryNetwork, Provenance
from demur.schemas.preprocessing import ClipMethod, ClipPreprocessing
from demur_training.bundles.auxiliary import ViewClassifier
from demur_training.engine.onnx_export import to_exact_onnx
from demur_training.engine.torch_files import read_torch_file
from demur_training.importers.convnext import normalise_pixels, remove_transposes
from demur_training.importers.weights import compute_sha256, load_prefixed_weights

_REPOSITORY = "chrismoore-alt/Yale-cardiac-POCUS-viewclassifier"
_COMMIT = "501213a7f4156ef82ea438eb9abebe6fef140527"
_FILE = "ed_view_orient_fp16.pt"
URL = f"https://raw.githubusercontent.com/{_REPOSITORY}/{_COMMIT}/weights/{_FILE}"
SHA256 = "6c4e1c8aaa874990f05d0f8b494bd8fa6041930a197013b04b25fea50578d41f"
LICENCE = "MIT"
TERMS = f"The view classifier's weights are under the {LICENCE} licence, for research use: credit Moore et al., 2026."
PREPROCESSING = ClipPreprocessing(method=ClipMethod.VIEW_FRAMES, frames=4, size=224, by_frame=True)
# The authors' classes of each view. A pair differs in the probe's orientation, which does not generalise.
_CLASSES_BY_VIEW = {
    "plax": ("PSLA_EM", "PSLA_cards"),
    "ivc": ("IVC_EM", "IVC_cards"),
    "psax": ("PSSA",),
    "a4c": ("A4C",),
    "subcostal": ("SX",),
    "lung": ("Lung",),
    "indeterminate": ("Indeterminate",),
}
_CLASSES = [name for names in _CLASSES_BY_VIEW.values() for name in names]  # in the order of the authors' logits


def convert_view_classifier(path: Path) -> ViewClassifier:
    """Return the card entry and the ONNX graph for the published weight file at `path`."""
    network = _load_view_network(path)
    remove_transposes(network.backbone)
    provenance = Provenance(
        trained_on="Point-of-care clips of one emergency department, at Yale",
        licence=LICENCE,
        credits=[f"Echo view classifier: Moore et al., 2026, https://github.com/{_REPOSITORY}"],
        sources={_FILE: compute_sha256(path)},
    )
    spec = AuxiliaryNetwork(
        preparation=PREPROCESSING,
        outputs={"probabilities": (len(_CLASSES_BY_VIEW),)},
        labels=list(_CLASSES_BY_VIEW),
        provenance=provenance,
    )
    return ViewClassifier(spec, to_exact_onnx(network, PREPROCESSING.input_shape))


class ViewNetwork(nn.Module):
    """Maps BGR frames of shape (batch, 3, 224, 224), range 0 to 255, to the probability of each view."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = convnext_tiny(num_classes=len(_CLASSES))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        logits = self.backbone(normalise_pixels(pixels[:, [2, 1, 0]]))
        membership = [[name in names for names in _CLASSES_BY_VIEW.values()] for name in _CLASSES]
        return {"probabilities": logits.softmax(dim=1) @ pixels.new_tensor(membership)}


def _load_view_network(path: Path) -> ViewNetwork:
    source = f"{path} is not the view classifier's weight file"
    content = read_torch_file(path)
    if not isinstance(content.get("model"), Mapping):
        raise BundleError(f"{source}: it has no state dict under the key 'model'.")
    if content.get("classes") not in (_CLASSES, tuple(_CLASSES)):
        raise BundleError(f"{source}: its classes are not {', '.join(_CLASSES)}.")
    with torch.device("meta"):
        network = ViewNetwork().eval()
    network.to_empty(device="cpu")
    load_prefixed_weights(network.backbone, content["model"], "", source)
    return network
