"""The last steps of `calibrate`, `evaluate`, training and imports, with their leakage checks."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from demur.bundles.loading import Bundle
from demur.errors import DemurError
from demur.labels.vocabulary import BlankPolicy
from demur.schemas.model_card import Card
from demur_training.bundles.fingerprints import FINGERPRINTS_FILE, DatasetFingerprints
from demur_training.bundles.writer import write_bundle
from demur_training.datasets.splits import TEST, VALIDATION
from demur_training.evaluation import precision_check
from demur_training.evaluation.report import EvaluationReport
from demur_training.workflow.calibration import (
    add_report_metrics,
    calibrate_and_check_precisions,
    open_temporary_task,
    sample_rows,
)
from demur_training.workflow.sources import LabelledSites, LabelledSource
from demur_training.workflow.task import AnyTrainingTask, LabelledDataset, WorkflowOptions

if TYPE_CHECKING:
    pass


def calibrate_bundle(
    task: AnyTrainingTask, bundle: Bundle[Card], data: str, request: WorkflowOptions, precision_data: Path | None = None
) -> tuple[Card, dict[str, bytes], EvaluationReport]:
    """Return the new card, the bundle's other files and the report.

    `precision_data` is a table of additional files for the precision check.
    """
    fingerprints = DatasetFingerprints.load(bundle.files)

    def validate(labelled: LabelledDataset) -> None:
        fingerprints.reject_training_overlap(labelled.rows)
        task.require_minimum_size(labelled)

    source = LabelledSource(task, bundle.card, data, request, (VALIDATION,), validate)
    sites = LabelledSites(task, bundle, source, request, (VALIDATION,), validate)
    precision_files = None
    if precision_data:
        table = task.read_dataset(bundle.card, precision_data, WorkflowOptions(blank=BlankPolicy.IGNORE))
        precision_files = task.validate_dataset(bundle.card, sample_rows(table, precision_check.MAX_FILES))
    card, report = calibrate_and_check_precisions(
        task, bundle.card, bundle.networks, sites.score, request, precision_files, has_files=sites.has_files
    )
    fingerprints = fingerprints.add_calibration_files(*(site.dataset.rows for site in sites.sources))
    files = {**bundle.files, FINGERPRINTS_FILE: fingerprints.dump()}
    return card, files, report.add_cohort_summary(source.cohort)


def evaluate_bundle(
    task: AnyTrainingTask,
    bundle: Bundle[Card],
    data: str,
    request: WorkflowOptions,
    *,
    cross_validate: bool,
    compared: bool = False,
) -> EvaluationReport:
    """Evaluate `bundle` in the precision that it is served in.

    With `compared`, a calibration that was fitted on other cases is kept: refitted, two bundles of one network would
    be equal.
    """
    uncalibrated = bundle.card.calibration is None
    if uncalibrated and not cross_validate:
        raise DemurError(
            f"{bundle.directory} has no calibration. Run `demur-train calibrate`, or add --cross-validate."
        )
    fingerprints = DatasetFingerprints.load(bundle.files)

    def needs_refit(labelled: LabelledDataset) -> bool:
        has_overlap = bool(fingerprints.find_calibration_rows(labelled.rows).any())
        return cross_validate and (uncalibrated or has_overlap or not compared)

    def validate(labelled: LabelledDataset) -> None:
        fingerprints.reject_training_overlap(labelled.rows)
        if needs_refit(labelled):
            task.require_minimum_size(labelled)
        else:
            fingerprints.reject_calibration_overlap(labelled.rows)

    calibrated_on = set() if cross_validate else set(fingerprints.calibrated.tolist())
    source = LabelledSource(task, bundle.card, data, request, (TEST, VALIDATION), validate, calibrated_on)
    sites = LabelledSites(task, bundle, source, request, (TEST, VALIDATION), validate)
    with (
        open_temporary_task(task.get_scoring_card(bundle.card), bundle.networks, None)
        if sites.has_files
        else nullcontext() as served
    ):
        scored = sites.score(served)
    card = task.calibrate_card(bundle.card, scored, request) if uncalibrated else bundle.card
    report = task.build_report(card, scored, request, cross_validate=needs_refit(source.dataset))
    return report.add_cohort_summary(source.cohort).add_notes(f"The bundle's version is {bundle.version}.")


def finish_training(
    task: AnyTrainingTask,
    card: Card,
    networks: dict[str, bytes],
    splits: tuple[LabelledDataset, LabelledDataset, LabelledDataset],
    request: WorkflowOptions,
) -> tuple[Card, EvaluationReport]:
    """Calibrate and evaluate a newly exported network with the service's engine.

    `splits` are the training, calibration and test data. The test data may be empty.
    """
    train, calibration, test = splits
    precision_files = sample_rows(train, precision_check.MAX_FILES)
    card, report = calibrate_and_check_precisions(
        task, card, networks, lambda served: task.score_dataset(served, calibration, request), request, precision_files
    )
    if len(test.rows):
        with open_temporary_task(card, networks, None) as served:
            report = task.build_report(card, task.score_dataset(served, test, request), request, cross_validate=False)
    return add_report_metrics(card, report), report


def write_imported_bundle(output_directory: Path, card: Card, networks: dict[str, bytes], overwrite: bool) -> None:
    """Write a bundle for an imported network. Its training files are unknown, so it has no fingerprints."""
    write_bundle(output_directory, card, {**networks, FINGERPRINTS_FILE: DatasetFingerprints().dump()}, {}, overwrite)
