"""Fits each verdict's decision rule, on patients held out from training: its map, two thresholds and evidence layer."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from demur.schemas.model_card import DecisionRule, EvidenceLayer
from demur.schemas.options import DEFAULT_TAU
from demur.tasks import gate
from demur.tasks.gate import RULED_OUT_BELOW, Floats, GateOutcome
from demur_training.chest.calibration_cases import MIN_PATIENTS, CalibrationCases, VerdictRole
from demur_training.chest.evidence_layer import fit_evidence_layers
from demur_training.chest.goals import CalibrationGoal
from demur_training.chest.probability_maps import ProbabilityMap, fit_probability_maps
from demur_training.chest.recalibration import count_map_patients, is_ranking_contradicted
from demur_training.evaluation.metrics import compute_fraction, is_better_than_chance

CONFIDENCE = 0.95
FLAG_FROM = 0.7  # a flag is shown only when raised, so it needs a higher precision than a positive verdict
NEVER_NORMAL_CAVEAT = "This model never answers normal: that takes `calibrate --normal` on the site's own radiographs."
_CHANCE_CAVEAT = "It is never answered: on the calibration data, the model's scores were no better than chance."
# Factors on the goal's false-negative rate and on the thresholds' distances from 0 and 1. At 1 the goal is unchanged.
_RELAXATIONS = np.geomspace(1 / 16, 16, 129)


def calibrate_rules(cases: CalibrationCases, goal: CalibrationGoal) -> list[DecisionRule]:
    """Return a rule for each target. The goal's `coverage` and `error` apply only to findings."""
    builder = _RuleBuilder.fit(cases)
    rules = builder.build_rules(goal, relaxation=1)
    if goal.error is not None:
        bounded = _calibrate_for_error(cases, goal, goal.error)
        return [bounded[index] if index in cases.findings else rule for index, rule in enumerate(rules)]
    for relaxation in _RELAXATIONS if goal.coverage else ():
        rules = builder.build_rules(goal, relaxation)
        answered = compute_outcomes(builder.out_of_fold_log_odds, cases, rules) <= GateOutcome.POSITIVE
        if compute_fraction(answered[:, cases.findings], cases.weights[:, cases.findings]) >= (goal.coverage or 0):
            break
    return rules


def compute_negative_threshold(
    probabilities: Floats,
    labels: NDArray[np.int8],
    patients: NDArray[np.str_],
    missed: float,
    weights: Floats | None = None,
) -> float:
    """Return the k-th lowest probability among n positive patients, with k = floor(missed * (n + 1)), or 0 if k is 0.

    A new positive case falls below it with a probability of at most `missed`. A patient counts once, with the lowest
    probability. With `weights` this is the weighted conformal quantile, and the new case is given the largest weight.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    positives = np.flatnonzero(labels == 1)
    order = positives[np.argsort(probabilities[positives])]
    lowest = order[np.sort(np.unique(patients[order], return_index=True)[1])]
    max_weight = weights[labels >= 0].max(initial=0)
    preceding_weights = np.cumsum(weights[lowest]) - weights[lowest]
    k = np.sum(preceding_weights + max_weight <= missed * (weights[lowest].sum() + max_weight) + 1e-9)
    return float(probabilities[lowest[k - 1]]) if k else 0.0


def compute_min_patients(missed: float) -> int:
    """Return the smallest number of positive patients for which the negative threshold is above 0."""
    return math.ceil(1 / missed - 1 - 1e-9)


@dataclass(frozen=True)
class _RuleBuilder:
    """Each target's map and evidence layer, from which rules follow for any goal."""

    cases: CalibrationCases
    maps: list[ProbabilityMap]
    out_of_fold_log_odds: Floats  # (images, targets)
    layers: list[EvidenceLayer | None]
    unusable_reasons: list[str | None]  # why a target can never be answered

    @classmethod
    def fit(cls, cases: CalibrationCases) -> _RuleBuilder:
        maps = fit_probability_maps(cases)
        log_odds = np.stack([fitted.out_of_fold_log_odds for fitted in maps], axis=1)
        unusable_reasons = [_get_unusable_reason(cases, index, column) for index, column in enumerate(log_odds.T)]
        return cls(cases, maps, log_odds, fit_evidence_layers(cases, log_odds, unusable_reasons), unusable_reasons)

    def build_rules(self, goal: CalibrationGoal, relaxation: float) -> list[DecisionRule]:
        return [self._build_rule(index, goal, relaxation) for index in range(len(self.maps))]

    def _build_rule(self, index: int, goal: CalibrationGoal, relaxation: float) -> DecisionRule:
        cases = self.cases
        target = cases.targets[index]
        caveat = self.unusable_reasons[index]
        positives = cases.count_patients(index, 1)
        positive_from = goal.positive_from
        missed = None
        max_threshold = 0.5
        match target.role:
            case VerdictRole.FINDING:
                missed = min(1, relaxation * goal.missed)
                max_threshold = min(max_threshold, relaxation * RULED_OUT_BELOW)
                positive_from = max(0.5, 1 - relaxation * (1 - goal.positive_from))
            case VerdictRole.FLAG:
                positive_from = max(positive_from, FLAG_FROM)
            case VerdictRole.TRIAGE if goal.sensitivity:
                missed = round(1 - goal.sensitivity, 9)
            case VerdictRole.TRIAGE:  # it only rules in, as a flag does
                positive_from = max(positive_from, FLAG_FROM)
                caveat = caveat or NEVER_NORMAL_CAVEAT
        negative_below = 0.0
        if self.unusable_reasons[index]:
            positive_from = 1
        elif missed and target.unproven:
            caveat = "It is never ruled out: too few of the studies that were not ruled in had an outcome."
        elif missed and target.keeps_threshold:
            negative_below = min(max_threshold, self.maps[index].prior_threshold)
        elif missed:
            probabilities = gate.compute_sigmoid(self.out_of_fold_log_odds[:, index])
            counts = cases.weights[:, index]
            threshold = compute_negative_threshold(
                probabilities, cases.labels[:, index], cases.patients, missed, counts
            )
            if not (negative_below := min(max_threshold, threshold)):
                weighting_note = "more where only some have an outcome, " if cases.is_weighted(index) else ""
                caveat = (
                    f"It is never ruled out: missing at most {missed:.0%} takes {compute_min_patients(missed)} "
                    f"patients who have it, {weighting_note}and the calibration had {positives}."
                )
        return self.maps[index].rule.replace_fields(
            negative_below=negative_below,
            positive_from=positive_from,
            evidence_layer=self.layers[index],
            calibration_positives=positives,
            prior_positives=count_map_patients(target.prior) if target.prior else 0,
            missed=missed if negative_below else None,
            caveat=caveat,
        )


def _get_unusable_reason(cases: CalibrationCases, index: int, log_odds: Floats) -> str | None:
    """Return the caveat for a target that can never be answered, or None.

    A new map must beat chance. An earlier map has done so already, and stays unless these cases contradict that.
    """
    if prior := cases.targets[index].prior:
        return _CHANCE_CAVEAT if is_ranking_contradicted(cases, index, prior) else None
    if min(cases.count_patients(index, 1), cases.count_patients(index, 0)) < MIN_PATIENTS:
        return f"It is never answered: that takes {MIN_PATIENTS} patients with it and as many without."
    known = cases.labels[:, index] >= 0
    if not is_better_than_chance(log_odds[known], cases.labels[known, index] == 1, cases.patients[known]):
        return _CHANCE_CAVEAT
    return None


def compute_outcomes(log_odds: Floats, cases: CalibrationCases, rules: list[DecisionRule]) -> NDArray[np.int_]:
    """Return the (images, targets) outcomes of `rules` at the default tau."""
    columns = []
    for index, rule in enumerate(rules):
        uncertainty: Floats | float = 0.0
        if cases.evidence is not None and rule.evidence_layer:
            uncertainty = gate.compute_uncertainty(log_odds[:, index], cases.evidence[:, index], rule.evidence_layer)
        columns.append(gate.apply_gate(gate.compute_sigmoid(log_odds[:, index]), uncertainty, rule, DEFAULT_TAU))
    return np.stack(columns, axis=1)


def _calibrate_for_error(cases: CalibrationCases, goal: CalibrationGoal, error: float) -> list[DecisionRule]:
    """Return the laxest rules whose error rate is at most `error`, by the Learn-then-Test procedure.

    Half of the patients give a sequence of rules from strict to lax, and the other half test them in that order.
    Stopping at the first failure keeps the bound valid without a multiple-testing correction. No rule is laxer than
    the goal's own, or a rare finding would meet its bound by always answering negative.
    """
    is_test = cases.assign_folds(2) == 1
    builder = _RuleBuilder.fit(cases.select_rows(~is_test))
    # The binomial test requires independent cases, so take one image per patient.
    test = cases.select_rows(is_test & ~pd.Series(cases.patients).duplicated().to_numpy())
    rules = [builder.build_rules(goal, relaxation) for relaxation in _RELAXATIONS[_RELAXATIONS <= 1.001][::4]]
    log_odds = np.stack([gate.compute_log_odds(test.logits, rule, test.ratios) for rule in rules[0]], axis=1)
    rule_outcomes = np.stack([compute_outcomes(log_odds, test, candidate) for candidate in rules])
    is_answer = (rule_outcomes <= GateOutcome.POSITIVE) & (test.labels >= 0)
    answer_counts = is_answer.sum(axis=1)
    error_counts = (is_answer & (rule_outcomes != test.labels)).sum(axis=1)  # (rules, targets)
    weighted_error = ((is_answer & (rule_outcomes != test.labels)) - error * is_answer) * test.weights
    selected_rules = []
    for index, (count, errors) in enumerate(zip(answer_counts.T, error_counts.T, strict=True)):
        # Skip rules with too few answers to pass even without an error. This does not depend on the labels.
        testable = np.flatnonzero(stats.binom.cdf(0, count, error) <= 1 - CONFIDENCE)
        passed = testable[np.cumprod(stats.binom.cdf(errors, count, error)[testable] <= 1 - CONFIDENCE) == 1]
        if len(passed) and not test.is_weighted(index):  # the binomial test does not support weights
            selected_rules.append(rules[passed[-1]][index].replace_fields(error_bound=error))
        else:
            selected_rules.append(
                rules[max(np.flatnonzero(weighted_error[..., index].sum(axis=1) <= 1e-9), default=0)][index]
            )
    return selected_rules
