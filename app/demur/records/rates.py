"""Weighted rates, their confidence bounds and their verdicts. The service and the reports both compute them here."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from demur.intervals import compute_beta_cdf, compute_lower_bound
from demur.records.record import NOT_EXCLUDED, UNCERTAIN_TRUTH
from demur.records.tiers import Tier
from demur.records.weighting import Stratum, StratumWeights
from demur.schemas.results import ABSTAIN, Decision
from demur.tasks.serialization import Measure

# One-sided. It is this high because the alert tests the rates continuously, and for every finding.
ALERT_CONFIDENCE = 0.999
CONFIDENCE = 0.95  # two-sided for an interval, and one-sided for a verdict

_ANY_OTHER_TRUTH = "present"  # stands for a true case that equals no decision

TargetStatus = Literal["kept", "broken", "open", "not_validated"]
# Of a decision and a truth: True for an event, False for another case of the denominator, and None for the rest.
_CaseClassifier = Callable[[str, str], bool | None]


@dataclass(frozen=True)
class WeightedCases:
    """The labelled cases on one side of a rate. `max_weight` is the weight that one more such case could have."""

    count: float = 0
    total_weight: float = 0
    variance: float = 0  # of `total_weight`: the sum of the strata's Poisson variances
    max_weight: float = 1

    @classmethod
    def from_weights(cls, weights: Iterable[float], max_weight: float) -> WeightedCases:
        values = list(map(float, weights))
        return cls(len(values), sum(values), sum(value**2 for value in values), float(max_weight))

    def add_cases(self, count: float, weight: float) -> WeightedCases:
        """Return a copy with `count` more cases of `weight`."""
        total_weight = self.total_weight + count * weight
        return WeightedCases(self.count + count, total_weight, self.variance + count * weight**2, self.max_weight)

    @property
    def effective_count(self) -> float:
        """Kish's effective sample size."""
        return self.total_weight**2 / self.variance

    @property
    def effective_weight(self) -> float:
        return self.variance / self.total_weight


@dataclass(frozen=True)
class Rate:
    """The weighted fraction of `events` among `events` and `non_events`.

    Each side's total is taken as a gamma variable with its mean and variance, and a bound adds one case of
    `max_weight` to the opposite side. This is the F interval for a ratio of weighted Poisson sums. It holds where a
    heavy stratum has shown no event yet, and equals the Clopper-Pearson interval where all weights are equal.
    """

    events: WeightedCases
    non_events: WeightedCases
    is_known: bool = True  # False if too few outcomes support it

    @property
    def case_count(self) -> float:
        """The labelled cases in the denominator, unweighted."""
        return self.events.count + self.non_events.count

    @property
    def value(self) -> float:
        """The estimate. It is 0 if `case_count` is."""
        return self.events.total_weight and 1 / (1 + self.non_events.total_weight / self.events.total_weight)

    def compute_lower_bound(self, confidence: float) -> float:
        if not self.events.count:
            return 0
        successes, failures, odds_ratio = self._get_beta_parameters()
        bound = compute_lower_bound(successes, successes + failures - 1, confidence)
        return bound * odds_ratio / (bound * odds_ratio + 1 - bound)

    def compute_interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        one_sided = (1 + confidence) / 2
        return self.compute_lower_bound(one_sided), 1 - self._invert().compute_lower_bound(one_sided)

    def compute_p_value(self, max_rate: float) -> float:
        """Return the one-sided p-value of the hypothesis that the true rate is at most `max_rate`."""
        if not self.events.count:
            return 1
        successes, failures, odds_ratio = self._get_beta_parameters()
        return compute_beta_cdf(max_rate / (max_rate + (1 - max_rate) * odds_ratio), successes, failures)

    def check_target(self, max_rate: float) -> TargetStatus:
        """Return whether the rate is above `max_rate` beyond chance (`broken`), below it (`kept`), or neither."""
        if not self.is_known:
            return "not_validated"
        if self.compute_p_value(max_rate) < 1 - CONFIDENCE:
            return "broken"
        return "kept" if self._invert().compute_p_value(1 - max_rate) < 1 - CONFIDENCE else "open"

    def _invert(self) -> Rate:
        return Rate(self.non_events, self.events)

    def _get_beta_parameters(self) -> tuple[float, float, float]:
        """Return the two parameters of the lower bound's beta distribution, and the factor that weights its odds."""
        padded = self.non_events.add_cases(1, self.non_events.max_weight)
        odds_ratio = self.events.effective_weight / padded.effective_weight
        return self.events.effective_count, padded.effective_count, odds_ratio


def is_ruled_in(decision: str, negative_decision: str | None) -> bool:
    """Return whether `decision` says that the finding is present."""
    return decision not in (negative_decision, ABSTAIN, NOT_EXCLUDED)


class RateEstimator:
    """Estimates the rates of one finding of one model."""

    def __init__(self, counts: Mapping[tuple[Tier, str, str], int], negative_decision: str | None) -> None:
        """`counts` is keyed by tier, decision and truth. `negative_decision` is None for a rule-in-only finding."""
        sizes = Counter[Stratum]()
        outcome_counts = Counter[Stratum]()
        self._definite_counts: list[tuple[Stratum, str, int]] = []
        for (tier, decision, truth), count in counts.items():
            stratum = Stratum(tier, decision)
            sizes[stratum] += count
            outcome_counts[stratum] += count if truth else 0
            if count and truth not in ("", UNCERTAIN_TRUTH):
                self._definite_counts.append((stratum, truth, count))
        self.weights = StratumWeights(sizes, outcome_counts)
        self._negative_decision = negative_decision
        self._absent_truth = negative_decision or Decision.NEGATIVE

    def estimate_rates(self) -> dict[Measure, Rate]:
        """Return each rate of the finding. An abstention on a true case is neither detected nor missed."""
        negative = self._negative_decision
        absent = self._absent_truth

        classifiers: dict[Measure, _CaseClassifier] = {
            "ppv": lambda decision, truth: truth != absent if is_ruled_in(decision, negative) else None,
            "sensitivity": lambda decision, truth: is_ruled_in(decision, negative) if truth != absent else None,
        }
        if negative:
            classifiers["false_negative_rate"] = lambda decision, truth: (
                decision == negative if truth != absent else None
            )
            classifiers["error"] = lambda decision, truth: decision != truth if decision != ABSTAIN else None
        # With few negatives checked, no miss may have been observed, and a sensitivity of 100% would mislead.
        has_only_ppv = self.weights.has_too_few_outcomes(negative or NOT_EXCLUDED)
        rates = {measure: self._estimate_rate(classify) for measure, classify in classifiers.items()}
        return {
            measure: replace(rate, is_known=False) if has_only_ppv and measure != "ppv" else rate
            for measure, rate in rates.items()
        }

    def _estimate_rate(self, classify: _CaseClassifier) -> Rate:
        def list_possible_classes(decision: str) -> set[bool | None]:
            return {classify(decision, truth) for truth in (self._absent_truth, decision, _ANY_OTHER_TRUTH)}

        def make_empty_side(is_event: bool) -> WeightedCases:
            max_weight = self.weights.get_max_weight(lambda decision: is_event in list_possible_classes(decision))
            return WeightedCases(max_weight=max_weight)

        sides = {is_event: make_empty_side(is_event) for is_event in (True, False)}
        for stratum, truth, count in self._definite_counts:
            if (case_class := classify(stratum.decision, truth)) is not None:
                sides[case_class] = sides[case_class].add_cases(count, self.weights.get_weight(stratum))
        # Verdicts that no outcome represents count as non-events where they could be, so that the lower bound, and
        # with it the alert, stays valid while the rate is unknown.
        for stratum, size in self.weights.unrepresented_sizes.items():
            if False in list_possible_classes(stratum.decision):
                sides[False] = replace(sides[False].add_cases(size, 1), count=sides[False].count)
        is_sparse = self.weights.has_sparse_tier(lambda decision: list_possible_classes(decision) != {None})
        return Rate(sides[True], sides[False], is_known=not is_sparse)
