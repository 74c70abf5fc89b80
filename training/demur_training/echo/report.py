"""Builds the evaluation report of an echo bundle on graded studies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from demur.schemas.model_card import EchoCard
from demur.schemas.results import ABSTAIN, ECHO_FINDING, ClipResult
from demur.tasks.echo.decision import StudyGrade
from demur.tasks.gate import Floats, GateOutcome
from demur_training.datasets.cohort import get_case_weights
from demur_training.echo.metrics import Grades, compute_balanced_mean, compute_grading_metrics
from demur_training.echo.subgroups import build_subgroup_report
from demur_training.echo.tables import EchoSet
from demur_training.evaluation import layout
from demur_training.evaluation.decisions import (
    BinaryDecisions,
    LabelledDecisions,
    aggregate_cases,
    check_error_rate_target,
    classify_results,
)
from demur_training.evaluation.metrics import (
    Mask,
    MetricValues,
    bootstrap_intervals,
    compute_ece,
    compute_fraction,
    round_metrics,
)
from demur_training.evaluation.report import EvaluationReport


@dataclass(frozen=True)
class ScoredEchoSet:
    """An echo dataset with the service's result for each clip."""

    data: EchoSet
    clips: list[ClipResult]  # one per row of `data`
    unproven: bool = False  # too few studies graded normal have a recorded outcome
    unknown_ppv: bool = False  # and too few of those with another grade

    @property
    def used(self) -> Mask:
        return np.array([clip.used for clip in self.clips])

    @cached_property
    def studies(self) -> pd.DataFrame:
        """One row per case key, with the columns patient, grade, complete, weight and clips (a list)."""
        rows = self.data.rows
        rows = rows.assign(
            clips=pd.Series(self.clips, rows.index, object), weight=get_case_weights(rows, [ECHO_FINDING])
        )
        first_values = {name: (name, "first") for name in ("patient", "grade", "complete", "weight")}
        return rows.groupby("case", sort=False).agg(clips=("clips", list), **first_values)


def compute_study_metrics(
    true_grades: Grades, answers: Grades, probabilities: Floats, weights: Floats | None = None
) -> MetricValues:
    """Return study-level metrics. An answer above the last grade is an abstention; missing probabilities are NaN."""
    worst_grade = probabilities.shape[1] - 1
    weights = np.ones(len(true_grades)) if weights is None else weights
    answered = answers <= worst_grade
    has_probabilities = ~np.isnan(probabilities[:, 0])
    forced_grades = probabilities[has_probabilities].argmax(axis=1)
    return {
        "coverage": compute_fraction(answered, weights),
        "balanced_accuracy_answered": compute_balanced_mean(
            (answers == true_grades)[answered], true_grades[answered], weights[answered]
        ),
        "balanced_accuracy_forced": compute_balanced_mean(
            forced_grades == true_grades[has_probabilities], true_grades[has_probabilities], weights[has_probabilities]
        ),
        "balanced_mae_forced": compute_balanced_mean(
            abs(forced_grades - true_grades[has_probabilities]),
            true_grades[has_probabilities],
            weights[has_probabilities],
        ),
        "ece": compute_ece(
            probabilities[has_probabilities].max(axis=1),
            forced_grades == true_grades[has_probabilities],
            weights[has_probabilities],
        ),
        "worst_answered_normal": compute_fraction(answers == 0, weights, true_grades == worst_grade),
    }


def build_echo_report(
    card: EchoCard, scored: ScoredEchoSet, results: list[StudyGrade], *, cross_validated: bool
) -> EvaluationReport:
    """Build the report from `results`, which are in the order of `scored.studies`."""
    studies = scored.studies
    choices = [*card.network.labels, ABSTAIN]
    true_grades = studies["grade"].to_numpy(np.int64)
    probabilities = _stack_probabilities(card, results)
    answers = np.array([choices.index(result.severity) for result in results])
    weights = studies["weight"].to_numpy(np.float64)
    case_answers = _build_answers(card, scored, results, answers)
    notes = [f"{len(studies):,} studies of {studies['patient'].nunique():,} patients. Intervals are 95%."]
    if cross_validated:
        notes.append("The calibration was fitted anew in each fold, and judged only patients that it had not seen.")
    if card.network.simulated:
        notes.append("The clips are simulated. These metrics show that the pipeline works, and nothing about patients.")
    if card.calibration and card.calibration.caveat:
        notes.append(card.calibration.caveat)
    overall: dict[str, Any] = bootstrap_intervals(
        lambda rows: compute_study_metrics(true_grades[rows], answers[rows], probabilities[rows], weights[rows]),
        studies["patient"],
    )
    clips = _compute_clip_metrics(card, scored)
    subgroups, subgroup_sections = _report_subgroups(card, scored, probabilities)
    metrics = {
        "data": scored.data.name,
        "studies": len(studies),
        "cross_validated": cross_validated,
        "notes": notes,
        "overall": overall,
        "clips": clips,
        "subgroups": subgroups,
        "summary": case_answers.summarise(),
        "by_group": case_answers.compute_group_metrics(),
    }

    plots, (risk, calibration, confusion) = layout.create_subplots(3)
    has_probabilities, confidence, is_correct = _score_forced_choice(probabilities, true_grades)
    layout.draw_risk_coverage(risk, "studies", confidence, is_correct, weights[has_probabilities])
    layout.draw_reliability(calibration, "studies", confidence, is_correct, weights[has_probabilities])
    counts = np.array(
        [
            np.bincount(answers[true_grades == grade], minlength=len(choices))
            for grade in range(len(card.network.labels))
        ]
    )
    layout.draw_confusion(confusion, "studies", counts, card.network.labels, choices)
    sections = [
        layout.render_metrics_table(
            "Studies", "A forced grade is the likeliest one, whether or not the model abstained.", {"": overall}
        ),
        layout.render_plot("Risk against coverage, reliability and confusion", plots),
        layout.render_metrics_table(
            "Clips", "Table 1's measures, balanced over the grades, on the clips that were used.", {"": clips}
        ),
        *subgroup_sections,
    ]
    card_metrics = {
        name: figure for name, figure in metrics.items() if name not in ("subgroups", "summary", "by_group")
    }
    expected_abstention = {ECHO_FINDING: round(1 - overall["coverage"]["value"], 4)}
    return EvaluationReport(
        f"{card.name} on {scored.data.name}", metrics, sections, card_metrics, expected_abstention, case_answers
    )


def _build_answers(
    card: EchoCard, scored: ScoredEchoSet, results: list[StudyGrade], answers: Grades
) -> LabelledDecisions:
    """Build the per-case answers, with one binary finding per abnormal grade: that grade or worse."""
    assert card.calibration is not None
    studies = scored.studies
    labels = card.network.labels
    true_grades = studies["grade"].to_numpy(np.int64)
    weights = studies["weight"].to_numpy(np.float64)
    answered = answers < len(labels)
    patients = studies["patient"].to_numpy(str)
    findings = {}
    for grade, label in enumerate(labels[1:], start=1):
        name = label if grade == len(labels) - 1 else f"{label}_or_worse"
        decisions = np.where(answered, answers >= grade, GateOutcome.LOW_CONFIDENCE)
        findings[name] = BinaryDecisions(
            (true_grades >= grade).astype(np.int8),
            decisions,
            weights,
            {},
            unproven=scored.unproven,
            unknown_ppv=scored.unknown_ppv,
        )
    verdicts = {
        "case": studies.index,
        "finding": ECHO_FINDING,
        "label": np.array(labels)[true_grades],
        "decision": [result.severity for result in results],
        "result": classify_results(answered, true_grades >= 0, answers == true_grades),
        "probability": np.array([result.confidence for result in results], np.float64),
        "reason": [str(result.reason or "") for result in results],
        "weight": weights,
    }
    promise = check_error_rate_target(
        card.calibration.error,
        answered,
        answers != true_grades,
        answers == 0,
        weights,
        patients,
        unproven=scored.unproven,
    )
    cases = aggregate_cases(scored.data.rows.assign(view=""))  # the view is per clip, so it cannot group studies
    return LabelledDecisions(cases, findings, pd.DataFrame(verdicts), promise)


def _stack_probabilities(card: EchoCard, results: Sequence[StudyGrade | ClipResult]) -> Floats:
    return np.array(
        [[(result.probabilities or {}).get(label, np.nan) for label in card.network.labels] for result in results]
    )


def _score_forced_choice(probabilities: Floats, true_grades: Grades) -> tuple[Mask, Floats, Mask]:
    """Return the mask of cases with probabilities and, for those, the argmax's confidence and correctness."""
    has_probabilities = ~np.isnan(probabilities[:, 0])
    return (
        has_probabilities,
        probabilities[has_probabilities].max(axis=1),
        probabilities[has_probabilities].argmax(axis=1) == true_grades[has_probabilities],
    )


def _compute_clip_metrics(card: EchoCard, scored: ScoredEchoSet) -> dict[str, Any]:
    data = scored.data
    used = scored.used
    counted = used & data.graded
    metrics = compute_grading_metrics(
        _stack_probabilities(card, scored.clips)[counted], data.rows["grade"].to_numpy(np.int64)[counted]
    )
    return round_metrics(
        {
            "parasternal_used": compute_fraction(used[data.graded]),
            "other_views_used": compute_fraction(used[~data.graded]),
            **metrics,
        }
    )


def _report_subgroups(
    card: EchoCard, scored: ScoredEchoSet, study_probabilities: Floats
) -> tuple[dict[str, Any], list[str]]:
    """Return metrics and HTML sections per subgroup column. A column that varies in a study groups clips only."""
    rows = scored.data.rows
    levels = {
        "clips": _score_forced_choice(_stack_probabilities(card, scored.clips), rows["grade"].to_numpy(np.int64)),
        "studies": _score_forced_choice(study_probabilities, scored.studies["grade"].to_numpy(np.int64)),
    }
    metrics: dict[str, Any] = {}
    sections = []
    for column in scored.data.subgroups.columns if scored.used.any() else ():
        values = {"clips": scored.data.subgroups.loc[rows.index, column]}
        by_study = values["clips"].str.casefold().groupby(rows["case"], sort=False)
        if (by_study.nunique() == 1).all():
            values["studies"] = by_study.first()
        for unit, names in values.items():
            has_probabilities, confidence, is_correct = levels[unit]
            group_metrics, group_sections = build_subgroup_report(
                column, unit, names[has_probabilities], confidence, is_correct
            )
            metrics.setdefault(column, {})[unit] = group_metrics
            sections += group_sections
    return metrics, sections
