"""Weights that correct for verification bias: readers check some studies far more often than others.

A verdict's chance of an outcome depends on its study's worklist tier and on its own decision. So each pair of them is
a stratum, and a case is weighted by its stratum's size over its number of outcomes. This is valid because the order
within a tier is by time, which is independent of the scores.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from demur.records.tiers import Tier

MIN_OUTCOMES = 30  # in a tier or a decision, for them to represent its verdicts without an outcome
# A stratum has no outcome by chance only if its tier's sampling fraction predicts fewer outcomes than this.
_MAX_EXPECTED_OUTCOMES = 5


class Stratum(NamedTuple):
    tier: Tier
    decision: str


class StratumWeights:
    """The weights of the verdicts of one finding of one model.

    `too_few_tiers` lists the tiers whose outcomes cannot represent them; `Tier.NEGATIVE` includes the sample.
    `unrepresented_sizes` counts by stratum the verdicts that no outcome represents.
    """

    def __init__(self, sizes: Mapping[Stratum, int], outcome_counts: Mapping[Stratum, int]) -> None:
        """`sizes` counts all verdicts, and `outcome_counts` those that have an outcome."""
        self._sizes = +Counter(sizes)
        self._outcome_counts = +Counter(outcome_counts)
        self._weights: dict[Stratum, float] = {}
        self.unrepresented_sizes = Counter[Stratum]()
        pooled_sizes = _pool_negatives(self._sizes)
        pooled_outcome_counts = _pool_negatives(self._outcome_counts)
        sparse_tiers = _find_sparse_tiers(pooled_sizes, pooled_outcome_counts)

        represented_sizes = Counter[Stratum]()
        for stratum, size in pooled_sizes.items():
            if pooled_outcome_counts[stratum]:
                represented_sizes[stratum] += size
            elif stratum.tier not in sparse_tiers and (donor := _find_donor(stratum, pooled_outcome_counts)):
                represented_sizes[donor] += size
            else:
                self.unrepresented_sizes[stratum] = size
        for stratum, size in represented_sizes.items():
            self._assign_weights(stratum, size, pooled_outcome_counts[stratum])
        sparse_tiers |= {stratum.tier for stratum in self.unrepresented_sizes}
        self.too_few_tiers = [tier for tier in Tier if tier in sparse_tiers]
        self._sparse_decisions = {stratum.decision for stratum in pooled_sizes if stratum.tier in sparse_tiers}

    def get_weight(self, stratum: Stratum) -> float:
        """Return how many verdicts each one with an outcome in `stratum` represents."""
        return self._weights[stratum]

    def get_max_weight(self, has_decision: Callable[[str], bool]) -> float:
        """Return the largest weight among the decisions that satisfy `has_decision`, or 1 if none has an outcome."""
        return max((weight for stratum, weight in self._weights.items() if has_decision(stratum.decision)), default=1)

    def count_verdicts(self, decision: str) -> int:
        return sum(size for stratum, size in self._sizes.items() if stratum.decision == decision)

    def count_outcomes(self, decision: str) -> int:
        return sum(count for stratum, count in self._outcome_counts.items() if stratum.decision == decision)

    def has_too_few_outcomes(self, decision: str) -> bool:
        """Return whether fewer than `MIN_OUTCOMES` verdicts with `decision`, and not all, have an outcome."""
        return self.count_outcomes(decision) < min(MIN_OUTCOMES, self.count_verdicts(decision))

    def has_sparse_tier(self, has_decision: Callable[[str], bool]) -> bool:
        """Return whether one of `too_few_tiers` holds a decision that satisfies `has_decision`."""
        return any(map(has_decision, self._sparse_decisions))

    def _assign_weights(self, stratum: Stratum, size: int, outcome_count: int) -> None:
        """Distribute `size` verdicts over the outcomes of the pooled `stratum`."""
        self._weights[stratum] = size / outcome_count
        if stratum.tier is not Tier.NEGATIVE:
            return
        sample = stratum._replace(tier=Tier.SAMPLED)
        self._weights[sample] = size / outcome_count
        sample_count = self._outcome_counts[sample]
        other_count = self._outcome_counts[stratum]
        # A negative that was checked outside the sample may be one that somebody doubted. So where readers follow the
        # sample, at twice the rate of the other negatives or more, such a case represents only itself.
        is_sample_preferred = sample_count * self._sizes[stratum] >= 2 * other_count * self._sizes[sample]
        if sample_count >= MIN_OUTCOMES and is_sample_preferred:
            self._weights[sample] = (size - other_count) / sample_count
            self._weights[stratum] = 1


def _pool_negatives(counts: Counter[Stratum]) -> Counter[Stratum]:
    """Return `counts` with the sampled negatives added to the others, since they represent those."""
    pooled = Counter[Stratum]()
    for stratum, count in counts.items():
        pooled[stratum._replace(tier=Tier.NEGATIVE) if stratum.tier == Tier.SAMPLED else stratum] += count
    return pooled


def _find_sparse_tiers(sizes: Counter[Stratum], outcome_counts: Counter[Stratum]) -> set[Tier]:
    """Return the tiers with fewer than `MIN_OUTCOMES` outcomes and under half, or with a decision that readers skip."""
    sparse_tiers = set()
    for tier in Tier:
        strata = [stratum for stratum in sizes if stratum.tier == tier]
        size = sum(sizes[stratum] for stratum in strata)
        outcome_count = sum(outcome_counts[stratum] for stratum in strata)
        has_skipped_decision = any(
            not outcome_counts[stratum] and sizes[stratum] * outcome_count / size >= _MAX_EXPECTED_OUTCOMES
            for stratum in strata
        )
        if outcome_count < min(MIN_OUTCOMES, size / 2) or has_skipped_decision:
            sparse_tiers.add(tier)
    return sparse_tiers


def _find_donor(stratum: Stratum, outcome_counts: Counter[Stratum]) -> Stratum | None:
    """Return the stratum that represents the small `stratum`: its decision, in the nearest tier with an outcome."""
    candidates = sorted(candidate for candidate in outcome_counts if candidate.decision == stratum.decision)
    return min(candidates, key=lambda candidate: abs(candidate.tier.rank - stratum.tier.rank), default=None)
