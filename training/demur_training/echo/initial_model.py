"""The initial weights of an echo run: a Demur model's, a torchvision state dict, or downloaded pretrained ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor
from torchvision.models.video import R2Plus1D_18_Weights

from demur.errors import BundleError
from demur.schemas.model_card import VIEW_NETWORK, EchoCard, get_auxiliary_file
from demur_training.bundles.auxiliary import ViewClassifier
from demur_training.bundles.checkpoints import load_checkpoint
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.bundles.work_directory import compute_digest
from demur_training.echo.model.network import EchoNet
from demur_training.echo.recipes import FULL_SIZE, EchoRecipe
from demur_training.engine.torch_files import read_torch_file

_IMAGENET = "resnet18.a1_in1k"


@dataclass(frozen=True)
class InitialEchoModel:
    weights: dict[str, Tensor]  # under EchoNet's names
    card: EchoCard | None = None  # set for a Demur model, whose head is also loaded
    fingerprints: DatasetFingerprints | None = None
    view_classifier: ViewClassifier | None = None  # the one that a Demur model carries

    def compute_digest(self) -> str:
        return compute_digest(*(weight.float().numpy() for weight in self.weights.values()))

    @torch.no_grad()
    def load_into(self, network: EchoNet, classes: tuple[str, ...], knows_views: bool) -> None:
        """Load the body into `network`, and the head's rows for the outputs that both models have."""
        body_weights = {name: weight for name, weight in self.weights.items() if "head" not in name}
        network.load_state_dict(network.state_dict() | body_weights)
        if self.card is None:
            return
        source_rows = {
            row: self.card.network.labels.index(name)
            for row, name in enumerate(classes)
            if name in self.card.network.labels
        }
        if knows_views and self.card.network.knows_views:
            source_rows[-1] = -1
        for name, parameter in network.head.named_parameters(prefix="head"):
            parameter[list(source_rows)] = self.weights[name][list(source_rows.values())]


def load_initial_model(init: Path | None, recipe: EchoRecipe) -> InitialEchoModel | None:
    """Return the initial weights for `--init` and `recipe`, or None for random initialisation."""
    if init is None:
        return (
            _convert_state_dict(_download_weights(recipe.backbone), "The download", recipe)
            if recipe.pretrained
            else None
        )
    if init.is_file() and "card" not in (content := read_torch_file(init)):
        return _convert_state_dict(content.get("state_dict") or content.get("model") or content, str(init), recipe)
    checkpoint = load_checkpoint(init)
    if not isinstance(checkpoint.card, EchoCard) or checkpoint.card.network.architecture["backbone"] != recipe.backbone:
        raise BundleError(f"{init} holds {checkpoint.card.name}; this --recipe trains the network {recipe.backbone}.")
    architecture: dict[str, Any] = checkpoint.card.network.architecture
    weights = checkpoint.restore_network(EchoNet(**architecture)).state_dict()
    view_classifier = None
    if spec := checkpoint.card.auxiliary.get(VIEW_NETWORK):
        view_classifier = ViewClassifier(spec, checkpoint.auxiliary_files[get_auxiliary_file(VIEW_NETWORK)])
    return InitialEchoModel(weights, checkpoint.card, checkpoint.fingerprints, view_classifier)


def _download_weights(backbone: str) -> dict[str, Any]:
    try:
        if backbone == FULL_SIZE:
            return dict(R2Plus1D_18_Weights.KINETICS400_V1.get_state_dict(check_hash=True, weights_only=True))
        return timm.create_model(_IMAGENET, pretrained=True).state_dict()
    except Exception as error:  # each hub's client has its own exception types
        source = R2Plus1D_18_Weights.KINETICS400_V1.url if backbone == FULL_SIZE else f"timm/{_IMAGENET}"
        raise BundleError(
            f"The pretrained weights {source} cannot be downloaded: {error}. "
            "Fetch them on another machine and pass the file as --init, or start at random with --no-pretrained."
        ) from error


def _convert_state_dict(state_dict: Mapping[str, Any], source: str, recipe: EchoRecipe) -> InitialEchoModel:
    """Return the backbone's weights from a torchvision state dict, without any DataParallel prefix.

    The classifier is ignored, so the file may come from any task.
    """
    state_dict = {str(name).removeprefix("module."): weight for name, weight in state_dict.items()}
    weights = {}
    for name, expected in EchoNet(recipe.backbone, 1).body.state_dict().items():
        if "num_batches" in name:
            continue
        if getattr(state_dict.get(name), "shape", None) != expected.shape:
            raise BundleError(
                f"{source} is neither a Demur checkpoint nor the weights of {recipe.backbone}: "
                f"it has no {name} of shape {tuple(expected.shape)}."
            )
        weights[f"body.{name}"] = state_dict[name]
    return InitialEchoModel(weights)
