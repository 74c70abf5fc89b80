"""The service's verdicts on a labelled chest set as arrays, and the metrics computed from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.schemas.model_card import ChestCalibration, ChestCard, DecisionRule
from demur.schemas.results import TRIAGE, ChestVerdicts, Reason
from demur.tasks import gate
from demur.tasks.chest.decision import compute_verdicts, merge_radiograph_verdicts, requires_complete_lungs
from demur.tasks.gate import RULED_OUT_BELOW, Floats, GateOutcome
from demur_training.chest.calibration import compute_negative_threshold
from demur_training.chest.scoring import ScoredChestSet
from demur_training.datasets.cohort import get_case_weights
from demur_training.datasets.labels import has_reader_disagreement
from demur_training.evaluation.decisions import (
    apply_rate_intervals,
    check_error_rate_target,
    compute_decision_metrics,
    withhold_unknown_metrics,
)
from demur_training.evaluation.metrics import (
    MetricValues,
    bootstrap_intervals,
    compute_auc,
    compute_ece,
    compute_fraction,
    compute_nan_mean,
    compute_ratio,
)

_CLEARLY_NEGATIVE = 0.05
_OUTCOMES = {
    **{outcome.name.lower(): outcome for outcome in GateOutcome},
    "abnormal": GateOutcome.POSITIVE,
    "normal": GateOutcome.NEGATIVE,
    "not_calibrated": GateOutcome.NOT_VALIDATED,
    Reason.INCOMPLETE_STUDY: GateOutcome.LOW_CONFIDENCE,
}


@dataclass(frozen=True)
class VerdictArrays:
    """Each array is (cases, rules), in the order of the card's `rules`: findings, flags, then triage."""

    labels: NDArray[np.int8]
    votes: Floats  # the fraction of readers who voted positive
    weights: Floats  # sample weights
    probability: Floats  # NaN outside the domain
    uncertainty: Floats  # NaN where there is none
    outcome: NDArray[np.int_]
    outcome_ungated: NDArray[np.int_]  # by the two thresholds alone
    lost: NDArray[np.bool_]  # an unread file in its study turned a negative into an abstention
    hidden: NDArray[np.bool_]  # part of a lung is out of view, so the service gives a probability only with a positive
    unproven: NDArray[np.bool_]  # as in `Cohort`, and so equal for all cases
    unknown_ppv: NDArray[np.bool_]

    def __getitem__(self, index: object) -> VerdictArrays:
        return VerdictArrays(*(array[index] for array in vars(self).values()))

    @cached_property
    def known(self) -> VerdictArrays:
        """The verdicts that have a definite label and a probability, flattened."""
        return self[self.is_scored]

    @property
    def is_scored(self) -> NDArray[np.bool_]:
        """The mask of `known`. Hidden cases are omitted: keeping only their positives would inflate the AUC."""
        return np.asarray((self.labels >= 0) & ~np.isnan(self.probability) & ~self.hidden)


def compute_served_verdicts(card: ChestCard, scored: ScoredChestSet, tau: float) -> VerdictArrays:
    return compute_case_verdicts(card, [card] * len(scored.data), scored, tau)


def list_verdict_names(card: ChestCard) -> list[str]:
    """Return the card's verdict names. Triage is always included, because a positive finding implies abnormal."""
    assert card.calibration is not None
    return list(dict.fromkeys([*card.calibration.rules, TRIAGE]))


def compute_case_verdicts(card: ChestCard, cards: list[ChestCard], scored: ScoredChestSet, tau: float) -> VerdictArrays:
    """Return each case's verdicts, combining its radiographs as the service does. `cards` has one per image."""
    names = list_verdict_names(card)
    rows = scored.data.rows
    studies = scored.studies
    headers = scored.get_headers()
    complete = rows["complete"].to_numpy()
    indices_by_case = rows.groupby("case", sort=False).indices
    cases = [np.asarray(indices_by_case[case]).tolist() for case in studies.data.rows["case"]]

    def compute_case_values(indices: list[int]) -> list[Floats]:
        """Return the case's values with the gate and without it."""
        answers = [compute_verdicts(cards[index], scored.scores[index], headers[index], tau) for index in indices]
        is_complete = bool(complete[indices].all())
        gated = _combine_answers(answers, is_complete, names)
        if all(verdict.reason is not Reason.LOW_EVIDENCE for answer in answers for verdict in answer.findings.values()):
            return [gated, gated]
        answers = [compute_verdicts(cards[index], scored.scores[index], headers[index], 1) for index in indices]
        return [gated, _combine_answers(answers, is_complete, names)]

    (probability, uncertainty, outcome, lost), ungated = np.transpose(
        [compute_case_values(indices) for indices in cases], (1, 3, 0, 2)
    )
    label_arrays = studies.get_labels(names), studies.get_votes(names), get_case_weights(studies.data.rows, names)
    is_partly_hidden = scored.is_partly_hidden
    hidden = np.outer([is_partly_hidden[indices].any() for indices in cases], list(map(requires_complete_lungs, names)))
    unknown_masks = (
        np.tile([name in unknown_names for name in names], (len(cases), 1))
        for unknown_names in (scored.unproven, scored.unknown_ppv)
    )
    outcomes = outcome.astype(int), ungated[2].astype(int)
    return VerdictArrays(*label_arrays, probability, uncertainty, *outcomes, lost > 0, hidden, *unknown_masks)


def _combine_answers(answers: list[ChestVerdicts], complete: bool, names: list[str]) -> Floats:
    """Return (names, 4): the probability, the uncertainty, the outcome, and whether an unread file caused it."""
    values = np.tile([np.nan, np.nan, GateOutcome.LOW_CONFIDENCE, 0], (len(names), 1))
    merged = merge_radiograph_verdicts(answers, None if complete else "A file was lost.")
    for name, entry in merged.not_excluded.items():
        if name in names and entry.probability is not None:
            values[names.index(name), 0] = entry.probability
    for verdict in merged.iter_verdicts():
        if verdict.finding in names:
            outcome = _OUTCOMES[verdict.reason or verdict.decision]
            lost = verdict.reason is Reason.INCOMPLETE_STUDY
            values[names.index(verdict.finding)] = np.array(
                [verdict.probability, verdict.uncertainty, outcome, lost], np.float64
            )
    return values


def apply_pooled_thresholds(
    card: ChestCard, verdicts: VerdictArrays, patients: NDArray[np.str_], tau: float
) -> VerdictArrays:
    """Return the out-of-fold verdicts, with each finding's negative threshold refitted on all patients."""
    assert card.calibration is not None
    outcome = verdicts.outcome.copy()
    names = list(card.calibration.findings)
    for index, rule in enumerate(card.calibration.findings.values()):
        judged = ~np.isnan(verdicts.probability[:, index]) & ~verdicts.hidden[:, index]
        finding = verdicts[judged, index]
        if rule.missed and (finding.labels >= 0).any():
            threshold = compute_negative_threshold(
                finding.probability, finding.labels, patients[judged], rule.missed, finding.weights
            )
            max_threshold = rule.negative_below if rule.other_site_positives else RULED_OUT_BELOW
            pooled_rule = rule.replace_fields(negative_below=min(max_threshold, threshold))
            pooled = gate.apply_gate(finding.probability, finding.uncertainty, pooled_rule, tau)
            for name, max_probability in rule.negative_requires.items():
                is_met = verdicts.probability[judged, names.index(name)] < max_probability
                pooled[(pooled == GateOutcome.NEGATIVE) & ~is_met] = GateOutcome.LOW_CONFIDENCE
            outcome[judged, index] = pooled
    return replace(verdicts, outcome=outcome)


def compute_outcomes_at_equal_coverage(verdicts: VerdictArrays) -> NDArray[np.int_]:
    """Return the outcomes without the gate, with the thresholds tightened to the gate's coverage."""
    outcome = verdicts.outcome_ungated.copy()
    answered = outcome <= GateOutcome.POSITIVE
    confidence = np.where(answered, abs(verdicts.probability - 0.5), np.inf)
    surplus = answered.sum() - np.sum(verdicts.outcome <= GateOutcome.POSITIVE)
    outcome.flat[np.argsort(confidence, axis=None)[:surplus]] = GateOutcome.LOW_CONFIDENCE
    return outcome


def _compute_probability_metrics(verdicts: VerdictArrays) -> MetricValues:
    known = verdicts.is_scored
    cases = verdicts.probability[known], verdicts.labels[known] == 1, verdicts.weights[known]
    return {"auc": compute_auc(*cases), "ece": compute_ece(*cases)}


def _compute_known_metrics(verdicts: VerdictArrays, outcome: NDArray[np.int_]) -> MetricValues:
    return withhold_unknown_metrics(
        compute_decision_metrics(verdicts.labels, outcome, verdicts.weights),
        unproven=bool(verdicts.unproven.any()),
        unknown_ppv=bool(verdicts.unknown_ppv.any()),
    )


def compute_finding_metrics(verdicts: VerdictArrays) -> MetricValues:
    stopped = {"stopped_by_gate": compute_fraction(verdicts.outcome == GateOutcome.LOW_EVIDENCE, verdicts.weights)}
    return _compute_probability_metrics(verdicts) | _compute_known_metrics(verdicts, verdicts.outcome) | stopped


def compute_flag_metrics(verdicts: VerdictArrays) -> MetricValues:
    metrics = _compute_known_metrics(verdicts, verdicts.outcome)
    auc = _compute_probability_metrics(verdicts)["auc"]
    return {"auc": auc, "raised": metrics["coverage"], "sensitivity": metrics["sensitivity"], "ppv": metrics["ppv"]}


def compute_overall_metrics(verdicts: VerdictArrays) -> MetricValues:
    finding_metrics = [_compute_probability_metrics(verdicts[:, i]) for i in range(verdicts.labels.shape[1])]
    weights = verdicts.weights
    return {
        "mean_auc": compute_nan_mean([metrics["auc"] for metrics in finding_metrics]),
        "micro_auc": _compute_probability_metrics(verdicts)["auc"],
        "mean_ece": compute_nan_mean([metrics["ece"] for metrics in finding_metrics]),
        **_compute_pooled_answer_metrics(verdicts, verdicts.outcome),
        "outside_domain": compute_fraction(verdicts.outcome == GateOutcome.OUTSIDE_DOMAIN, weights),
    }


def _compute_pooled_answer_metrics(verdicts: VerdictArrays, outcome: NDArray[np.int_]) -> MetricValues:
    case_weights = verdicts.weights.min(axis=1, initial=verdicts.weights.max(initial=1))
    fully_answered_fraction = compute_fraction((outcome <= GateOutcome.POSITIVE).all(axis=1), case_weights)
    return _compute_known_metrics(verdicts, outcome) | {"every_finding_answered": fully_answered_fraction}


def compute_gate_metrics(verdicts: VerdictArrays) -> MetricValues:
    """Return the gate's metrics. A forced answer is the likelier of positive and negative."""
    known = verdicts.known
    wrong = (known.probability >= 0.5) != known.labels
    stopped = known.outcome == GateOutcome.LOW_EVIDENCE
    gated = ~np.isnan(known.uncertainty)
    weights = known.weights
    error_stopped = compute_fraction(wrong, weights, stopped)
    error_rest = compute_fraction(wrong, weights, ~stopped)
    return {
        "stopped": compute_fraction(verdicts.outcome == GateOutcome.LOW_EVIDENCE, verdicts.weights),
        "stopped_though_clearly_negative": compute_fraction(known.probability < _CLEARLY_NEGATIVE, weights, stopped),
        "error_auroc_of_uncertainty": compute_auc(known.uncertainty[gated], wrong[gated], weights[gated]),
        "error_auroc_of_probability": compute_auc(-abs(known.probability - 0.5), wrong, weights),
        "forced_error_where_stopped": error_stopped,
        "forced_error_elsewhere": error_rest,
        "forced_error_ratio": compute_ratio(error_stopped, error_rest),
    }


def compute_rule_metrics(verdicts: VerdictArrays, outcome: NDArray[np.int_]) -> MetricValues:
    """Return the metrics of `outcome`, an alternative decision on the same verdicts."""
    abstained = outcome > GateOutcome.POSITIVE
    votes = verdicts.votes
    split = compute_fraction(abstained[has_reader_disagreement(votes)])
    agreed = compute_fraction(abstained[(votes == 0) | (votes == 1)])
    return _compute_pooled_answer_metrics(verdicts, outcome) | {
        "abstains_where_readers_split": split,
        "abstains_where_readers_agree": agreed,
        "abstention_ratio": compute_ratio(split, agreed),
    }


def check_false_negative_rate(rule: DecisionRule | None, verdicts: VerdictArrays, patients: Any) -> dict[str, Any]:
    """Test the rule's false-negative rate. A patient counts as missed if any of their positive cases is."""
    is_positive = (verdicts.labels == 1) & (verdicts.outcome != GateOutcome.OUTSIDE_DOMAIN)
    if rule is None or rule.missed is None or not (verdicts.labels >= 0).any():
        return {}
    negative = (verdicts.outcome == GateOutcome.NEGATIVE) & (verdicts.labels >= 0)
    return check_error_rate_target(
        rule.missed, is_positive, negative, negative, verdicts.weights, patients, unproven=bool(verdicts.unproven.any())
    )


def measure_with_intervals(
    measure: Callable[[VerdictArrays], MetricValues], verdicts: VerdictArrays, patients: Any
) -> dict[str, Any]:
    return bootstrap_intervals(lambda rows: measure(verdicts[rows]), patients)


def summarise_verdict(
    calibration: ChestCalibration, name: str, verdicts: VerdictArrays, patients: Any
) -> dict[str, Any]:
    """Return the metrics of the one verdict `name` with their intervals, and the test of its promise."""
    measure = compute_flag_metrics if name in calibration.flags else compute_finding_metrics
    metrics = measure_with_intervals(measure, verdicts, patients)
    return {
        "positives": int((verdicts.labels == 1).sum()),
        **apply_rate_intervals(metrics, verdicts.labels, verdicts.outcome, verdicts.weights, patients),
        **check_false_negative_rate(calibration.rules.get(name), verdicts, patients),
    }
