"""The metrics that come from the store. Every replica reports the same values, so they must not be summed."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from demur.records.rates_cache import WINDOW_DAYS, RatesCache, RatesSnapshot
from demur.records.shadow import Shadow
from demur.records.tiers import Tier

_FINDING_LABELS = ["model", "version", "finding"]
_RECENT_VERDICTS = f"Verdicts of the last {WINDOW_DAYS} days"
# For each gauge by finding: its last label, its help text, and the field of `FindingRates` that it shows.
_FINDING_GAUGES = {
    "demur_recorded_verdicts": ("decision", f"{_RECENT_VERDICTS}.", "verdicts"),
    "demur_observed_ratio": ("measure", "A weighted rate, from the outcomes.", "rates"),
    "demur_observed_lower_bound_ratio": ("measure", "The 99.9% lower confidence bound of the rate.", "at_least"),
    "demur_promised_ratio": ("measure", "The upper limit of the rate that the model card states.", "promised"),
}


class RecordMetrics(Collector):
    def __init__(self, rates_cache: RatesCache, shadow: Shadow | None) -> None:
        self._rates_cache = rates_cache
        self._shadow = shadow

    def collect(self) -> Iterator[Metric]:
        snapshot = self._rates_cache.get_snapshot()
        yield GaugeMetricFamily("demur_records_up", "Whether the records store can be read.", snapshot is not None)
        if self._shadow:
            help_text = "Answered requests, by the final status of their shadow run."
            counter = CounterMetricFamily("demur_shadow_requests", help_text, labels=["ending"])
            for status, count in self._shadow.status_counts.items():
                counter.add_metric([status], count)
            yield counter
        if snapshot is not None:
            help_text = "Database files that still hold the bytes of deleted identifiers."
            yield GaugeMetricFamily("demur_pending_erasures", help_text, snapshot.pending_erasure_count)
            yield from _build_finding_gauges(snapshot)


def _build_finding_gauges(snapshot: RatesSnapshot) -> Iterator[Metric]:
    help_text = f"{_RECENT_VERDICTS} that have an outcome."
    gauge = GaugeMetricFamily("demur_outcomes", help_text, labels=[*_FINDING_LABELS, "decision", "truth"])
    outcome_counts = Counter[tuple[str, ...]]()  # summed over the tiers
    for entry in snapshot.verdict_counts:
        if entry.truth:
            outcome_counts[entry.model, entry.version, entry.finding, entry.decision, entry.truth] += (
                entry.verdict_count
            )
    for label_values, count in outcome_counts.items():
        gauge.add_metric(label_values, count)
    yield gauge

    for name, (last_label, help_text, field) in _FINDING_GAUGES.items():
        gauge = GaugeMetricFamily(name, help_text, labels=[*_FINDING_LABELS, last_label])
        for rates in snapshot.findings:
            for label_value, value in getattr(rates, field).items():
                gauge.add_metric([rates.model, rates.version, rates.finding, label_value], value)
        yield gauge

    help_text = "1 where too few of the verdicts have an outcome."
    gauge = GaugeMetricFamily("demur_too_few_outcomes", help_text, labels=[*_FINDING_LABELS, "decision"])
    for rates in snapshot.findings:
        for decision in rates.verdicts:
            gauge.add_metric([rates.model, rates.version, rates.finding, decision], decision in rates.too_few_outcomes)
    yield gauge

    help_text = "1 where a worklist tier has too few outcomes, which makes the finding's rates unknown."
    gauge = GaugeMetricFamily("demur_too_few_tier_outcomes", help_text, labels=[*_FINDING_LABELS, "tier"])
    for rates in snapshot.findings:
        for tier in (tier for tier in Tier if tier is not Tier.SAMPLED):
            gauge.add_metric([rates.model, rates.version, rates.finding, tier], tier in rates.too_few_tiers)
    yield gauge
