"""The metrics of Pseudo-D's Table 1. Each is computed per true grade and then averaged."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.tasks.gate import Floats
from demur_training.evaluation.metrics import (
    Mask,
    MetricValues,
    compute_ece,
    compute_fraction,
    compute_nan_mean,
)

Grades = NDArray[np.int64]

_COVERAGES = np.linspace(0.5, 1, 51)
_DRAW_COUNT = 200


def compute_balanced_mean(values: NDArray[Any], true_grades: Grades, weights: Floats | None = None) -> float:
    """Return the mean over the true grades of the weighted mean of `values` within each grade."""
    return compute_nan_mean(
        [compute_fraction(values, weights, true_grades == grade) for grade in np.unique(true_grades)]
    )


def compute_balanced_ece(confidence: Floats, is_correct: Mask, true_grades: Grades) -> float:
    """Return the expected calibration error (ECE) per true grade, averaged over the grades."""
    return compute_nan_mean(
        [
            compute_ece(confidence[true_grades == grade], is_correct[true_grades == grade])
            for grade in np.unique(true_grades)
        ]
    )


def compute_ideal_ece(probabilities: Floats) -> float:
    """Return the balanced ECE of perfectly calibrated predictions, using grades sampled from `probabilities`.

    It is above zero: confidence and accuracy need not agree within one true grade, and the bins are small.
    """
    confidence = probabilities.max(axis=1)
    predictions = probabilities.argmax(axis=1)
    rng = np.random.default_rng(0)
    sampled_grades = (rng.multinomial(1, probabilities).argmax(axis=1) for _ in range(_DRAW_COUNT))
    return float(
        np.mean(
            [
                compute_balanced_ece(confidence, predictions == true_grades, true_grades)
                for true_grades in sampled_grades
            ]
        )
    )


def compute_aurc(confidence: Floats, is_correct: Mask, true_grades: Grades) -> float:
    """Eq. 7 to 9, divided by the summed coverage. As printed, Eq. 9 cannot exceed 0.75, but Table 1 does."""
    order = np.argsort(-confidence, kind="stable")
    covered = (order[: int(np.ceil(round(coverage * len(order), 6)))] for coverage in _COVERAGES)
    return float(
        np.average([compute_balanced_mean(is_correct[rows], true_grades[rows]) for rows in covered], weights=_COVERAGES)
    )


def compute_grading_metrics(probabilities: Floats, true_grades: Grades) -> MetricValues:
    """Return the balanced metrics of Table 1, and `pooled_ece`: the standard ECE over all grades together."""
    confidence = probabilities.max(axis=1)
    errors = abs(probabilities.argmax(axis=1) - true_grades)
    return {
        "mae": compute_balanced_mean(errors, true_grades),
        "accuracy": compute_balanced_mean(errors == 0, true_grades),
        "ece": compute_balanced_ece(confidence, errors == 0, true_grades),
        "aurc": compute_aurc(confidence, errors == 0, true_grades),
        "pooled_ece": compute_ece(confidence, errors == 0),
    }
