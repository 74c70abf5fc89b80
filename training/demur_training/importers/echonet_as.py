"""EchoNet-AS (medRxiv 10.1101/2025.09.26.25336778): its two networks for parasternal B-mode clips."""

from pathlib import Path
from typing import Literal

from torch import Tensor, nn
from torchvision.models.video import r2plus1d_18

from demur.errors import BundleError
from demur.schemas.model_card import EchoCard, EchoNetworkSpec, Provenance
from demur.schemas.preprocessing import ClipMethod, ClipPreprocessing
from demur_training.engine.onnx_export import to_exact_onnx
from demur_training.engine.torch_files import read_torch_file
from demur_training.importers.weights import compute_sha256, load_prefixed_weights

PREPROCESSING = ClipPreprocessing(method=ClipMethod.ECHONET_AS, frames=16, step=2, size=112)
GRADES = ["none", "mild", "mild_to_moderate", "moderate", "moderate_to_severe", "severe"]
FILES: dict[Literal["plax", "psax"], str] = {"plax": "PLAX.pt", "psax": "PSAX.pt"}


def convert_echonet_as(directory: Path) -> tuple[EchoCard, bytes]:
    """Return the model card and one ONNX graph for PLAX.pt and PSAX.pt in `directory`."""
    model = to_exact_onnx(load_echonet_as(directory), PREPROCESSING.input_shape)
    provenance = Provenance(
        trained_on="EchoNet-AS's echocardiograms",
        licence="MIT",
        credits=["EchoNet-AS: medRxiv 10.1101/2025.09.26.25336778, https://github.com/echonet/AS"],
        sources={name: compute_sha256(directory / name) for name in FILES.values()},
    )
    network = EchoNetworkSpec(
        labels=GRADES,
        outputs={f"logits_{view}": (len(GRADES),) for view in FILES},
        preparation=PREPROCESSING,
        view_outputs={view: f"logits_{view}" for view in FILES},
        fusion="mean",
        severe_from=GRADES.index("mild_to_moderate"),
    )
    return EchoCard(name="echonet-as", provenance=provenance, network=network), model


class EchoNetAS(nn.Module):
    """Maps BGR pixels of shape (batch, 3, 16, 112, 112), range 0 to 255, to one logit tensor per view."""

    def __init__(self) -> None:
        super().__init__()
        self.views = nn.ModuleDict({view: r2plus1d_18(num_classes=len(GRADES)) for view in FILES})

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {f"logits_{view}": network(pixels / 255) for view, network in self.views.items()}


def load_echonet_as(directory: Path) -> EchoNetAS:
    """Load both view networks from `directory`, in eval mode."""
    network = EchoNetAS().eval()
    for view, name in FILES.items():
        if not (path := directory / name).is_file():
            raise BundleError(
                f"{directory} has no {name}. --weights is the directory of {' and '.join(FILES.values())}."
            )
        weights = read_torch_file(path)
        prefix = str(next(iter(weights), ""))[:2]  # torchvision's keys, with a two-character prefix
        load_prefixed_weights(network.views[view], weights, prefix, f"{path} is not a weight file of EchoNet-AS")
    return network
