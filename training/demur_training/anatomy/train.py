"""Trains the anatomy network and writes it into a copy of a chest bundle."""

from dataclasses import asdict
from pathlib import Path

import torch

from demur.bundles.loading import Bundle, BundleLocation, load_bundle
from demur.errors import BundleError
from demur.schemas.model_card import AuxiliaryNetwork, Card, ChestCard, Provenance, get_auxiliary_file
from demur.schemas.preprocessing import RadiographPreprocessing
from demur.tasks.chest.anatomy import ANATOMY, INPUT_SIZE, MASK_NAMES, OUTPUT_SHAPES
from demur_training.anatomy.data import MaskedImage, read_anatomy_data, read_unlabelled_images
from demur_training.anatomy.metrics import evaluate_network
from demur_training.anatomy.network import AnatomyNet
from demur_training.anatomy.recipe import AnatomyRecipe, AnatomyState
from demur_training.bundles.work_directory import compute_digest, reserve_work_directory
from demur_training.bundles.writer import REPORT_FILES, check_destination, write_bundle
from demur_training.engine.config import TrainingConfig
from demur_training.engine.onnx_export import to_onnx
from demur_training.engine.steps import run_steps


def train_anatomy(
    run: TrainingConfig, recipe: AnatomyRecipe, bundle_location: BundleLocation, unlabelled_path: Path | None
) -> AuxiliaryNetwork:
    """Train or resume, write the bundle, and return the network's entry in its card."""
    check_destination(run.output_directory, run.overwrite)
    bundle = load_bundle(bundle_location)
    if not isinstance(bundle.card, ChestCard):
        raise BundleError(f"{bundle.directory} is not a chest bundle.")
    data = read_anatomy_data(run.data)
    unlabelled = read_unlabelled_images(unlabelled_path, run.seed) if unlabelled_path else []
    run_record = {
        "recipe": asdict(recipe),
        "data": compute_digest(*(array for image in data.train for array in (image.pixels, image.masks)), *unlabelled),
        "seed": run.seed,
    }
    reserve_work_directory(run.work_directory, run_record)
    torch.manual_seed(run.seed)
    state = AnatomyState(AnatomyNet(), data, unlabelled)
    state = run_steps(recipe.steps, state, run.work_directory, run.seed, run.hardware)
    model, entry = export_network(state.network, data.test, run.build_provenance(data.name, recipe))
    write_anatomy_bundle(run.output_directory, bundle, model, entry, run.overwrite)
    return entry


def export_network(
    network: AnatomyNet, test: list[MaskedImage], provenance: Provenance
) -> tuple[bytes, AuxiliaryNetwork]:
    """Return the ONNX file of `network`, and its card entry with the metrics on `test`."""
    preprocessing = RadiographPreprocessing(size=INPUT_SIZE)
    model = to_onnx(network, preprocessing.input_shape)
    entry = AuxiliaryNetwork(
        preparation=preprocessing,
        outputs=OUTPUT_SHAPES,
        labels=list(MASK_NAMES),
        provenance=provenance,
        figures=dict(evaluate_network(model, test)),
    )
    return model, entry


def write_anatomy_bundle(
    output_directory: Path, bundle: Bundle[Card], model: bytes, entry: AuxiliaryNetwork, overwrite: bool
) -> None:
    """Write a copy of `bundle`, with its calibration and report, whose anatomy network is `model`."""
    card = bundle.card.replace_fields(auxiliary=bundle.card.auxiliary | {ANATOMY: entry})
    reports = {name: path.read_bytes() for name in REPORT_FILES if (path := bundle.directory / name).is_file()}
    write_bundle(output_directory, card, bundle.files | {get_auxiliary_file(ANATOMY): model}, reports, overwrite)
