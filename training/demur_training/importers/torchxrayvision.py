"""The chest classifiers of torchxrayvision (Cohen et al., MIDL 2022)."""

import importlib
import math
from pathlib import Path
from typing import Any

import torchvision
from torch import Tensor, nn

from demur.errors import BundleError, DemurError
from demur.labels.vocabulary import normalise_name
from demur.schemas.model_card import ChestCard, ChestNetworkSpec, Provenance
from demur.schemas.preprocessing import RadiographMethod, RadiographPreprocessing
from demur_training.engine.onnx_export import to_exact_onnx
from demur_training.importers.pickled_modules import read_module_weights
from demur_training.importers.weights import compute_sha256, load_prefixed_weights

_DEFAULT_WEIGHT_SET = "densenet121-res224-all"
_FINDINGS = ("cardiomegaly", "edema", "consolidation", "atelectasis", "pleural_effusion")


def convert_torchxrayvision(weights: Path | None, weight_set: str | None) -> tuple[ChestCard, bytes]:
    """Return the model card and the ONNX graph. If `weights` is None, the package finds or downloads the file."""
    try:
        package = importlib.import_module("torchxrayvision.models")
    except ModuleNotFoundError as error:
        raise DemurError(f"The package {error.name} is missing. Run `pip install torchxrayvision`.") from error
    weight_sets = {
        name: metadata for name, metadata in package.model_urls.items() if name.startswith(("densenet", "resnet"))
    }
    file_names = {name: metadata["weights_url"].rpartition("/")[2] for name, metadata in weight_sets.items()}
    name = _resolve_weight_set(weights, weight_set, file_names)
    weights = weights or _download_weights(package, name)
    classifier = _load_classifier(package, name, weights)
    # An untrained output has an empty label or a NaN operating threshold.
    outputs = enumerate(zip(weight_sets[name]["labels"], weight_sets[name]["op_threshs"], strict=True))
    output_indices = {
        _normalize_label(label): index for index, (label, threshold) in outputs if label and not math.isnan(threshold)
    }
    preparation = RadiographPreprocessing(
        method=RadiographMethod.TORCHXRAYVISION, size=weight_sets[name]["input_resolution"]
    )
    network = ChestNetworkSpec(
        labels=list(output_indices),
        outputs={"logits": (len(output_indices),)},
        preparation=preparation,
        findings=[finding for finding in _FINDINGS if finding in output_indices] or list(output_indices),
    )
    provenance = Provenance(
        trained_on=f"The data of torchxrayvision's {name}",
        licence="Apache-2.0",
        credits=["TorchXRayVision: Cohen et al., MIDL 2022, https://github.com/mlmed/torchxrayvision"],
        sources={file_names[name]: compute_sha256(weights)},
    )
    model = to_exact_onnx(_LogitWrapper(classifier, list(output_indices.values())), preparation.input_shape)
    return ChestCard(name=f"torchxrayvision-{name}", provenance=provenance, network=network), model


def _resolve_weight_set(weights: Path | None, weight_set: str | None, file_names: dict[str, str]) -> str:
    """Return the weight set's name. It is never guessed: a file does not record which outputs were trained."""
    file_weight_set = next(
        (name for name, file_name in file_names.items() if weights and weights.name == file_name), None
    )
    name = weight_set or (file_weight_set if weights else _DEFAULT_WEIGHT_SET)
    if name is None or name not in file_names:
        cause = f"There is no weight set {name}" if name else f"{weights} does not have the name of a published file"
        raise DemurError(f"{cause}. Give --weight-set as one of {', '.join(file_names)}.")
    if file_weight_set and file_weight_set != name:
        raise DemurError(f"{weights} is the file of {file_weight_set}, not of {name}.")
    return name


def _download_weights(package: Any, name: str) -> Path:
    """Return the path of the weight set's file in the package's cache, which downloads it if necessary."""
    try:
        return Path(package.get_weights(name))
    except OSError as error:  # includes the errors of `requests`
        advice = "Try again, or fetch the file yourself and pass it as --weights."
        raise BundleError(f"torchxrayvision cannot download {name}: {error}. {advice}") from error


def _load_classifier(package: Any, name: str, weights: Path) -> nn.Module:
    """Return the weight set's network, with `weights`. The package's own loader would run the code in a pickle."""
    label_count = len(package.model_urls[name]["labels"])
    classifier: nn.Module
    if name.startswith("densenet"):
        classifier = package.DenseNet(num_classes=label_count)
    else:
        classifier = torchvision.models.get_model(name.partition("-")[0], num_classes=label_count)
        classifier.conv1 = nn.Conv2d(1, 64, kernel_size=7, stride=2, padding=3, bias=False)
    load_prefixed_weights(classifier, read_module_weights(weights), "", f"{weights} is not a file of {name}")
    return classifier.eval()


def _normalize_label(label: str) -> str:
    return "pleural_effusion" if label == "Effusion" else normalise_name(label)


class _LogitWrapper(nn.Module):
    """Maps (batch, size, size) values from 0 to 255 to the trained outputs, before their sigmoid and rescaling."""

    def __init__(self, classifier: nn.Module, outputs: list[int]) -> None:
        super().__init__()
        self.classifier = classifier
        self.outputs = outputs

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"logits": self.classifier((pixels[:, None] / 127.5 - 1) * 1024)[:, self.outputs]}
