"""Validates the settings and runs the HTTP server."""

import errno
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from demur.api.admission import AdmissionController
from demur.api.app import create_app
from demur.api.http_protocol import DrainingHttpProtocol
from demur.api.logs import QueuedLogHandler
from demur.errors import DemurError
from demur.settings import Settings

_log = logging.getLogger("demur")


def serve(settings: Settings) -> None:
    """Run the service. Returns after SIGTERM or Ctrl-C, once every accepted request has been answered."""
    _check_access(settings)
    _check_tls(settings)
    _check_records(settings)
    # Uvicorn re-raises the signal on exit. The default action would kill the process with log lines still queued.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = QueuedLogHandler()
    log.install()
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            admission = AdmissionController(settings.max_requests, settings.max_body_bytes)
            recording = None
            predictor = stack.enter_context(settings.create_predictor(fingerprints=bool(settings.records)))
            for task in predictor.tasks:
                engine = f"{task.engine.name} on {task.engine.device} in {task.engine.precision}"
                _log.info("%s %s from %s: %s", task.identity.name, task.version, task.bundle.directory, engine)
            if settings.records:
                from demur.api.recording import Recording  # lazy: only records need the database libraries

                recording = Recording(settings.records, predictor, admission, settings, stack)
            _run_uvicorn(create_app(predictor, settings, admission, recording), settings)
    finally:
        log.finish()


def _run_uvicorn(app: ASGIApp, settings: Settings) -> None:
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(DrainingHttpProtocol, drain_timeout_s=settings.upload_timeout_s)),
        ws="none",
        timeout_keep_alive=settings.keep_alive_s,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        log_config=None,
        access_log=False,  # it would log URLs, which may contain patient data
        server_header=False,
    )
    ports = [settings.port]
    if settings.metrics_port:
        ports.append(settings.metrics_port)
    sockets = [listener for port in ports for listener in _listen(settings, port)]
    uvicorn.Server(config).run(sockets)


def _listen(settings: Settings, port: int) -> Iterator[socket.socket]:
    """Yield a listening socket per available address of the host. localhost may resolve to ::1 with IPv6 off."""
    errors = []
    addresses = _resolve_host(settings.host)
    for family, address in addresses:
        try:
            listener = socket.create_server((address, port), family=family)
        except OSError as error:
            errors.append(error)
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT) or len(errors) == len(addresses):
                raise DemurError(f"Demur cannot listen on port {port} of {settings.host}: {error.strerror}.") from error
            continue
        scheme = "https" if settings.tls_cert else "http"
        host = f"[{address}]" if ":" in address else address
        path = "/metrics" if port == settings.metrics_port else ""
        _log.info("Listening on %s://%s:%d%s", scheme, host, listener.getsockname()[1], path)
        yield listener


def _resolve_host(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        return sorted({(family, str(address[0])) for family, *_, address in socket.getaddrinfo(host, None)})
    except OSError as error:
        raise DemurError(f"The host {host} is not an address: {error.strerror}.") from error


def _check_access(settings: Settings) -> None:
    """Raise DemurError if the host is reachable from other machines and no API key is set."""
    on_loopback = all(ipaddress.ip_address(address).is_loopback for _, address in _resolve_host(settings.host))
    if not (settings.read_keys() or settings.read_keys("predict") or on_loopback or settings.allow_no_key):
        raise DemurError(
            f"Other machines can reach {settings.host}, and no API key is set. Set DEMUR_API_KEYS or "
            "DEMUR_API_KEYS_FILE, or DEMUR_ALLOW_NO_KEY=true if something else controls access."
        )


def _check_tls(settings: Settings) -> None:
    if settings.tls_key and not settings.tls_cert:
        raise DemurError("DEMUR_TLS_KEY is set without DEMUR_TLS_CERT.")
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, "")
        except OSError as error:
            raise DemurError(
                f"The TLS certificate and key must be a matching, unencrypted PEM pair: {error}"
            ) from error


def _check_records(settings: Settings) -> None:
    for option, value in (("--shadow-models", settings.shadow_models), ("--records-days", settings.records_days)):
        if value and not settings.records:
            raise DemurError(f"{option} needs --records (DEMUR_RECORDS): without it, nothing is stored.")
