"""Fits the study-level calibrator and the confidence threshold below which a study abstains."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special

from demur.errors import DataError
from demur.schemas.model_card import STUDY_FEATURE_COUNT, EchoCalibration, MonotoneCalibrator
from demur.tasks.echo.fusion import compute_study_features, fuse_calibrated
from demur.tasks.gate import Floats
from demur_training.datasets.splits import assign_patient_folds
from demur_training.evaluation.metrics import is_better_than_chance

DEFAULT_ERROR = 0.05
MIN_STUDIES = 3
# With mostly easy studies, the error budget alone would admit predictions near chance level.
_MIN_CONFIDENCE = 0.7
_SUBSETS_PER_STUDY = 24
_FOLD_COUNT = 5
_L2_PENALTY = 1 / 3
_MAX_SHARPENING = 0.5  # the exponent for statistically independent clips


@dataclass(frozen=True)
class CalibrationStudy:
    clips: Floats  # (clips, grades): probabilities
    grade: int
    patient: str
    weight: float = 1  # the inverse sampling probability, if only a sample is labelled


def calibrate_studies(studies: list[CalibrationStudy], error: float) -> EchoCalibration:
    """Fit the calibrator and its threshold. `error` is the target error rate among answered studies."""
    patients = np.array([study.patient for study in studies], dtype=str)
    folds = assign_patient_folds(pd.Series(patients, dtype=str), _FOLD_COUNT)
    if len(set(folds)) < 2:
        raise DataError(
            "The model can use the clips of too few patients to be calibrated: it takes the rest for other views, "
            "or for outside its domain. Train it on more studies, or for more epochs."
        )
    fold_calibrations = {}
    for held_out_fold in set(folds):
        training_studies = [study for study, fold in zip(studies, folds, strict=True) if fold != held_out_fold]
        fold_calibrations[held_out_fold] = _fit_calibrator(training_studies, error)
    held_out = np.array(
        [
            fuse_calibrated(study.clips, fold_calibrations[fold]).probabilities
            for study, fold in zip(studies, folds, strict=True)
        ]
    )
    grades = np.array([study.grade for study in studies])
    calibration = _fit_calibrator(studies, error)
    # The test uses the uncalibrated expected grade, so it does not depend on a fit to the same labels.
    expected_grades = np.array([study.clips.mean(axis=0) @ np.arange(held_out.shape[1]) for study in studies])
    if not is_better_than_chance(expected_grades, grades, patients):
        caveat = "No grade is ever answered: on the calibration data, the model's scores were no better than chance."
        return calibration.replace_fields(caveat=caveat)
    is_wrong = held_out.argmax(axis=1) != grades
    threshold = _find_confidence_threshold(held_out.max(axis=1), is_wrong, _normalize_weights(studies), error)
    return calibration.replace_fields(min_confidence=threshold)


def _normalize_weights(studies: list[CalibrationStudy]) -> Floats:
    """Return the study weights scaled to mean 1, which corrects sampling bias and keeps the sample size."""
    weights = np.array([study.weight for study in studies], np.float64)
    return np.asarray(weights / weights.mean())


def _fit_calibrator(studies: list[CalibrationStudy], error: float) -> EchoCalibration:
    """Fit a monotone ordinal calibrator with one logistic model per cut between adjacent grades.

    Each study contributes random subsets of its clips, so that the fit covers every clip count. The subsets of a study
    share that study's weight.
    """
    rng = np.random.default_rng(0)
    cut_count = studies[0].clips.shape[1] - 1
    subsets = []
    for study in studies:
        clip_count = len(study.clips)
        sizes = [clip_count] * (_SUBSETS_PER_STUDY // 2) + [*(clip_count + 1) ** rng.random(_SUBSETS_PER_STUDY // 2)]
        subsets += [(rng.permutation(study.clips)[: int(size)], study.grade) for size in sizes]
    features = np.array([compute_study_features(clips) for clips, _ in subsets])  # (subsets, cuts, features)
    targets = np.array([grade > np.arange(cut_count) for _, grade in subsets], dtype=np.float64)
    log_sizes = np.log([len(clips) for clips, _ in subsets])
    # A pseudo-study with mean features and target 0.5 at every cut keeps the fit finite if a grade is absent.
    features = np.concatenate([features, features.mean(axis=0, keepdims=True)])
    design = np.pad(features, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    targets = np.vstack([targets, np.full(cut_count, 0.5)])
    log_sizes = np.append(log_sizes, 0)
    sample_weights = np.append(_normalize_weights(studies).repeat(_SUBSETS_PER_STUDY) / _SUBSETS_PER_STUDY, 1)[:, None]
    penalties = np.append(np.ones(STUDY_FEATURE_COUNT), 0) * _L2_PENALTY

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        weights = parameters[1:].reshape(cut_count, -1)
        sharpness = np.exp(parameters[0] * log_sizes)[:, None]
        log_odds = (design * weights).sum(axis=2) * sharpness
        residual = (special.expit(log_odds) - targets) * sample_weights
        loss = ((np.logaddexp(0, log_odds) - targets * log_odds) * sample_weights).sum() + (
            penalties * weights**2
        ).sum() / 2
        weight_gradient = np.einsum("sc,scf->cf", residual * sharpness, design) + penalties * weights
        return float(loss), np.append((residual * log_odds).sum(axis=1) @ log_sizes, weight_gradient)

    bounds = [(0, _MAX_SHARPENING), *([(0, None)] * STUDY_FEATURE_COUNT + [(None, None)]) * cut_count]
    solution = optimize.minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    weights = solution[1:].reshape(cut_count, -1)
    return EchoCalibration(
        calibrated_on="",
        calibrator=MonotoneCalibrator(
            weights=weights[:, :-1].tolist(), bias=weights[:, -1].tolist(), sharpening=solution[0]
        ),
        clip_range=(1, max(len(study.clips) for study in studies)),
        min_confidence=1,
        error=error,
    )


def _find_confidence_threshold(confidence: Floats, is_wrong: Floats, weights: Floats, error: float) -> float:
    """Return the lowest confidence at which the cumulative error rate is at most `error`, or 1 if there is none.

    A study's error is the mean of its observed error and 1 - confidence. This smooths the estimate, which is too coarse
    with a few dozen studies.
    """
    order = np.argsort(-confidence)
    cumulative_error = np.cumsum((weights * (is_wrong + 1 - confidence))[order] / 2) / np.cumsum(weights[order])
    acceptable = confidence[order][cumulative_error <= error]
    return max(_MIN_CONFIDENCE, float(acceptable.min())) if len(acceptable) else 1.0
