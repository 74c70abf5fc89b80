"""Tests whether a site's cases contradict a bundle's earlier rule beyond chance."""

import numpy as np
from scipy import stats

from demur.schemas.model_card import DecisionRule
from demur.tasks import gate
from demur.tasks.gate import Floats
from demur_training.chest.calibration_cases import CalibrationCases
from demur_training.evaluation.decisions import check_error_rate_target
from demur_training.evaluation.metrics import compute_auc, compute_fraction, is_better_than_chance

_SIGNIFICANCE_LEVEL = 0.01  # lower than a report's, because each calibration tests every rule in several ways
_MIN_USEFUL_AUC = 0.65


def count_map_patients(rule: DecisionRule) -> int:
    """Return the number of patients with the finding that shaped the map of `rule`, over all its calibrations."""
    return (rule.calibration_positives or 0) + rule.prior_positives


def is_promise_contradicted(cases: CalibrationCases, index: int, rule: DecisionRule) -> bool:
    """Return whether `rule` misses more true cases of target `index` than it promises, by the report's own test."""
    if rule.missed is None:
        return False
    labels = cases.labels[:, index]
    negative = (_compute_probabilities(cases, rule) < rule.negative_below) & (labels >= 0)
    check = check_error_rate_target(
        rule.missed, labels == 1, negative, negative, cases.weights[:, index], cases.patients, unproven=False
    )
    return bool(check["promise_is"] == "broken")


def is_probability_contradicted(cases: CalibrationCases, index: int, rule: DecisionRule) -> bool:
    """Return whether the count of true cases differs from the summed probabilities, overall or among positives."""
    labels = cases.labels[:, index]
    probabilities = _compute_probabilities(cases, rule)
    for members in (labels >= 0, (labels >= 0) & (probabilities >= rule.positive_from)):
        if not members.any():
            continue
        weights = cases.weights[members, index]
        # A patient's images are not independent, and weights lower the effective count further (Kish).
        effective_fraction = float(weights.sum() ** 2 / np.square(weights).sum()) / len(weights)
        count = max(1, round(len(set(cases.patients[members])) * effective_fraction))
        observed = round(count * compute_fraction(labels[members] == 1, weights))
        expected_rate = compute_fraction(probabilities[members], weights)
        if stats.binomtest(observed, count, expected_rate).pvalue < _SIGNIFICANCE_LEVEL:
            return True
    return False


def is_ranking_contradicted(cases: CalibrationCases, index: int, rule: DecisionRule) -> bool:
    """Return whether the scores of `rule` do not beat chance, on enough cases to exclude a useful AUC."""
    positive_count = cases.count_patients(index, 1)
    negative_count = cases.count_patients(index, 0)
    if not (positive_count and negative_count):
        return False
    known = cases.labels[:, index] >= 0
    scores = _compute_probabilities(cases, rule)[known]
    truth = cases.labels[known, index] == 1
    # The standard error of the Mann-Whitney statistic under its null hypothesis.
    standard_error = np.sqrt((positive_count + negative_count + 1) / (12 * positive_count * negative_count))
    upper_bound = compute_auc(scores, truth) + stats.norm.isf(_SIGNIFICANCE_LEVEL) * standard_error
    return bool(upper_bound < _MIN_USEFUL_AUC) and not is_better_than_chance(scores, truth, cases.patients[known])


def _compute_probabilities(cases: CalibrationCases, rule: DecisionRule) -> Floats:
    return gate.compute_sigmoid(gate.compute_log_odds(cases.logits, rule, cases.ratios))
