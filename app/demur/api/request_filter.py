"""Rejects requests before routing: cross-site requests, and uploads for which there is no free slot."""

import asyncio
import time

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from demur.api.admission import AdmissionController, make_overloaded_error
from demur.api.audit import get_audit_entry
from demur.api.auth import AccessControl
from demur.api.problems import build_problem_response
from demur.api.uploads import get_declared_bytes
from demur.errors import Code, CodedError, RequestError
from demur.settings import Settings

_PROBE_PATHS = ("/healthz", "/readyz")
_UPLOAD_PATHS = ("/predict", "/image")
_REJECTION_INTERVAL_S = 0.005  # the minimum interval between 429 responses
_DRAIN_BYTES_PER_S = 200e6  # extends the interval by the time to drain the rejected body
_MAX_DELAY_S = 2


class RequestFilterMiddleware:
    """ASGI middleware. A rejection here costs a fraction of one that is raised in a route."""

    def __init__(self, app: ASGIApp, access: AccessControl, admission: AdmissionController, settings: Settings) -> None:
        self._app = app
        self._access = access
        self._admission = admission
        self._settings = settings
        self._next_rejection_time = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _PROBE_PATHS:
            request = Request(scope)
            try:
                await self._check_request(request)
            except CodedError as error:
                app = build_problem_response(request, error)
        await app(scope, receive, send)

    async def _check_request(self, request: Request) -> None:
        path = request.scope["path"]
        on_metrics_port = is_on_metrics_port(request, self._settings)
        is_upload = request.method == "POST" and path in _UPLOAD_PATHS
        if is_upload:
            get_audit_entry(request).route = path
        if on_metrics_port or not self._access.has_keys:
            self._access.check_origin(request.headers)
        if on_metrics_port and path != "/metrics":
            raise RequestError(Code.NOT_FOUND, "This port serves only /metrics.")
        if is_upload:
            self._access.check_key(request, to_predict=True)
            size = get_declared_bytes(request, self._settings)
            if not self._admission.has_slot(size):
                await self._delay_rejection(size)
                if not self._admission.has_slot(size):
                    raise make_overloaded_error()

    async def _delay_rejection(self, size: int) -> None:
        """Rate-limit 429 responses, so immediate retries cannot saturate the event loop. The first has no delay."""
        now = time.monotonic()
        due_time = max(now, self._next_rejection_time)
        self._next_rejection_time = min(
            due_time + _REJECTION_INTERVAL_S + size / _DRAIN_BYTES_PER_S, now + _MAX_DELAY_S
        )
        await asyncio.sleep(due_time - now)


def is_on_metrics_port(request: Request, settings: Settings) -> bool:
    return bool(request.scope["server"][1] == settings.metrics_port)
