"""Metrics shared by both tasks. A metric without cases is NaN."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from pydantic import JsonValue
from scipy import stats

from demur.intervals import compute_clopper_pearson_interval
from demur.tasks.gate import Floats

Mask = NDArray[np.bool_]
MetricValues = dict[str, float]

ECE_BINS = 10
_RESAMPLES = 500
_MIN_BOOTSTRAP_COUNT = 10  # with fewer successes or failures, a bootstrap interval is too narrow
_SIGNIFICANCE_LEVEL = 0.01  # of the rank test


class Proportion(float):
    """A value from 0 to 1 that carries its effective number of cases."""

    cases: int

    @classmethod
    def from_value(cls, value: float, cases: int) -> Proportion:
        proportion = cls(value)
        proportion.cases = cases
        return proportion


class BinomialProportion(Proportion):
    """A proportion that is the fraction of successes among its cases."""


def compute_fraction(hits: ArrayLike, weights: Floats | None = None, among: Mask | None = None) -> float:
    """Return the weighted mean of `hits` over the mask `among`.

    Its effective number of cases is the total weight divided by the largest weight.
    """
    values = np.asarray(hits)
    weights = np.ones(values.shape) if weights is None else weights
    counted = (weights if among is None else weights * among).ravel()
    total = float(counted.sum())
    mean = compute_ratio(float(counted @ values.ravel()), total)
    return (
        BinomialProportion.from_value(mean, int(total / weights.max(initial=1) + 1e-9))
        if values.dtype == bool
        else mean
    )


def compute_nan_mean(values: Sequence[float]) -> float:
    """Return the mean, ignoring NaN. A mean of proportions gets the smallest of their case counts."""
    known = [value for value in values if not np.isnan(value)]
    cases = [value.cases for value in known if isinstance(value, Proportion)]
    return Proportion.from_value(compute_fraction(known), min(cases)) if cases else compute_fraction(known)


def compute_ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else np.nan


def compute_auc(scores: Floats, truth: Mask, weights: Floats | None = None) -> float:
    """Return the area under the ROC curve, in its Mann-Whitney form."""
    weights = np.ones(len(truth)) if weights is None else weights
    ranks = np.unique(scores, return_inverse=True)[1]
    positive_weights = np.bincount(ranks, weights * truth)
    negative_weights = np.bincount(ranks, weights * ~truth)
    pairs_in_order = float(positive_weights @ (negative_weights.cumsum() - negative_weights / 2))
    positives = int(truth.sum())
    return Proportion.from_value(
        compute_ratio(pairs_in_order, positive_weights.sum() * negative_weights.sum()),
        min(positives, len(truth) - positives),
    )


def is_better_than_chance(scores: Floats, truth: ArrayLike, patients: ArrayLike) -> bool:
    """Return whether `scores` increase with `truth`, by a one-sided rank test on the means per patient and class."""
    cases = pd.DataFrame({"score": scores, "truth": truth, "patient": patients})
    means = cases.groupby(["patient", "truth"], as_index=False)["score"].mean()
    if means["truth"].nunique() < 2 or means["score"].nunique() < 2:
        return False
    test = stats.kendalltau(means["score"], means["truth"], alternative="greater", method="asymptotic")
    return bool(test.pvalue < _SIGNIFICANCE_LEVEL)


def compute_reliability_curve(
    probabilities: Floats, truth: Mask, weights: Floats | None = None
) -> tuple[Floats, Floats, Floats]:
    """Return the mean probability, observed frequency and weight of each non-empty bin, of ten equal bins."""
    weights = np.ones(len(truth)) if weights is None else weights
    bins = np.minimum((probabilities * ECE_BINS).astype(int), ECE_BINS - 1)
    counts, predicted, observed = (np.bincount(bins, weights * values) for values in (1, probabilities, truth))
    used = counts > 0
    return predicted[used] / counts[used], observed[used] / counts[used], counts[used].astype(np.float64)


def compute_ece(probabilities: Floats, truth: Mask, weights: Floats | None = None) -> float:
    """Return the expected calibration error."""
    predicted, observed, counts = compute_reliability_curve(probabilities, truth, weights)
    return compute_ratio(float(abs(predicted - observed) @ counts), counts.sum())


def compute_risk_coverage(confidence: Floats, is_correct: Mask, weights: Floats) -> tuple[Floats, Floats]:
    """Return the coverage and the error rate among the most confident k cases, for each k."""
    order = np.argsort(-confidence, kind="stable")
    counts = np.cumsum(weights[order])
    return counts / max(weights.sum(), 1), np.cumsum((weights * ~is_correct)[order]) / counts


def bootstrap_intervals(
    compute_metrics: Callable[[NDArray[np.intp]], MetricValues], patients: ArrayLike
) -> dict[str, JsonValue]:
    """Return the metrics of all rows, each with a 95% interval from a bootstrap over patients."""
    codes = pd.factorize(np.asarray(patients))[0]
    rows = np.arange(len(codes))
    count = codes.max(initial=0) + 1
    rng = np.random.default_rng(0)
    resampled = pd.DataFrame(
        compute_metrics(rows.repeat(np.bincount(rng.integers(count, size=count), minlength=count)[codes]))
        for _ in range(_RESAMPLES)
    )
    metrics: dict[str, JsonValue] = {}
    for name, value in compute_metrics(rows).items():
        low, high = resampled[name].quantile([0.025, 0.975])
        if not high - low > 1e-4:  # every resample agrees, as when none of ten cases is missed
            low, high = _compute_exact_bounds(value, int(count))
        elif isinstance(value, BinomialProportion) and min(value, 1 - value) * value.cases < _MIN_BOOTSTRAP_COUNT:
            exact = _compute_exact_bounds(value, int(count))
            low = np.fmin(low, exact[0])
            high = np.fmax(high, exact[1])
        # Resampling inflates a metric such as the ECE, which would then lie outside its own interval.
        metrics[name] = round_metrics({"value": value, "low": np.minimum(low, value), "high": np.maximum(high, value)})
    return metrics


def compute_exact_interval(value: float, patients: int) -> dict[str, JsonValue]:
    """Return `value` with its Clopper-Pearson interval."""
    low, high = _compute_exact_bounds(value, patients)
    return round_metrics({"value": value, "low": low, "high": high})


def _compute_exact_bounds(value: float, patients: int) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval, or NaN if `value` is not a `Proportion`."""
    if not isinstance(value, Proportion) or np.isnan(value) or not (cases := min(value.cases, patients)):
        return np.nan, np.nan
    return compute_clopper_pearson_interval(round(value * cases, 9), cases)


def round_metrics(metrics: Mapping[str, float]) -> dict[str, JsonValue]:
    """Round to four decimals for JSON, with None in place of NaN."""
    return {name: round(float(value), 4) if np.isfinite(value) else None for name, value in metrics.items()}
