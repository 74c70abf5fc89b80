"""The Clopper-Pearson bounds, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from demur.intervals import compute_clopper_pearson_interval, compute_lower_bound


def test_bounds_equal_the_beta_quantiles_for_fractional_counts():
    rng = np.random.default_rng(0)
    for trials in 10 ** rng.uniform(0, 6, 200):
        successes = trials * rng.uniform() ** 3
        expected = stats.beta.ppf(0.001, successes, trials - successes + 1)
        assert compute_lower_bound(successes, trials, 0.999) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (1, 1), (0, 40), (3, 40), (40, 40), (500, 100_000)])
def test_interval_equals_the_exact_binomial_interval(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(0.95, "exact")
    assert compute_clopper_pearson_interval(successes, trials) == pytest.approx(tuple(expected), abs=1e-9)
