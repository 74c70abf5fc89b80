"""Prometheus metrics. Every label value comes from a model card or an enum, never from a request."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from demur.api.admission import AdmissionController
from demur.api.logs import get_dropped_line_count
from demur.errors import Code
from demur.schemas.results import ABSTAIN, Prediction, Priority
from demur.tasks.aggregation import AnyTask

OK = "ok"
STAGES = ("upload", "queue", "decoding", "inference")
_DURATION_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_FRACTION_BUCKETS = tuple(tenth / 10 for tenth in range(1, 11))


class _DroppedLinesCollector(Collector):
    def collect(self) -> list[CounterMetricFamily]:
        description = "Log lines, including audit lines, that could not be written to standard error."
        return [CounterMetricFamily("demur_dropped_log_lines", description, get_dropped_line_count())]


class ServiceMetrics:
    """The service's metrics and their registry."""

    def __init__(self, tasks: Iterable[AnyTask]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        label_names = ["model", "finding"]
        self._decisions = Counter("demur_decisions", "Verdicts given.", [*label_names, "decision"], registry=registry)
        self._abstentions = Counter("demur_abstentions", "Abstentions.", [*label_names, "reason"], registry=registry)
        self._results = Counter("demur_results", "Results, by priority.", ["model", "priority"], registry=registry)
        self._uncertainty = Histogram(
            "demur_uncertainty",
            "The evidence head's uncertainty.",
            label_names,
            buckets=_FRACTION_BUCKETS,
            registry=registry,
        )
        self._confidence = Histogram(
            "demur_confidence",
            "The probability of the likeliest answer.",
            label_names,
            buckets=_FRACTION_BUCKETS,
            registry=registry,
        )
        self.seconds = Histogram(
            "demur_predict_seconds",
            "Time taken by an answered POST /predict.",
            buckets=_DURATION_BUCKETS_S,
            registry=registry,
        )
        self.stages = Histogram(
            "demur_stage_seconds",
            "A request's time in each stage.",
            ["stage"],
            buckets=_DURATION_BUCKETS_S,
            registry=registry,
        )
        self.requests = Counter("demur_requests", "POST /predict, by how it ended.", ["code"], registry=registry)
        self._skipped = Counter("demur_skipped_files", "Files left unread in an answer.", ["code"], registry=registry)
        for code in Code:
            self._skipped.labels(code)
        for outcome in (OK, *Code):
            self.requests.labels(outcome)
        for stage in STAGES:
            self.stages.labels(stage)
        expected_abstention = Gauge(
            "demur_expected_abstention_ratio",
            "The abstention rate that the model card expects.",
            label_names,
            registry=registry,
        )
        info = Gauge(
            "demur_model_info", "The models in use.", ["model", "version", "engine", "precision"], registry=registry
        )
        for task in tasks:
            name = task.identity.name
            calibration = task.card.calibration
            info.labels(name, task.version, task.engine.name, task.engine.precision).set(1)
            for finding, fraction in (calibration.expected_abstention if calibration else {}).items():
                expected_abstention.labels(name, finding).set(fraction)
            self._initialize_series(name, task)

    def _initialize_series(self, model: str, task: AnyTask) -> None:
        """Create each series at 0. Prometheus's `rate` misses the first event of a series that did not exist."""
        for priority in Priority:
            self._results.labels(model, priority)
        for finding, decisions in task.get_possible_decisions().items():
            self._confidence.labels(model, finding)
            if ABSTAIN in decisions and "evidence" in task.card.network.outputs:
                self._uncertainty.labels(model, finding)
            for decision in decisions:
                self._decisions.labels(model, finding, decision)
            for reason in task.reasons if ABSTAIN in decisions else ():
                self._abstentions.labels(model, finding, reason)

    def register_gauges(self, admission: AdmissionController) -> None:
        """Register the metrics that are computed at scrape time."""
        queue_depth = Gauge("demur_queue_depth", "Requests admitted and not yet answered.", registry=self.registry)
        queue_depth.set_function(lambda: len(admission.reservations))
        in_flight = Gauge("demur_bytes_in_flight", "Uploaded bytes held in memory.", registry=self.registry)
        in_flight.set_function(lambda: admission.held_bytes)
        self.registry.register(_DroppedLinesCollector())

    def count_prediction(self, prediction: Prediction) -> None:
        """Count the results, verdicts and skipped files of `prediction`. `not_excluded` counts in no rate."""
        for skipped in prediction.skipped:
            self._skipped.labels(skipped.code).inc()
        for result in prediction.results:
            self._results.labels(result.model.name, result.priority).inc()
            for verdict in result.iter_verdicts():
                labels = (result.model.name, verdict.finding)
                self._decisions.labels(*labels, verdict.decision).inc()
                if verdict.reason:
                    self._abstentions.labels(*labels, verdict.reason).inc()
                if verdict.uncertainty is not None:
                    self._uncertainty.labels(*labels).observe(verdict.uncertainty)
                if verdict.confidence is not None:
                    self._confidence.labels(*labels).observe(verdict.confidence)
