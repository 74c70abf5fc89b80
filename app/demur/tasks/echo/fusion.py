"""Fuses clip probabilities, as (clips, grades), into a study's grade. Grade 0 is normal and the last is the worst."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from demur.schemas.model_card import EchoCalibration, MonotoneCalibrator, MultinomialCalibrator
from demur.schemas.results import Reason
from demur.tasks.gate import Floats, compute_sigmoid

UNCALIBRATED_CONFIDENCE = 0.8  # `min_confidence` for a published model with no calibration
_SEVERE_WORST_CASE_THRESHOLD = 0.7
_SEVERE_CLIP_THRESHOLD = 0.8
_PROBABILITY_FLOOR = 0.01  # keeps logarithms finite, and bounds the influence of one extreme clip


@dataclass(frozen=True)
class FusedGrade:
    probabilities: Floats
    worst_case: Floats
    abstention: Reason | None

    @property
    def grade(self) -> int:
        return int(self.probabilities.argmax())


def compute_softmax(logits: ArrayLike) -> Floats:
    """Return the softmax over the last axis, in float64."""
    values = np.asarray(logits, dtype=np.float64)
    return np.asarray(np.exp(values - np.logaddexp.reduce(values, axis=-1, keepdims=True)))


def compute_worst_case(clips: Floats) -> Floats:
    """Pseudo-D, Section 4.2: return the mean over the clips classified as abnormal, or over all if there is none."""
    abnormal = clips.argmax(axis=1) > 0
    return np.asarray((clips[abnormal] if abnormal.any() else clips).mean(axis=0))


def compute_study_features(clips: Floats) -> Floats:
    """Return the calibrator's features, as (grades - 1, 3).

    For each grade g > 0 they are the maximum log odds of P(grade >= g), the log odds of its mean, and its mean log
    odds. None decreases when a clip gets worse, or when a clip is added that is at least as bad as all others.
    """

    def compute_log_odds(probabilities: Floats) -> Floats:
        return np.log((probabilities + _PROBABILITY_FLOOR) / (1 - probabilities + _PROBABILITY_FLOOR))

    tail_probabilities = np.cumsum(clips[:, :0:-1], axis=1)[:, ::-1]
    clip_log_odds = compute_log_odds(tail_probabilities)
    return np.stack(
        [clip_log_odds.max(axis=0), compute_log_odds(tail_probabilities.mean(axis=0)), clip_log_odds.mean(axis=0)],
        axis=1,
    )


def _apply_monotone_calibrator(clips: Floats, clip_count: int, calibrator: MonotoneCalibrator) -> Floats:
    """Return the study's grade probabilities under an ordinal model.

    `clip_count` only scales the log odds, so the median grade is monotone in the features. A grade with a probability
    over 0.5 is the median.
    """
    log_odds = (compute_study_features(clips) * calibrator.weights).sum(axis=1) + calibrator.bias
    tail_probabilities = np.minimum.accumulate(compute_sigmoid(log_odds * clip_count**calibrator.sharpening))
    return np.asarray(np.r_[1, tail_probabilities] - np.r_[tail_probabilities, 0])


def _apply_multinomial_calibrator(clips: Floats, clip_count: int, calibrator: MultinomialCalibrator) -> Floats:
    """Return the study's grade probabilities under a multinomial logistic model.

    Its features are the worst case, the mean, the fraction of abnormal clips, and the last two times log `clip_count`.
    """
    abnormal_fraction = np.mean(clips.argmax(axis=1) > 0)
    mean = clips.mean(axis=0)
    log_count = np.log(clip_count)
    features = [
        *np.log(np.concatenate([compute_worst_case(clips), mean]) + _PROBABILITY_FLOOR),
        abnormal_fraction,
        log_count,
        abnormal_fraction * log_count,
    ]
    return compute_softmax(np.array(calibrator.weights) @ [*features, *mean * log_count] + calibrator.bias)


def fuse_calibrated(clips: Floats, calibration: EchoCalibration, severe_from: int = -1) -> FusedGrade:
    """Fuse `clips` with the calibrator of `calibration`. Grades from the index `severe_from` on count as severe."""
    clips = _sort_clips(clips)
    calibrator = calibration.calibrator
    clip_count = int(np.clip(len(clips), *calibration.clip_range))
    if isinstance(calibrator, MonotoneCalibrator):
        probabilities = _apply_monotone_calibrator(clips, clip_count, calibrator)
    else:
        probabilities = _apply_multinomial_calibrator(clips, clip_count, calibrator)
    return _build_grading(clips, probabilities, calibration.min_confidence, severe_from)


def fuse_by_mean(views: Sequence[Floats], severe_from: int = -1) -> FusedGrade:
    """Fuse as the published models do: the mean over each view's clips, then over the views."""
    means = _sort_clips(np.array([_sort_clips(clips).mean(axis=0) for clips in views]))
    return _build_grading(_sort_clips(np.concatenate(views)), means.mean(axis=0), UNCALIBRATED_CONFIDENCE, severe_from)


def _sort_clips(clips: Floats) -> Floats:
    """Return `clips` in a canonical order, so that rounding does not depend on the upload order."""
    return clips[np.lexsort(clips.T)]


def _build_grading(clips: Floats, probabilities: Floats, min_confidence: float, severe_from: int) -> FusedGrade:
    """Return the grading, which abstains below `min_confidence`, or if it is normal despite a severe clip."""
    worst = compute_worst_case(clips)
    max_severe_probability = clips[:, severe_from:].sum(axis=1).max()
    has_severe_clip = (
        max_severe_probability >= _SEVERE_CLIP_THRESHOLD or worst[severe_from:].sum() >= _SEVERE_WORST_CASE_THRESHOLD
    )
    if probabilities.argmax() == 0 and has_severe_clip:
        return FusedGrade(probabilities, worst, Reason.CONFLICTING_CLIPS)
    is_confident = probabilities.max() >= min_confidence and min_confidence < 1
    return FusedGrade(probabilities, worst, None if is_confident else Reason.LOW_CONFIDENCE)
