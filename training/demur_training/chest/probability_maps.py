"""Fits each verdict's linear map from the network's logits to log odds, from scratch or from an earlier map."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.schemas.model_card import DecisionRule, RatioTerm
from demur.tasks import gate
from demur.tasks.gate import Floats
from demur_training.chest.calibration_cases import MIN_CONCLUSIVE_PATIENTS, CalibrationCases
from demur_training.evaluation.metrics import is_better_than_chance
from demur_training.regression import fit_logistic_regression

_FOLD_COUNT = 5
_INVERSE_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3)
# A finding's own logit is scaled up, and so penalised less: with few cases the map relies on it alone.
_TARGET_LOGIT_SCALE = 4.0
_MIN_RATIO_PATIENTS = 10  # with a ratio and the finding, and again without the finding
# The standard deviations of a recalibration's Gaussian priors, each centred on the earlier map.
_SLOPE_DEVIATION = 0.25
_INTERCEPT_DEVIATION = 1.0
_WEIGHT_DEVIATIONS = (0.1, 0.3, 1.0)  # per standardised logit; the candidates for freeing the other weights
_MIN_SLOPE = 0.1  # a positive slope keeps the order of the scores
_MIN_GAIN_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class ProbabilityMap:
    """A target's map, held in a rule that gives no answer yet."""

    rule: DecisionRule
    out_of_fold_log_odds: Floats  # (images,): from maps fitted without the image's patient
    prior_threshold: float = 0  # the prior's `negative_below` on this map's scale, if the target keeps it


def fit_probability_maps(cases: CalibrationCases) -> list[ProbabilityMap]:
    """Return each target's map: recalibrated if the target has a prior, and otherwise fitted from scratch."""
    folds = cases.assign_folds(_FOLD_COUNT)
    splits = [(cases.select_rows(folds != fold), folds == fold) for fold in np.unique(folds)]

    def predict_out_of_fold(fit_rule: Callable[[CalibrationCases], DecisionRule]) -> Floats:
        log_odds = np.zeros(len(folds))
        for training_cases, is_held_out in splits:
            predicted = gate.compute_log_odds(cases.logits, fit_rule(training_cases), cases.ratios)
            log_odds[is_held_out] = predicted[is_held_out]
        return log_odds

    new_indices = [index for index, target in enumerate(cases.targets) if target.prior is None]
    maps = _fit_new_maps(cases, new_indices, predict_out_of_fold) if new_indices else {}
    return [
        _recalibrate_map(cases, index, target.prior, predict_out_of_fold) if target.prior else maps[index]
        for index, target in enumerate(cases.targets)
    ]


type _OutOfFoldPredictor = Callable[[Callable[[CalibrationCases], DecisionRule]], Floats]


def _fit_new_maps(
    cases: CalibrationCases, indices: list[int], predict_out_of_fold: _OutOfFoldPredictor
) -> dict[int, ProbabilityMap]:
    """Fit the targets `indices` with one cross-validated penalty: a rare target has too few cases to select its own."""
    uses_ratio = {
        index: _has_enough_ratios(cases, index) and _is_network_informative(cases, index, predict_out_of_fold)
        for index in indices
    }
    fitters = [
        [
            partial(_fit_new_rule, index=index, inverse_penalty=penalty, with_ratio=uses_ratio[index])
            for index in indices
        ]
        for penalty in _INVERSE_PENALTIES
    ]
    log_odds = np.array([np.stack(list(map(predict_out_of_fold, row)), axis=1) for row in fitters])
    labels = cases.labels[:, indices]
    soft_labels = cases.soft_labels[:, indices]
    losses = _compute_log_loss(log_odds, soft_labels) * (labels >= 0) * cases.weights[:, indices]
    best = int(losses.sum(axis=(1, 2)).argmin())
    slopes, shifts = _fit_vote_correction(labels, soft_labels, log_odds[best])
    return {
        index: ProbabilityMap(_transform_map(fit_rule(cases), slope, shift), slope * column + shift)
        for index, fit_rule, column, slope, shift in zip(
            indices, fitters[best], log_odds[best].T, slopes, shifts, strict=True
        )
    }


def _is_network_informative(cases: CalibrationCases, index: int, predict_out_of_fold: _OutOfFoldPredictor) -> bool:
    """Return whether the logits alone beat chance. They decide every image that has no ratio."""
    fit_rule = partial(_fit_new_rule, index=index, inverse_penalty=_INVERSE_PENALTIES[0], with_ratio=False)
    known = cases.labels[:, index] >= 0
    log_odds = predict_out_of_fold(fit_rule)[known]
    return is_better_than_chance(log_odds, cases.labels[known, index] == 1, cases.patients[known])


def _has_enough_ratios(cases: CalibrationCases, index: int) -> bool:
    if cases.ratios is None or not cases.targets[index].uses_ratio:
        return False
    measured = cases.select_rows(~np.isnan(cases.ratios))
    return min(measured.count_patients(index, label) for label in (0, 1)) >= _MIN_RATIO_PATIENTS


def _fit_new_rule(cases: CalibrationCases, index: int, inverse_penalty: float, with_ratio: bool) -> DecisionRule:
    """Fit the map of target `index` on all images, and `with_ratio` a second one on those that have a ratio."""
    logit_index = cases.targets[index].logit_index
    labels = cases.soft_labels[:, index]
    sample_weights = cases.weights[:, index]
    weights, bias = fit_logit_map(cases.logits, labels, logit_index, inverse_penalty, sample_weights)
    ratio_term = None
    if with_ratio and cases.ratios is not None:
        measured = ~np.isnan(cases.ratios)
        features = np.column_stack([cases.logits, cases.ratios])[measured]
        favoured = [-1] if logit_index is None else [logit_index, -1]
        joint, joint_bias = fit_logit_map(
            features, labels[measured], favoured, inverse_penalty, sample_weights[measured]
        )
        ratio_term = RatioTerm(weights=joint[:-1].tolist(), ratio_weight=joint[-1], bias=joint_bias)
    return DecisionRule(weights=weights.tolist(), bias=bias, ratio_term=ratio_term, negative_below=0, positive_from=1)


def _fit_vote_correction(labels: NDArray[np.int8], soft_labels: Floats, log_odds: Floats) -> tuple[Floats, Floats]:
    """Return each target's slope and shift from the log odds of one reader's vote to those of the label.

    The slope is shared, because a rare finding has too few cases for its own.
    """
    slopes = np.ones(labels.shape[1])
    shifts = np.zeros(labels.shape[1])
    voted = np.flatnonzero((soft_labels != labels).any(axis=0))
    images, columns = np.nonzero(labels[:, voted] >= 0)
    if len(voted):
        features = np.column_stack([log_odds[images, voted[columns]], np.eye(len(voted))[columns]])
        weights, bias = fit_logit_map(features, labels[images, voted[columns]], None, inverse_penalty=100)
        slopes[voted] = max(weights[0], 0)
        shifts[voted] = weights[1:] + bias
    return slopes, shifts


def fit_logit_map(
    logits: Floats,
    labels: NDArray[Any],
    logit_index: int | list[int] | None,
    inverse_penalty: float,
    counts: Floats | None = None,
) -> tuple[Floats, float]:
    """Return the weights and bias of a ridge logistic regression from all logits to the definite `labels`.

    Other findings' logits are informative where the training labels were noisy. The columns at
    `logit_index` are penalised less. `counts` are sample weights.
    """
    is_definite = labels >= 0
    if not is_definite.any():
        return np.zeros(logits.shape[1]), 0
    logits = logits[is_definite]
    sample_weights = np.ones(len(logits)) if counts is None else counts[is_definite]
    mean = logits.mean(axis=0)
    scale = 1 / (logits.std(axis=0) + 1e-3)
    if logit_index is not None:
        scale[logit_index] *= _TARGET_LOGIT_SCALE
    # One extra sample at the mean, with the target 0.5, keeps the fit finite if a class is absent.
    features = np.vstack([logits, mean])
    targets = np.append(labels[is_definite], 0.5)
    model = fit_logistic_regression(features, targets, mean, scale, 1 / inverse_penalty, np.append(sample_weights, 1))
    return model.weights, model.bias


def _recalibrate_map(
    cases: CalibrationCases, index: int, prior: DecisionRule, predict_out_of_fold: _OutOfFoldPredictor
) -> ProbabilityMap:
    """Refit the intercept and slope of `prior`. Its other weights are freed only for a cross-validated gain."""
    best_fitter = partial(_fit_corrected_rule, index=index, prior=prior, weight_deviation=0.0)
    affine_log_odds = best_log_odds = predict_out_of_fold(best_fitter)
    best_gain = 0.0
    has_enough_cases = min(cases.count_patients(index, label) for label in (0, 1)) >= MIN_CONCLUSIVE_PATIENTS
    for deviation in _WEIGHT_DEVIATIONS if has_enough_cases and not cases.targets[index].keeps_threshold else ():
        fitter = partial(_fit_corrected_rule, index=index, prior=prior, weight_deviation=deviation)
        log_odds = predict_out_of_fold(fitter)
        gain = _compute_significant_gain(cases, index, affine_log_odds, log_odds)
        if gain > best_gain:
            best_fitter = fitter
            best_log_odds = log_odds
            best_gain = gain
    rule = best_fitter(cases)
    if not cases.targets[index].keeps_threshold:
        return ProbabilityMap(rule, best_log_odds)
    slope = np.linalg.norm(rule.weights) / np.linalg.norm(prior.weights)
    prior_boundary = np.log(prior.negative_below / (1 - prior.negative_below))
    threshold = gate.compute_sigmoid(slope * (prior_boundary - prior.bias) + rule.bias)
    return ProbabilityMap(rule, best_log_odds, float(threshold))


def _compute_significant_gain(cases: CalibrationCases, index: int, baseline: Floats, candidate: Floats) -> float:
    """Return the mean fall in log loss per patient from `baseline` to `candidate`, or 0 if chance may explain it."""
    labels = cases.labels[:, index]
    gains = (_compute_log_loss(baseline, labels) - _compute_log_loss(candidate, labels)) * cases.weights[:, index]
    patient_gains = pd.Series(gains[labels >= 0]).groupby(cases.patients[labels >= 0]).sum().to_numpy()
    standard_error = patient_gains.std(ddof=1) / np.sqrt(len(patient_gains))
    return float(patient_gains.mean()) if patient_gains.mean() > _MIN_GAIN_STANDARD_ERRORS * standard_error else 0.0


def _fit_corrected_rule(
    cases: CalibrationCases, index: int, prior: DecisionRule, weight_deviation: float
) -> DecisionRule:
    """Return the maximum a posteriori correction of `prior`. With a `weight_deviation` of 0, it is affine."""
    known = cases.labels[:, index] >= 0
    if not known.any():
        return _transform_map(prior, 1, 0)
    offsets = gate.compute_log_odds(cases.logits, prior, cases.ratios)[known]
    logits = cases.logits[known]
    features = np.column_stack([offsets, logits])
    # With a penalty of 1, a column's scale is the standard deviation of its weight's prior.
    scale = np.append(_SLOPE_DEVIATION, weight_deviation / (logits.std(axis=0) + 1e-3))
    # The slope pivots on even odds, where the cases are informative; the mean lies among the clear negatives.
    centre = np.append(0, logits.mean(axis=0))
    correction = fit_logistic_regression(
        features,
        cases.labels[known, index].astype(np.float64),
        centre,
        scale,
        1,
        cases.weights[known, index],
        offsets=offsets,
        bias_penalty=_INTERCEPT_DEVIATION**-2,
    )
    slope = max(1 + correction.weights[0], _MIN_SLOPE)
    return _transform_map(prior, slope, correction.bias, correction.weights[1:])


def _transform_map(rule: DecisionRule, slope: float, shift: float, added_weights: Floats | float = 0) -> DecisionRule:
    """Return a rule whose log odds are `slope` times those of `rule`, plus `added_weights` . logits plus `shift`."""

    def transform_term(term: DecisionRule | RatioTerm) -> dict[str, Any]:
        return {"weights": (slope * np.array(term.weights) + added_weights).tolist(), "bias": slope * term.bias + shift}

    term = rule.ratio_term
    ratio_term = term and RatioTerm(ratio_weight=slope * term.ratio_weight, **transform_term(term))
    return DecisionRule(ratio_term=ratio_term, negative_below=0, positive_from=1, **transform_term(rule))


def _compute_log_loss(log_odds: Floats, labels: NDArray[Any]) -> Floats:
    return np.asarray(np.logaddexp(0, log_odds) - labels * log_odds)
