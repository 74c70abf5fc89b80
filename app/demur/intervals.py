"""Exact confidence bounds on a binomial proportion, without SciPy, which is too large for the service."""

import math
from functools import lru_cache
from itertools import count

_TOLERANCE = 1e-13
_MIN_DENOMINATOR = 1e-300
_MAX_SEARCH_STEPS = 200


@lru_cache(maxsize=4096)
def compute_lower_bound(successes: float, trials: float, confidence: float) -> float:
    """Return the one-sided Clopper-Pearson lower bound on `successes / trials`. The counts may be fractional."""
    if successes <= 0:
        return 0.0
    return _compute_beta_quantile(1 - confidence, successes, trials - successes + 1)


def compute_clopper_pearson_interval(successes: float, trials: float, confidence: float = 0.95) -> tuple[float, float]:
    """Return the two-sided Clopper-Pearson interval of `successes / trials`. The counts may be fractional."""
    one_sided = (1 + confidence) / 2
    lower = compute_lower_bound(successes, trials, one_sided)
    upper = 1 - compute_lower_bound(trials - successes, trials, one_sided)
    return lower, upper


def compute_beta_cdf(x: float, a: float, b: float) -> float:
    """Return the CDF of Beta(a, b) at `x`."""
    if not 0 < x < 1:
        return float(x >= 1)
    kernel = _compute_beta_kernel(x, a, b)
    if x < (a + 1) / (a + b + 2):
        return kernel * _evaluate_continued_fraction(x, a, b) / a
    return 1 - kernel * _evaluate_continued_fraction(1 - x, b, a) / b


def _compute_beta_kernel(x: float, a: float, b: float) -> float:
    """Return the density of Beta(a, b) at `x`, times x(1 - x)."""
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta)


def _compute_beta_quantile(probability: float, a: float, b: float) -> float:
    """Invert the CDF of Beta(a, b) by Newton's method, and bisect where a step leaves the bracket."""
    low = 0.0
    high = 1.0
    x = a / (a + b)
    for _ in range(_MAX_SEARCH_STEPS):
        kernel = _compute_beta_kernel(x, a, b)
        cdf = compute_beta_cdf(x, a, b)
        if cdf > probability:
            high = x
        else:
            low = x
        step = (cdf - probability) * x * (1 - x) / kernel if kernel else math.inf
        if min(abs(step), high - low) < _TOLERANCE:
            break
        x = x - step if low < x - step < high else (low + high) / 2
    return x


def _evaluate_continued_fraction(x: float, a: float, b: float) -> float:
    """Evaluate the continued fraction of the regularized incomplete beta function by Lentz's method."""
    value = 1.0
    numerator_ratio = 1.0
    denominator_ratio = 0.0
    for index in count(1):
        m, is_odd = divmod(index, 2)
        factor = -(a + m) * (a + b + m) if is_odd else m * (b - m)
        coefficient = factor * x / ((a + index - 1) * (a + index))
        denominator_ratio = 1 / ((1 + coefficient * denominator_ratio) or _MIN_DENOMINATOR)
        numerator_ratio = (1 + coefficient / numerator_ratio) or _MIN_DENOMINATOR
        value *= numerator_ratio * denominator_ratio
        if not abs(numerator_ratio * denominator_ratio - 1) > _TOLERANCE:  # also ends on NaN
            break
    return 1 / value
