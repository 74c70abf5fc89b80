"""The live error rates of the served models, cached so that a metrics scrape never waits for the store."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, Field

from demur.errors import StoreError
from demur.records.findings import list_answered_findings
from demur.records.rates import ALERT_CONFIDENCE, Rate, RateEstimator, TargetStatus
from demur.records.record import NOT_EXCLUDED
from demur.records.store import Store
from demur.records.tallies import VerdictCount
from demur.records.tiers import Tier
from demur.schemas.results import TRIAGE, Decision, TriageDecision
from demur.tasks.aggregation import AnyTask
from demur.tasks.serialization import Measure, get_error_rate_targets

WINDOW_DAYS = 90
MAX_SNAPSHOT_AGE_S = 15


class RateEstimate(BaseModel):
    value: float | None = Field(description="Weighted. Null where too few outcomes, or no cases, support it.")
    interval: tuple[float, float] | None = Field(description="With 95% confidence.")
    cases: int = Field(description="The labelled cases in the denominator, unweighted.")
    events: int = Field(description="Those of `cases` in the numerator.")

    @classmethod
    def from_rate(cls, rate: Rate) -> RateEstimate:
        has_value = rate.is_known and rate.case_count > 0
        return cls(
            value=rate.value if has_value else None,
            interval=rate.compute_interval() if has_value else None,
            cases=int(rate.case_count),
            events=int(rate.events.count),
        )


class FindingRates(BaseModel):
    model: str
    version: str
    finding: str
    verdicts: dict[str, int] = Field(description="By decision.")
    outcomes: dict[str, int] = Field(description="By decision, the verdicts that have an outcome.")
    too_few_outcomes: list[str] = Field(description="The decisions whose outcomes cannot represent their verdicts.")
    too_few_tiers: list[Tier] = Field(description="The worklist tiers whose outcomes cannot represent them.")
    true_cases: int = Field(description="The outcomes in which the finding is present.")
    estimates: dict[Measure, RateEstimate]
    rates: dict[Measure, float] = Field(description="Weighted. A rate that rests on too few outcomes is omitted.")
    at_least: dict[Measure, float] = Field(description="Lower bounds, with 99.9% confidence.")
    promised: dict[Measure, float] = Field(description="The upper limits that the model card states.")
    promise_is: TargetStatus | None = Field(description="The verdict on `promised`, as a report gives it.")


@dataclass(frozen=True)
class RatesSnapshot:
    verdict_counts: list[VerdictCount]  # of every model version
    findings: list[FindingRates]  # of the served versions
    pending_erasure_count: int
    monotonic_time_s: float


class RatesCache:
    def __init__(self, store: Store, tasks: Sequence[AnyTask]) -> None:
        self._store = store
        self._tasks = tasks
        self._snapshot = self._read_snapshot()

    def get_snapshot(self) -> RatesSnapshot | None:
        """Return the latest snapshot, or None if the store has not answered for `MAX_SNAPSHOT_AGE_S`."""
        snapshot = self._snapshot
        return snapshot if time.monotonic() - snapshot.monotonic_time_s <= MAX_SNAPSHOT_AGE_S else None

    def refresh(self) -> RatesSnapshot:
        """Read and return a new snapshot. Of concurrent refreshes, the one that began last is kept."""
        self._snapshot = max(self._read_snapshot(), self._snapshot, key=lambda snapshot: snapshot.monotonic_time_s)
        return self._snapshot

    def try_refresh(self) -> None:
        """Call `refresh`, and ignore a `StoreError`: `get_snapshot` reports it once the snapshot is stale."""
        with suppress(StoreError):
            self.refresh()

    def _read_snapshot(self) -> RatesSnapshot:
        start_time_s = time.monotonic()
        counts = self._store.read_verdict_counts(WINDOW_DAYS)
        findings = [rates for task in self._tasks for rates in compute_finding_rates(task, counts)]
        pending_targets = {entry.target for entry in self._store.eraser.list_pending()}
        return RatesSnapshot(counts, findings, len(pending_targets), start_time_s)


def compute_finding_rates(task: AnyTask, verdict_counts: list[VerdictCount]) -> Iterator[FindingRates]:
    """Yield the rates of each finding of `task`, from the counts of its model version."""
    counts_by_finding = defaultdict[str, dict[tuple[Tier, str, str], int]](dict)
    for entry in verdict_counts:
        if entry.version == task.version:
            counts_by_finding[entry.finding][Tier(entry.tier), entry.decision, entry.truth] = entry.verdict_count
    targets = get_error_rate_targets(task.card)
    grades = list_answered_findings(task)
    for finding, decisions in task.get_possible_decisions().items():
        binary_negative = TriageDecision.NORMAL if finding == TRIAGE else Decision.NEGATIVE
        lowest_decision = next(iter(grades[finding]), binary_negative)
        negative_decision = lowest_decision if lowest_decision in decisions else None
        estimator = RateEstimator(counts_by_finding[finding], negative_decision)
        weights = estimator.weights
        rates = estimator.estimate_rates()
        estimates = {measure: RateEstimate.from_rate(rate) for measure, rate in rates.items()}
        counted_decisions = decisions if negative_decision else [*decisions, NOT_EXCLUDED]
        target = targets.get(finding)
        if target and target.measure not in rates:
            target = None
        yield FindingRates(
            model=task.card.name,
            version=task.version,
            finding=finding,
            verdicts={decision: weights.count_verdicts(decision) for decision in counted_decisions},
            outcomes={decision: weights.count_outcomes(decision) for decision in counted_decisions},
            too_few_outcomes=list(filter(weights.has_too_few_outcomes, counted_decisions)),
            too_few_tiers=weights.too_few_tiers,
            true_cases=estimates["sensitivity"].cases,
            estimates=estimates,
            rates={measure: estimate.value for measure, estimate in estimates.items() if estimate.value is not None},
            at_least={
                measure: rate.compute_lower_bound(ALERT_CONFIDENCE)
                for measure, rate in rates.items()
                if rate.case_count
            },
            promised=dict([target] if target else []),
            promise_is=rates[target.measure].check_target(target.max_rate) if target else None,
        )
