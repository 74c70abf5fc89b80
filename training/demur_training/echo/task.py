"""The echo implementation of `TrainingTask`: scoring, calibration and reporting."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from demur.errors import DataError
from demur.imaging.ultrasound.clip import Clip, ExcludedClip
from demur.inference.job import Job
from demur.labels.vocabulary import FindingGrades, normalise_name
from demur.schemas.model_card import VIEW_NETWORK, EchoCard
from demur.schemas.options import EchoViews
from demur.schemas.results import ECHO_FINDING, ClipResult, Reason
from demur.tasks.echo.decision import StudyGrade, compute_study_grade, get_used_probabilities
from demur.tasks.echo.task import EchoTask
from demur_training.datasets.cohort import Cohort, add_cohort_columns
from demur_training.datasets.files import map_in_parallel
from demur_training.datasets.labels import UNKNOWN
from demur_training.datasets.splits import assign_patient_folds, sort_by_fingerprint
from demur_training.datasets.tables import LabelTable
from demur_training.echo import calibration
from demur_training.echo.clips import ClipDataset, read_clip, validate_dataset
from demur_training.echo.report import ScoredEchoSet, build_echo_report
from demur_training.echo.tables import EchoSet, EchoTableOptions, read_echo_set
from demur_training.evaluation.metrics import compute_auc
from demur_training.evaluation.precision_check import ABSTAINED, NOT_SCORED, EngineDecisions
from demur_training.evaluation.report import EvaluationReport
from demur_training.workflow import TrainingTask, WorkflowOptions

if TYPE_CHECKING:
    from demur_training.echo.model.network import EchoNet

_FOLD_COUNT = 5


class EchoTrainingTask(TrainingTask[EchoCard, EchoSet, ScoredEchoSet]):
    def get_findings(self, card: EchoCard, request: WorkflowOptions) -> FindingGrades:
        chest_only = ("coverage", "missed", "sensitivity", "normal", "also", "from_scratch", "finding", "boxes")
        request.reject_options("An echo bundle is calibrated for an --error, and has one finding", *chest_only)
        if request.error is not None and not 0 < request.error < 1:
            raise DataError(f"The error is a fraction between 0 and 1, such as 0.05; it is {request.error:g}.")
        return {ECHO_FINDING: card.network.labels}

    def read_dataset(self, card: EchoCard, data: Path, request: WorkflowOptions) -> EchoSet:
        return read_echo_set(data, EchoTableOptions(tuple(card.network.labels), request.subgroup))

    def validate_dataset(self, card: EchoCard, data: EchoSet) -> EchoSet:
        return validate_dataset(data, card.network.preparation)

    def require_minimum_size(self, data: EchoSet) -> None:
        if (patients := data.rows.loc[data.graded, "patient"].nunique()) < calibration.MIN_STUDIES:
            raise DataError(
                f"Calibration needs parasternal clips of at least {calibration.MIN_STUDIES} patients that are not "
                f"trained on; {data.name} has {patients}."
            )

    def score_dataset(self, served: EchoTask, data: EchoSet, request: WorkflowOptions) -> ScoredEchoSet:
        """Classify each clip with the service's code. A model that cannot tell views gets only the graded rows."""
        network = served.card.network
        _require_matching_domain(served.card, data)
        detects_views = network.knows_views or VIEW_NETWORK in served.card.auxiliary
        data = data.select_rows(data.rows["grade"] != UNKNOWN if detects_views else data.graded)
        if not len(data):
            raise DataError(f"{data.name} has no graded clip that this model can use.")
        rows = sort_by_fingerprint(data.rows)
        data = replace(data, rows=add_cohort_columns(rows, rows["study"], list(rows["header"])))
        if network.view_outputs and not detects_views and not set(data.rows["view"]) & set(network.view_outputs):
            raise DataError(f"This model has a network for each view. Give {data.name} a column `view`: PLAX or PSAX.")
        clips = ClipDataset(data, network.preparation)
        clip_results = map_in_parallel(
            range(len(data)), lambda index: _classify_row(served, clips, data.rows.iloc[index], index), "Scoring"
        )
        return ScoredEchoSet(data, list(clip_results))

    def score_cohort(self, card: EchoCard, cohort: Cohort, request: WorkflowOptions) -> ScoredEchoSet:
        """Convert `cohort` to scored clips with unknown views. Studies with an uncertain grade are excluded."""
        labels = card.network.labels
        grades = [
            labels.index(grade) if (grade := case_labels[ECHO_FINDING]) in labels else UNKNOWN
            for case_labels in cohort.rows["labels"]
        ]
        rows = cohort.rows.assign(grade=grades, study=cohort.rows["case"], parasternal=UNKNOWN)
        rows = sort_by_fingerprint(rows[rows["grade"] != UNKNOWN])
        cells = LabelTable(Path(cohort.name), pd.DataFrame(list(rows["cells"]), rows.index))
        subgroups = pd.DataFrame(
            {name: cells.get_column(name) for name in map(normalise_name, request.subgroup)}, rows.index
        )
        scored = ScoredEchoSet(
            EchoSet(cohort.name, tuple(labels), rows, subgroups),
            list(rows["item"]),
            bool(cohort.unproven),
            bool(cohort.unknown_ppv),
        )
        _require_matching_domain(card, scored.data)
        if not scored.used.any():
            detail = compute_study_grade(card, scored.clips).detail
            raise DataError(
                f"{cohort.name} has no graded clip that this model can use. {detail}".replace(" views=", " --views ")
            )
        return scored

    def get_scoring_card(self, card: EchoCard) -> EchoCard:
        return card.replace_fields(network=card.network.replace_fields(fusion="mean"))

    def calibrate_card(self, card: EchoCard, scored: ScoredEchoSet, request: WorkflowOptions) -> EchoCard:
        error = request.error or calibration.DEFAULT_ERROR
        return _calibrate_card(card, scored.studies, error, scored.data.name, unproven=scored.unproven)

    def compute_decisions(self, card: EchoCard, scored: ScoredEchoSet) -> EngineDecisions:
        """Return the decisions per study and per single clip, and the AUC of the worst grade against the rest."""
        studies = scored.studies
        labels = card.network.labels
        grades = [compute_study_grade(card, clips) for clips in (*studies["clips"], *([clip] for clip in scored.clips))]
        answers = []
        for grade in grades:
            if not grade.reason:
                answers.append(labels.index(grade.severity))
            else:
                answers.append(ABSTAINED if grade.probabilities else NOT_SCORED)
        worst_probabilities = [(grade.probabilities or {}).get(labels[-1], 0) for grade in grades[: len(studies)]]
        return EngineDecisions(
            np.array(answers),
            compute_auc(np.array(worst_probabilities), studies["grade"].to_numpy() == len(labels) - 1),
        )

    def build_report(
        self, card: EchoCard, scored: ScoredEchoSet, request: WorkflowOptions, *, cross_validate: bool
    ) -> EvaluationReport:
        assert card.calibration is not None
        studies = scored.studies
        error = card.calibration.error
        folds = assign_patient_folds(studies["patient"], _FOLD_COUNT)
        cards = {
            fold: _calibrate_card(card, studies[folds != fold], error, "", unproven=scored.unproven)
            if cross_validate
            else card
            for fold in {*folds}
        }
        grades = [compute_study_grade(cards[fold], clips) for fold, clips in zip(folds, studies["clips"], strict=True)]
        # As in the service, an incomplete study abstains unless it has the worst grade.
        grades = [
            grade
            if complete or grade.severity == card.network.labels[-1]
            else StudyGrade(reason=Reason.INCOMPLETE_STUDY)
            for grade, complete in zip(grades, studies["complete"], strict=True)
        ]
        return build_echo_report(card, scored, grades, cross_validated=cross_validate)

    def build_network(self, card: EchoCard) -> EchoNet:
        from demur_training.echo.model.network import EchoNet

        architecture: dict[str, Any] = card.network.architecture
        return EchoNet(**architecture)


def _classify_row(served: EchoTask, clips: ClipDataset, row: pd.Series[Any], index: int) -> ClipResult:
    """Classify the clip of a table's `row`, which has `index` in `clips`.

    A parasternal view in the table is a declared view, unless the network learnt the views. A row with no view is
    undeclared if the view classifier can check it, and otherwise declared as parasternal.
    """
    clip: Clip | ExcludedClip
    if classifier := served.card.auxiliary.get(VIEW_NETWORK):
        clip = read_clip(Path(row["file"]).read_bytes(), clips.shape, classifier.preparation)
    else:
        clip = Clip(clips.load_frames(index), None, row["header"])
    is_checked = isinstance(clip, Clip) and clip.view_frames is not None
    declared: EchoViews | None = EchoViews(row["view"])
    if served.card.network.knows_views or row["parasternal"] == 0:
        declared = None
    elif is_checked and row["parasternal"] == UNKNOWN:
        declared = served.get_directory_view(Path(row["file"]).as_posix())
    return served.classify_clip("", clip, declared, Job())


def _require_matching_domain(card: EchoCard, data: EchoSet) -> None:
    """Raise DataError if a model trained on simulated clips is given real ones."""
    if card.network.simulated and not data.rows["simulated"].all():
        raise DataError(f"This model was trained on simulated clips, and {data.name} holds real ones.")


def _calibrate_card(card: EchoCard, studies: pd.DataFrame, error: float, name: str, *, unproven: bool) -> EchoCard:
    """Return `card` with a calibration fitted on the studies that have at least one used clip."""
    usable = [
        calibration.CalibrationStudy(get_used_probabilities(clips), grade, patient, weight)
        for clips, grade, patient, weight in studies[["clips", "grade", "patient", "weight"]].itertuples(index=False)
        if any(clip.used for clip in clips)
    ]
    fitted_calibration = calibration.calibrate_studies(usable, error).replace_fields(calibrated_on=name)
    if unproven:
        fitted_calibration = fitted_calibration.replace_fields(
            caveat="No grade is ever answered: too few normal answers had an outcome."
        )
    return card.replace_fields(calibration=fitted_calibration)
