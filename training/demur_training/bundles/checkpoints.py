"""A trained model's card and weights, loaded from a checkpoint or from a bundle that Demur trained."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from demur.bundles.loading import MODEL_FILE, BundleLocation, load_bundle, read_card, resolve_bundle_path
from demur.errors import BundleError
from demur.schemas.model_card import Card
from demur_training.bundles.fingerprints import FINGERPRINTS_FILE, DatasetFingerprints
from demur_training.bundles.work_directory import compute_digest
from demur_training.bundles.writer import write_bundle
from demur_training.engine.config import TrainingConfig
from demur_training.engine.onnx_export import extract_weights, restore_weights
from demur_training.engine.torch_files import read_torch_file, save_torch_file
from demur_training.evaluation.report import EvaluationReport

CHECKPOINT_FILE = "checkpoint.pt"


@dataclass(frozen=True)
class ModelCheckpoint:
    card: Card
    weights: dict[str, torch.Tensor]
    fingerprints: DatasetFingerprints
    auxiliary_files: dict[str, bytes] = field(default_factory=dict)  # the ONNX files of `card.auxiliary`

    def get_bundle_files(self, model: bytes) -> dict[str, bytes]:
        """Return the files of a bundle whose network, exported from this checkpoint, is `model`."""
        return {MODEL_FILE: model, FINGERPRINTS_FILE: self.fingerprints.dump(), **self.auxiliary_files}

    def save(self, path: Path) -> None:
        content = {
            "card": self.card.model_dump(mode="json"),
            "weights": self.weights,
            "fitted": {name: torch.tensor(values) for name, values in vars(self.fingerprints).items()},
            "auxiliary_files": self.auxiliary_files,
        }
        save_torch_file(content, path)

    def restore_network[Network: nn.Module](self, network: Network) -> Network:
        """Load these weights into `network`, which has the card's architecture, and return it."""
        restore_weights(network, self.weights)
        return network


def write_trained_bundle(
    run: TrainingConfig, checkpoint: ModelCheckpoint, model: bytes, report: EvaluationReport
) -> None:
    checkpoint.save(run.work_directory / CHECKPOINT_FILE)
    files = checkpoint.get_bundle_files(model)
    write_bundle(run.output_directory, checkpoint.card, files, report.render_files(), run.overwrite)


def load_checkpoint(location: BundleLocation) -> ModelCheckpoint:
    """Load a checkpoint file, a work directory or a bundle."""
    source = resolve_bundle_path(location)
    if source.suffix.lower() == ".zip" or (source.is_dir() and not (source / CHECKPOINT_FILE).exists()):
        bundle = load_bundle(source)
        if not bundle.card.network.architecture:
            raise BundleError(f"{source} holds an imported network, which Demur cannot train or export again.")
        return ModelCheckpoint(
            bundle.card, extract_weights(bundle.model), DatasetFingerprints.load(bundle.files), bundle.auxiliary_files
        )
    content = read_torch_file(source / CHECKPOINT_FILE if source.is_dir() else source)
    if "card" not in content:
        raise BundleError(f"{source} is not a Demur checkpoint: it has no model card.")
    card = read_card(content["card"], f"The checkpoint {source}")
    return ModelCheckpoint(
        card,
        content["weights"],
        DatasetFingerprints(**{name: values.numpy() for name, values in content["fitted"].items()}),
        content.get("auxiliary_files", {}),
    )


def compute_weights_digest(network: nn.Module) -> str:
    """Return a hash that identifies an initial model in a work directory's record."""
    return compute_digest(*(weight.numpy() for weight in network.state_dict().values()))
