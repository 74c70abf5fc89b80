"""Ridge logistic regression, for calibration, derived labels, the domain guard and screening."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from demur.tasks.gate import Floats

_MAX_ITERATIONS = 100
_MAX_STEP = 4  # the largest change of any sample's log odds in one iteration; a full Newton step can overshoot
_TOLERANCE = 1e-4  # in log odds


@dataclass(frozen=True)
class LinearModel:
    """Log odds as `features @ weights + bias`."""

    weights: Floats
    bias: float


def fit_logistic_regression(
    features: Floats,
    targets: Floats,
    mean: Floats,
    scale: Floats,
    penalty: float,
    sample_weights: Floats | None = None,
    *,
    offsets: Floats | None = None,
    bias_penalty: float = 0,
) -> LinearModel:
    """Return the model that minimises the summed cross-entropy plus `penalty / 2` times the squared weights.

    The penalty applies to the weights of `(features - mean) * scale`; the result takes unscaled features. `targets`
    are probabilities. `offsets` are added to each sample's log odds and are not part of the result, which is then a
    correction to them. `bias_penalty` applies to the log odds at `mean`.

    The solver is Newton's method: cross-validation fits thousands of small models, and scikit-learn's input
    validation takes ten times as long as these iterations.
    """
    if sample_weights is None:
        sample_weights = np.ones(len(targets))
    design = np.pad((features - mean) * scale, ((0, 0), (0, 1)), constant_values=1)
    penalties = np.append(np.full(len(mean), penalty), bias_penalty)
    parameters = np.zeros(len(mean) + 1)
    if offsets is None:
        offsets = np.zeros(len(targets))
        parameters[-1] = special.logit(sample_weights @ targets / sample_weights.sum())
    for _ in range(_MAX_ITERATIONS):
        probabilities = special.expit(offsets + design @ parameters)
        hessian = (design.T * (sample_weights * probabilities * (1 - probabilities))) @ design + np.diag(penalties)
        gradient = design.T @ (sample_weights * (probabilities - targets)) + penalties * parameters
        step = np.linalg.solve(hessian, gradient)
        largest_change = abs(design @ step).max()
        parameters -= step / max(1, largest_change / _MAX_STEP)
        if largest_change < _TOLERANCE:
            break
    weights = parameters[:-1] * scale
    return LinearModel(weights, float(parameters[-1] - weights @ mean))
