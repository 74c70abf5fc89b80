"""The worklist's tiers. They order the worklist, and so determine which studies get an outcome."""

from enum import StrEnum

from demur.schemas.results import Priority


class Tier(StrEnum):
    """A study's part of the worklist, from first to last."""

    URGENT = "urgent"
    HIGH = "high"
    ABSTAINED = "abstained"
    SAMPLED = "sampled"  # a negative study in the random sample
    NEGATIVE = "negative"

    @property
    def rank(self) -> int:
        """The worklist's sort key, highest first. The random sample is mixed into the abstained studies."""
        return _RANKS[self]

    @property
    def priority(self) -> Priority:
        return Priority(self) if self in Priority else Priority.ROUTINE


_RANKS = {Tier.URGENT: 3, Tier.HIGH: 2, Tier.ABSTAINED: 1, Tier.SAMPLED: 1, Tier.NEGATIVE: 0}
