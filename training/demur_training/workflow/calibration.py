"""Calibrates a card with the service's engine, and checks the faster precisions against it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from demur.bundles.loading import MODEL_FILE, Bundle
from demur.inference.engine import Device
from demur.schemas.model_card import Card, Precision, PrecisionParity
from demur.tasks import open_task
from demur.tasks.base import get_engine_id
from demur_training.evaluation import precision_check
from demur_training.evaluation.report import EvaluationReport
from demur_training.workflow.task import AnyTrainingTask, LabelledDataset, WorkflowOptions

if TYPE_CHECKING:
    pass


def calibrate_and_check_precisions(
    task: AnyTrainingTask,
    card: Card,
    networks: dict[str, bytes],
    score: Callable[[Any], Any],
    request: WorkflowOptions,
    precision_files: LabelledDataset | None,
    *,
    has_files: bool = True,
) -> tuple[Card, EvaluationReport]:
    """Calibrate in f32, check the faster precisions against the new thresholds, and report in the served one.

    Records cannot be run again, so for those only `precision_files` can validate a precision.
    """
    scoring_card = task.get_scoring_card(card)
    runs = [score] if has_files else []
    if not (has_files or precision_files):
        scored = score(None)
        return _build_card_and_report(task, task.calibrate_card(card, scored, request), scored, request)
    with open_temporary_task(scoring_card, networks, []) as served:
        scored = score(served)
        card = task.calibrate_card(card, scored, request)
        device = served.engine.device
        decisions = task.compute_decisions(card, scored)
        file_count = len(scored.data.rows)
        reference = [decisions] if has_files else []
        if precision_files and decisions.decisions.size:
            additional = sample_rows(
                precision_files,
                precision_check.count_required_files(
                    decisions.decisions.size / file_count, file_count * has_files, len(precision_files.rows)
                ),
            )
            if len(additional.rows):
                runs.append(lambda served: task.score_dataset(served, additional, request))
                reference.append(task.compute_decisions(card, runs[-1](served)))
    records: list[PrecisionParity] = []
    for candidate_device, precision in (
        precision_check.list_candidate_precisions(device, reference) if reference else ()
    ):
        if any(record.holds and precision_check.DEVICES[record.precision] is candidate_device for record in records):
            continue
        with open_temporary_task(scoring_card, networks, [precision], candidate_device) as served:
            if served.engine.precision is not precision:
                continue
            candidate_scores = [run(served) for run in runs]
            identity = get_engine_id(served.engine), hashlib.sha256(networks[MODEL_FILE]).hexdigest()
        records.append(
            precision_check.compare_precision(
                precision, reference, [task.compute_decisions(card, result) for result in candidate_scores], *identity
            )
        )
        scored = candidate_scores[0] if has_files and records[-1].holds and candidate_device is device else scored
    return _build_card_and_report(task, _update_calibration(card, parity=records), scored, request)


def _build_card_and_report(
    task: AnyTrainingTask, card: Card, scored: Any, request: WorkflowOptions
) -> tuple[Card, EvaluationReport]:
    report = task.build_report(card, scored, request, cross_validate=True)
    return add_report_metrics(card, report), report


@contextmanager
def open_temporary_task(
    card: Card, networks: dict[str, bytes], allowed: list[Precision] | None, device: Device = Device.AUTO
) -> Iterator[Any]:
    """Open the service's task for a bundle that is not yet written. `networks` are its ONNX files, by name."""
    provenance = card.provenance.replace_fields(files={MODEL_FILE: hashlib.sha256(networks[MODEL_FILE]).hexdigest()})
    bundle = Bundle(Path(card.name), card.replace_fields(provenance=provenance), "", networks)
    with closing(open_task(bundle, device, allowed)) as served:
        yield served


def sample_rows[Data: LabelledDataset](data: Data, count: int) -> Data:
    """Return up to `count` rows, evenly spaced over the table."""
    return data.select_rows(np.isin(np.arange(len(data.rows)), np.linspace(0, len(data.rows) - 1, count).round()))


def add_report_metrics(card: Card, report: EvaluationReport) -> Card:
    return _update_calibration(card, figures=report.card_metrics, expected_abstention=report.expected_abstention)


def _update_calibration(card: Card, **fields: Any) -> Card:
    assert card.calibration is not None
    return card.replace_fields(calibration=card.calibration.replace_fields(**fields))
