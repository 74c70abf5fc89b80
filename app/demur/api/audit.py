"""Logs one JSON line per request and updates the metrics. No logged field contains client input."""

import json
import logging
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.api.metrics import OK, ServiceMetrics
from demur.errors import Code
from demur.inference.job import Job
from demur.processes.protocol import summarise_traceback
from demur.schemas.results import Prediction, Result

_log = logging.getLogger("demur.audit")
_UNLOGGED_ROUTES = ("/healthz", "/readyz", "/metrics", "/progress/{token}")


@dataclass
class AuditEntry:
    """The audit fields of one request, filled in by the middleware and route that handle it."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    route: str | None = None  # set if the request is rejected before routing
    status: int | None = None
    code: Code | None = None
    key: str | None = None  # the first 8 digits of the API key's SHA-256
    job: Job | None = None
    prediction: Prediction | None = None
    records: dict[str, int] | None = None  # counts of records listed, stored or deleted
    failure: list[str] | None = None


def get_audit_entry(request: Request) -> AuditEntry:
    """Return the audit entry of `request`."""
    entry: AuditEntry = request.scope["audit"]
    return entry


class AuditMiddleware:
    """The outermost ASGI middleware. It keeps exceptions from the server log, as their messages may quote a file."""

    def __init__(self, app: ASGIApp, metrics: ServiceMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry = scope["audit"] = AuditEntry()
        start = time.perf_counter()

        async def send_with_request_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", entry.request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except Exception as error:  # the 500 response has already been sent
            entry.failure = summarise_traceback(error)
        route = getattr(scope.get("route"), "path", entry.route)
        elapsed_s = time.perf_counter() - start
        if route == "/predict":
            self._record_metrics(entry, elapsed_s)
        if route not in _UNLOGGED_ROUTES:
            _log.info(_format_line(entry, route, elapsed_s))
        return None

    def _record_metrics(self, entry: AuditEntry, elapsed_s: float) -> None:
        self._metrics.requests.labels(entry.code or OK).inc()
        if entry.prediction and entry.job and not entry.code:
            self._metrics.count_prediction(entry.prediction)
            self._metrics.seconds.observe(elapsed_s)
            for stage, stage_s in entry.job.seconds.items():
                self._metrics.stages.labels(stage).observe(stage_s)


def _format_line(entry: AuditEntry, route: str | None, elapsed_s: float) -> str:
    stages = {"total": elapsed_s, **(entry.job.seconds if entry.job else {})}
    fields: dict[str, object] = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": entry.request_id,
        "route": route,
        "status": entry.status,
        "code": entry.code,
        "key": entry.key,
        "ms": {stage: round(1000 * stage_s, 1) for stage, stage_s in stages.items()},
        "records": entry.records,
        "failure": entry.failure,
    }
    if prediction := entry.prediction:
        fields["results"] = [_summarize_result(result) for result in prediction.results]
        fields["skipped"] = Counter(skipped.code for skipped in prediction.skipped)
    return json.dumps({name: value for name, value in fields.items() if value is not None})


def _summarize_result(result: Result) -> dict[str, object]:
    verdicts = list(result.iter_verdicts())
    return {
        "model": result.model.name,
        "version": result.model.version,
        **result.get_settings(),
        "decisions": {verdict.finding: verdict.decision for verdict in verdicts},
        "reasons": {verdict.finding: verdict.reason for verdict in verdicts if verdict.reason},
    }
