"""Simulated trials, labelled in the worklist's order. `python -m tests.records.simulation` prints the metrics."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from demur.records.rates import ALERT_CONFIDENCE, RateEstimator
from demur.records.tiers import Tier

TRIAL_COUNT = 200
SAMPLE_FRACTION = 0.1
THRESHOLD = 2.2  # the toy model's: a logit is negative below its negation, and positive from it


@dataclass(frozen=True)
class SimulatedTrial:
    """Each array has a row for each study, oldest first, and a column for each finding. The last finding is urgent."""

    logits: np.ndarray
    is_present: np.ndarray

    @property
    def decisions(self):
        return np.select([self.logits < -THRESHOLD, self.logits >= THRESHOLD], ["negative", "positive"], "abstain")

    def get_false_negative_rate(self, column):
        return (self.decisions[self.is_present[:, column], column] == "negative").mean()

    def assign_tiers(self, is_sampled):
        is_positive = self.decisions == "positive"
        conditions = [
            is_positive[:, -1],
            is_positive.any(axis=1),
            (self.decisions == "abstain").any(axis=1),
            is_sampled,
        ]
        return np.select(conditions, ["urgent", "high", "abstained", "sampled"], "negative")


def simulate_trial(rng, study_count, finding_count=3):
    """Return a trial in which findings occur together, so that most misses lie in abnormal or abstained studies."""
    shape = (study_count, finding_count)
    is_ill = rng.random((study_count, 1)) < 0.3
    is_present = rng.random(shape) < np.where(is_ill, 0.45, 0.02)
    logits = np.where(is_present, rng.normal(1.5, 2.8, shape), rng.normal(np.where(is_ill, -3, -4.5), 1.4, shape))
    # Half-integers are exact in the toy's pixels, and lie clear of its thresholds.
    return SimulatedTrial((2 * logits).round().clip(-15, 15) / 2, is_present)


def sort_worklist(tiers):
    """Return the studies' indices in the documented order."""
    positions = {"urgent": 0, "high": 1, "abstained": 2, "sampled": 2, "negative": 3}
    return sorted(range(len(tiers)), key=lambda index: (positions[tiers[index]], -index))


def estimate_rates(trial, tiers, labelled_indices, column):
    truths = np.full(len(tiers), "", object)
    truths[labelled_indices] = np.where(trial.is_present[labelled_indices, column], "positive", "negative")
    counts = Counter(zip(map(Tier, tiers), trial.decisions[:, column].tolist(), truths, strict=True))
    return RateEstimator(counts, "negative").estimate_rates()


def run_trials(study_count, seed=0, target_factor=1):
    """Return the metrics of `TRIAL_COUNT` trials, each stopped at a uniformly random position of its worklist.

    The model's target is `target_factor` times its true false-negative rate, so at 1 it only just keeps its promise.
    """
    rng = np.random.default_rng(seed)
    true_rate = simulate_trial(rng, 400_000).get_false_negative_rate(0)
    errors = []
    covered = []
    statuses = Counter()
    alert_count = 0
    for _ in range(TRIAL_COUNT):
        trial = simulate_trial(rng, study_count)
        tiers = trial.assign_tiers(rng.random(study_count) < SAMPLE_FRACTION)
        labelled_indices = sort_worklist(tiers)[: rng.integers(1, study_count + 1)]
        rate = estimate_rates(trial, tiers, labelled_indices, 0)["false_negative_rate"]
        statuses[rate.check_target(target_factor * true_rate)] += 1
        alert_count += rate.compute_lower_bound(ALERT_CONFIDENCE) > target_factor * true_rate
        if rate.is_known:
            low, high = rate.compute_interval()
            errors.append(rate.value - trial.get_false_negative_rate(0))
            covered.append(low <= true_rate <= high)
    return {
        "true_rate": true_rate,
        "known": len(errors),
        "bias": np.mean(errors),
        "bias_standard_error": np.std(errors, ddof=1) / len(errors) ** 0.5,
        "coverage": np.mean(covered),
        "broken": statuses["broken"] / len(errors),
        "alerts": alert_count,
    }


if __name__ == "__main__":
    for count in (300, 1000, 5000):
        print(f"{count} studies:", ", ".join(f"{name} {value:.4g}" for name, value in run_trials(count).items()))
