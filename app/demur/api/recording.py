"""Everything that `--records` adds to the service: storing results, the shadow, maintenance, routes and metrics."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from fastapi import Response

from demur.api.admission import AdmissionController
from demur.api.negotiation import ResponseFormat
from demur.api.record_metrics import RecordMetrics
from demur.api.record_routes import build_record_router
from demur.errors import DemurError
from demur.inference.job import Job
from demur.inputs.files import InputFile
from demur.predictor import Predictor
from demur.records.findings import list_labelable_findings
from demur.records.periodic import run_periodically
from demur.records.rates_cache import RatesCache
from demur.records.retention import Retention
from demur.records.shadow import Shadow
from demur.records.store import Store
from demur.schemas.results import Prediction
from demur.settings import Settings
from demur.tasks.aggregation import TracedPrediction

_CHECKPOINT_INTERVAL_S = 1
_RATES_INTERVAL_S = 5
_ERASURE_INTERVAL_S = 5
_EXPIRY_INTERVAL_S = 600
_logger = logging.getLogger("demur")


@dataclass(frozen=True)
class _RecordedAnswer:
    traced: TracedPrediction
    response: Response
    record_identities: list[str]


class Recording:
    def __init__(
        self, location: str, predictor: Predictor, admission: AdmissionController, settings: Settings, stack: ExitStack
    ) -> None:
        """Open the store at `location`, and start the shadow and the maintenance threads. `stack` closes them."""
        key = settings.records_key.get_secret_value() if settings.records_key else None
        days = settings.records_days
        store = stack.enter_context(closing(Store(location, key, settings.records_sample, predictor.urgent_findings)))
        store.register_tasks(predictor.tasks)
        _logger.info("Records are kept in %s %s", store.database.name, f"for {days} days" if days else "until deleted")
        self._predictor = predictor
        self._store = store
        self._shadow = self._start_shadow(admission, settings, stack) if settings.shadow_models else None
        findings = list_labelable_findings(predictor.tasks)
        for model in self._shadow.models if self._shadow else ():
            findings = model.findings | findings

        rates_cache = RatesCache(store, predictor.tasks)
        stack.enter_context(run_periodically(rates_cache.refresh, _RATES_INTERVAL_S))
        stack.enter_context(run_periodically(Retention(store, days).expire, _EXPIRY_INTERVAL_S))
        stack.enter_context(run_periodically(store.eraser.erase_pending, _ERASURE_INTERVAL_S))
        stack.enter_context(run_periodically(store.database.checkpoint, _CHECKPOINT_INTERVAL_S))
        self.metrics = RecordMetrics(rates_cache, self._shadow)
        self.routes = build_record_router(store, rates_cache, predictor.tasks, findings, admission, settings)

    def record_and_respond(
        self, files: Iterable[InputFile], answer: ResponseFormat, job: Job
    ) -> tuple[Prediction, Response]:
        """Predict, render and store. Raises `StoreError` rather than return a verdict that is not durably stored."""
        shadow = self._shadow
        if shadow is None:
            recorded = self._predict_and_store(files, answer, job)
            return recorded.traced.prediction, recorded.response
        with shadow.capture_request(answer.options) as captured:

            def capture_file(file: InputFile) -> InputFile:
                shadow.add_file(captured, file)
                return file

            recorded = self._predict_and_store(map(capture_file, files), answer, job)
            shadow.set_results(captured, recorded.traced.results, recorded.record_identities)
        return recorded.traced.prediction, recorded.response

    def _predict_and_store(self, files: Iterable[InputFile], answer: ResponseFormat, job: Job) -> _RecordedAnswer:
        traced = self._predictor.trace_files(files, answer.options, job)
        response = answer.render(traced.prediction)  # first, so that a result that cannot be rendered is not stored
        with job.time_stage("records"):
            return _RecordedAnswer(traced, response, self._store.add_results(traced.results, answer.options))

    def _start_shadow(self, admission: AdmissionController, settings: Settings, stack: ExitStack) -> Shadow:
        # The served models' urgent findings may be unknown to the shadow models, whose priority is never used.
        overrides = {"models": settings.shadow_models, "decoders": 2, "fingerprints": True, "urgent_findings": ()}
        arguments = settings.get_predictor_arguments() | overrides
        max_queue_bytes = settings.shadow_queue_mb * 1_000_000
        shadow = Shadow(arguments, self._store, max_queue_bytes, lambda: bool(admission.reservations))
        stack.callback(shadow.close)
        served_tasks = {task.card.task for task in self._predictor.tasks}
        for version, card, _ in shadow.models:
            if card["task"] not in served_tasks:
                raise DemurError(
                    f"The shadow model {card['name']} has nothing to follow: --models has no {card['task']} model."
                )
            _logger.info("%s %s runs as a shadow", card["name"], version)
        return shadow
