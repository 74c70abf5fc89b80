"""The chest task's implementation of the calibration and evaluation workflow."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from demur.errors import DataError
from demur.inputs.files import compute_fingerprint
from demur.labels.vocabulary import FindingGrades
from demur.schemas.model_card import ChestCard
from demur.schemas.options import DEFAULT_TAU
from demur.tasks.chest.task import ChestTask
from demur.tasks.gate import GateOutcome
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.chest import metrics, scoring
from demur_training.chest.calibration_cases import MIN_PATIENTS
from demur_training.chest.card_calibration import calibrate_card, restrict_to_sites
from demur_training.chest.cross_validation import cross_validate_sites, serve_sites
from demur_training.chest.goals import CalibrationGoal
from demur_training.chest.report import build_chest_report
from demur_training.chest.scoring import ScoredChestSet, get_label_column, get_verdict_roles
from demur_training.chest.tables import ChestSet, read_chest_set
from demur_training.datasets.cohort import Cohort
from demur_training.datasets.files import map_files
from demur_training.datasets.splits import reject_split_overlap
from demur_training.evaluation.precision_check import ABSTAINED, NOT_SCORED, EngineDecisions
from demur_training.evaluation.report import EvaluationReport
from demur_training.workflow import TrainingTask, WorkflowOptions

if TYPE_CHECKING:
    from demur_training.chest.model.network import Ensemble

_MIN_IMAGES = 10


class ChestTrainingTask(TrainingTask[ChestCard, ChestSet, ScoredChestSet]):
    def get_findings(self, card: ChestCard, request: WorkflowOptions) -> FindingGrades:
        request.reject_options("A chest report is always by scanner, view, sex and age", "subgroup", "views")
        _build_goal(request)
        if request.also:
            request.reject_options("--also sets thresholds by their false-negative rate", "coverage", "error")
        return dict.fromkeys(get_verdict_roles(card, request.finding), ())

    def read_dataset(self, card: ChestCard, data: Path, request: WorkflowOptions) -> ChestSet:
        columns = tuple(map(get_label_column, get_verdict_roles(card, request.finding)))
        return _require_labels(card, read_chest_set(data, request.blank, columns), request)

    def validate_dataset(self, card: ChestCard, data: ChestSet) -> ChestSet:
        """Add each file's fingerprint. Files are decoded only when they are scored."""
        fingerprints = list(map_files(list(data.rows["file"]), compute_fingerprint, "Checking files"))
        reject_split_overlap(rows := data.rows.assign(fingerprint=fingerprints), "fingerprint", "image")
        return replace(data, rows=rows)

    def require_minimum_size(self, data: ChestSet) -> None:
        if len(data) < _MIN_IMAGES:
            raise DataError(f"Calibration needs at least {_MIN_IMAGES} images; {data.name} has {len(data)} for it.")
        if (patients := data.rows["patient"].nunique()) < 2 * MIN_PATIENTS:
            raise DataError(
                f"Calibration needs at least {2 * MIN_PATIENTS} patients; {data.name} names {patients}. "
                "An anonymiser has to give each patient an id of their own."
            )

    def score_dataset(self, served: ChestTask, data: ChestSet, request: WorkflowOptions) -> ScoredChestSet:
        if request.boxes and "maps" not in served.card.network.outputs:
            raise DataError("This network gives no heat maps: leave out --boxes.")
        return scoring.score_dataset(served, data, heat_maps=bool(request.boxes))

    def score_cohort(self, card: ChestCard, cohort: Cohort, request: WorkflowOptions) -> ScoredChestSet:
        scored = ScoredChestSet.from_cohort(cohort)
        _require_labels(card, scored.data, request)
        return scored

    def calibrate_card(self, card: ChestCard, scored: ScoredChestSet, request: WorkflowOptions) -> ChestCard:
        calibrated = calibrate_card(
            card, scored, _build_goal(request), request.finding, from_scratch=request.from_scratch
        )
        return restrict_to_sites(calibrated, scored.other_sites)

    def join_sites(
        self, card: ChestCard, sites: list[ScoredChestSet], fingerprints: DatasetFingerprints
    ) -> ScoredChestSet:
        names = [site.data.name for site in sites]
        marked = []
        for index, site in enumerate(sites):
            name = f"{site.data.name} ({index + 1})" if site.data.name in names[:index] else site.data.name
            renamed = replace(site, data=replace(site.data, name=name))
            marked.append(renamed.mark_seen(fingerprints.find_calibration_rows(site.data.rows)))
        return replace(marked[0], other_sites=tuple(marked[1:]), previous=card.calibration)

    def compute_decisions(self, card: ChestCard, scored: ScoredChestSet) -> EngineDecisions:
        """Return the decisions for the precision check. A flag that is not raised does not count as a decision."""
        assert card.calibration is not None
        case_verdicts = metrics.compute_served_verdicts(card, scored, DEFAULT_TAU)
        is_flag = np.isin(metrics.list_verdict_names(card), list(card.calibration.flags))
        unanswered = np.where(np.isnan(case_verdicts.probability) | is_flag, NOT_SCORED, ABSTAINED)
        answers = np.where(case_verdicts.outcome <= GateOutcome.POSITIVE, case_verdicts.outcome, unanswered)
        return EngineDecisions(
            answers, metrics.compute_overall_metrics(case_verdicts[:, : len(card.calibration.findings)])["mean_auc"]
        )

    def build_report(
        self, card: ChestCard, scored: ScoredChestSet, request: WorkflowOptions, *, cross_validate: bool
    ) -> EvaluationReport:
        if cross_validate:
            sites = cross_validate_sites(card, scored, request.tau, from_scratch=request.from_scratch)
        else:
            sites = serve_sites(card, scored, request.tau)
        return build_chest_report(card, sites, tau=request.tau, cross_validated=cross_validate, boxes=request.boxes)

    def build_network(self, card: ChestCard) -> Ensemble:
        from demur_training.chest.model.architecture import Architecture

        architecture: dict[str, Any] = card.network.architecture
        return Architecture(**architecture).build()


def _require_labels(card: ChestCard, data: ChestSet, request: WorkflowOptions) -> ChestSet:
    """Return `data`, or raise `DataError` if it lacks the labels that `request` needs."""
    data.get_label_array(request.finding)
    if not set(map(get_label_column, get_verdict_roles(card, request.finding))) & set(data.labels):
        data.get_label_array(tuple(card.network.findings))
    triage = card.calibration and card.calibration.triage
    if request.sensitivity is not None or (request.normal and not (triage and triage.negative_below)):
        data.get_label_array((scoring.ABNORMAL,))
    return data


def _build_goal(request: WorkflowOptions) -> CalibrationGoal | None:
    if request.as_published:
        return None
    return CalibrationGoal.from_options(
        request.missed, request.coverage, request.error, request.sensitivity, request.normal
    )
