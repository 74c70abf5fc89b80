"""`demur-train chest`: trains on a label table, and writes a calibrated bundle with its report."""

from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from demur.bundles.loading import MODEL_FILE
from demur.errors import BundleError, DemurError
from demur.inference.engine import Device, Engine
from demur.inference.factory import open_engine
from demur.inputs.files import compute_fingerprint
from demur.schemas.model_card import AuxiliaryNetwork, ChestCard, ChestNetworkSpec, Precision
from demur.schemas.preprocessing import RadiographPreprocessing
from demur.schemas.screening import ScreeningHeads
from demur_training.bundles.checkpoints import (
    ModelCheckpoint,
    compute_weights_digest,
    load_checkpoint,
    write_trained_bundle,
)
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.bundles.work_directory import compute_digest, reserve_work_directory
from demur_training.bundles.writer import check_destination
from demur_training.chest.images import add_perceptual_hashes, read_radiograph, validate_dataset
from demur_training.chest.model.architecture import Architecture
from demur_training.chest.model.network import Ensemble
from demur_training.chest.recipes import ChestRecipe, LabelSet, ThresholdMethod
from demur_training.chest.screening import (
    EXAMPLES_FILE,
    ScreeningExamples,
    ScreeningSources,
    fit_screening,
    make_examples,
)
from demur_training.chest.state import ChestTrainingData, ChestTrainingState, InitialChestModel
from demur_training.chest.tables import FIVE_FINDINGS, ChestSet, read_chest_set
from demur_training.chest.task import ChestTrainingTask
from demur_training.datasets.files import map_files
from demur_training.datasets.splits import TEST, TRAIN, VALIDATION, assign_holdout_split, select_split_rows
from demur_training.engine.config import TrainingConfig
from demur_training.engine.onnx_export import to_onnx
from demur_training.engine.steps import find_metrics_files, run_steps
from demur_training.engine.trainer import is_first_process
from demur_training.evaluation.learning_curves import add_learning_curves
from demur_training.evaluation.report import EvaluationReport
from demur_training.workflow import WorkflowOptions, finish_training

ALL_FINDINGS = "all"
_MIN_PATIENTS_PER_VIEW = 100


@dataclass(frozen=True)
class ChestRunPlan:
    """A run whose inputs have all been read and validated."""

    run: TrainingConfig
    recipe: ChestRecipe
    data: ChestTrainingData
    calibration: ChestSet
    test: ChestSet
    initial_model: InitialChestModel | None
    fingerprints: DatasetFingerprints
    auxiliary: dict[str, AuxiliaryNetwork]  # from the --init model
    auxiliary_files: dict[str, bytes]


def train_chest(
    run: TrainingConfig,
    recipe: ChestRecipe,
    findings: tuple[str, ...],
    calibration_path: Path | None,
    screening_sources: ScreeningSources | None,
) -> EvaluationReport | None:
    """Train, write the bundle and return its report. Every process but the first returns None."""
    plan = plan_run(run, recipe, findings, calibration_path, screening_sources)
    ensemble = train_ensemble(plan)
    return make_bundle(plan, ensemble) if is_first_process() else None


def plan_run(
    run: TrainingConfig,
    recipe: ChestRecipe,
    findings: tuple[str, ...],
    calibration_path: Path | None,
    screening_sources: ScreeningSources | None = None,
) -> ChestRunPlan:
    """Read and validate every input and claim the work directory, so that a bad input fails before training."""
    check_destination(run.output_directory, run.overwrite)
    initial_model = None
    initial_fingerprints = None
    initial_findings: list[str] = []
    auxiliary: dict[str, AuxiliaryNetwork] = {}
    auxiliary_files: dict[str, bytes] = {}
    if run.init:
        checkpoint = load_checkpoint(run.init)
        if not isinstance(checkpoint.card, ChestCard):
            raise BundleError(f"{run.init} is not a chest model.")
        network = checkpoint.card.network
        ensemble = checkpoint.restore_network(ChestTrainingTask().build_network(checkpoint.card))
        initial_model = InitialChestModel(ensemble, network.labels, network.preparation.size)
        initial_fingerprints = checkpoint.fingerprints
        initial_findings = network.findings
        auxiliary = checkpoint.card.auxiliary
        auxiliary_files = checkpoint.auxiliary_files
    for step in recipe.steps:
        step.validate(initial_model)

    images = read_chest_set(run.data, recipe.blank, findings)
    columns = tuple(images.labels.columns)
    if initial_model and recipe.label_set is LabelSet.INITIAL_MODEL:
        columns = _restrict_columns(columns, findings, initial_model.labels)
    findings = _select_findings(findings, columns, initial_findings)
    labels = findings if recipe.label_set is LabelSet.FINDINGS else tuple(dict.fromkeys(findings + columns))
    label_array = images.get_label_array(labels)
    images = validate_dataset(replace(images, rows=assign_holdout_split(images.rows, recipe.validation_fraction)))
    train, validation, test = (images.select_split(name) for name in (TRAIN, VALIDATION, TEST))
    calibration = validation
    if calibration_path:
        calibration = read_chest_set(calibration_path, recipe.blank, findings)
        calibration = validate_dataset(
            calibration.select_rows(select_split_rows(calibration.rows, None, (VALIDATION,)))
        )
    ChestTrainingTask().require_minimum_size(calibration)

    run_record = {
        "recipe": asdict(recipe),
        "findings": findings,
        "data": compute_digest(images.rows["fingerprint"].to_numpy(), train.rows.index.to_numpy(), label_array),
        "seed": run.seed,
        "init": compute_weights_digest(initial_model.ensemble) if initial_model else None,
    }
    calibration_tables = [validation.rows, add_perceptual_hashes(calibration.rows, recipe.input_size)]
    if screening_sources:
        screening_sources.require_minimum_size(train)
        screening_files = _fingerprint_sources(screening_sources)
        calibration_tables.append(screening_files)
        run_record["screening"] = compute_digest(screening_files["fingerprint"].to_numpy())
    fingerprints = DatasetFingerprints.from_splits(train.rows, calibration_tables, test.rows, initial_fingerprints)
    reserve_work_directory(run.work_directory, run_record)
    data = ChestTrainingData(
        train, validation, findings, labels, recipe.input_size, recipe.uncertain, screening_sources
    )
    return ChestRunPlan(run, recipe, data, calibration, test, initial_model, fingerprints, auxiliary, auxiliary_files)


def train_ensemble(plan: ChestRunPlan) -> Ensemble:
    """Run the recipe's steps, or resume them, and return the trained networks on the CPU."""
    state = ChestTrainingState(plan.data, plan.data.build_targets(), plan.initial_model)
    state = run_steps(plan.recipe.steps, state, plan.run.work_directory, plan.run.seed, plan.run.hardware)
    return Ensemble(state.networks).cpu().eval()


def make_bundle(plan: ChestRunPlan, ensemble: Ensemble) -> EvaluationReport:
    """Export, calibrate and evaluate `ensemble`, write its bundle and checkpoint, and return the report."""
    data = plan.data
    preprocessing = RadiographPreprocessing(size=data.input_size)
    model = to_onnx(ensemble, preprocessing.input_shape)
    architecture = Architecture.from_ensemble(ensemble)
    with closing(open_engine(model, preprocessing.input_shape, Device.AUTO, [Precision.BF16])) as engine:
        output_shapes = engine.output_shapes
        screening = _fit_bundle_screening(plan, engine)
    card = ChestCard(
        name="adura-" + "+".join(backbone.split(".")[0] for backbone in architecture.backbones),
        network=ChestNetworkSpec(
            labels=list(data.labels),
            outputs=output_shapes,
            architecture=asdict(architecture),
            preparation=preprocessing,
            findings=list(data.findings),
            screening=screening or "shipped",
            trained_views=_list_trained_views(data.train),
        ),
        provenance=plan.run.build_provenance(data.train.name, plan.recipe),
        auxiliary=plan.auxiliary,
    )
    request = WorkflowOptions(as_published=plan.recipe.decision_rule is ThresholdMethod.PUBLISHED)
    splits = (data.train, plan.calibration, plan.test)
    networks = {MODEL_FILE: model, **plan.auxiliary_files}
    calibrated_card, report = finish_training(ChestTrainingTask(), card, networks, splits, request)
    report = add_learning_curves(report, find_metrics_files(plan.recipe.steps, plan.run.work_directory))
    write_trained_bundle(
        plan.run,
        ModelCheckpoint(calibrated_card, ensemble.state_dict(), plan.fingerprints, plan.auxiliary_files),
        model,
        report,
    )
    return report


def _restrict_columns(columns: tuple[str, ...], findings: tuple[str, ...], known_labels: list[str]) -> tuple[str, ...]:
    """Return the `columns` in `known_labels`. Raise `DemurError` if there is none, or a finding is not among them."""
    columns = tuple(name for name in columns if name in known_labels)
    if not columns or set(findings) - {*known_labels, ALL_FINDINGS}:
        raise DemurError(f"This recipe can only train the --init model's labels: {', '.join(known_labels)}.")
    return columns


def _select_findings(
    requested: tuple[str, ...], columns: tuple[str, ...], initial_findings: list[str]
) -> tuple[str, ...]:
    """Return the findings for `--finding`.

    The default is the five standard findings with the initial model's, or every column if one of the five is absent.
    """
    if requested not in ((), (ALL_FINDINGS,)):
        return requested
    if requested or not set(FIVE_FINDINGS) <= set(columns):
        return columns
    return tuple(dict.fromkeys((*FIVE_FINDINGS, *(name for name in initial_findings if name in columns))))


def _fingerprint_sources(sources: ScreeningSources) -> pd.DataFrame:
    """Return each screening file's fingerprint. Every file is decoded, so an unreadable one fails before training."""

    def validate_file(content: bytes) -> int:
        read_radiograph(content, size=32)
        return compute_fingerprint(content)

    files = sources.negatives + sources.children
    return pd.DataFrame({"file": files, "fingerprint": list(map_files(files, validate_file, "Checking images"))})


def _fit_bundle_screening(plan: ChestRunPlan, engine: Engine) -> ScreeningHeads | None:
    if plan.data.screening_sources is None:
        return None
    path = plan.run.work_directory / EXAMPLES_FILE
    if not path.exists():
        make_examples(plan.data.train, plan.data.screening_sources, engine, plan.data.input_size, plan.run.seed).save(
            path
        )
    return fit_screening(ScreeningExamples.load(path))


def _list_trained_views(train: ChestSet) -> list[Any]:
    """Return the views that have enough training patients, or both views if the table names none."""
    patient_counts = train.rows[train.rows["view"] != ""].groupby("view")["patient"].nunique()
    views = ["PA", "AP"]
    if patient_counts.empty:
        return views
    return [view for view in views if patient_counts.get(view, 0) >= _MIN_PATIENTS_PER_VIEW]
