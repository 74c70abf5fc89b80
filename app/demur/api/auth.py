"""API key and origin checks. They run before the request body is read."""

import hashlib
import hmac
import ipaddress
import re
from typing import Annotated

from fastapi import Depends, Request, params
from fastapi.security import APIKeyHeader, HTTPBearer
from starlette.datastructures import Headers

from demur.api.audit import get_audit_entry
from demur.errors import Code, RequestError
from demur.settings import Settings

# These dependencies only add the two security schemes to the OpenAPI spec.
_Bearer = Annotated[object, Depends(HTTPBearer(auto_error=False))]
_KeyHeader = Annotated[object, Depends(APIKeyHeader(name="X-API-Key", auto_error=False))]


class AccessControl:
    """Checks requests against the configured API keys and allowed hosts."""

    def __init__(self, settings: Settings) -> None:
        self._predict_digests = [_hash_key(key) for key in settings.read_keys("predict")]
        self._digests = [*map(_hash_key, settings.read_keys()), *self._predict_digests]
        self._metrics_digests = [_hash_key(key) for key in settings.read_keys("metrics")]
        self._authorities = set(settings.allowed_hosts)
        self._host_names = {"localhost", *map(_parse_host_name, self._authorities)}
        self.has_keys = bool(self._digests)

    def get_key_dependencies(self, *, to_predict: bool = False) -> list[params.Depends]:
        """Return the dependencies of a route that requires a key. Empty if no key is configured."""

        async def check(request: Request, bearer: _Bearer, header: _KeyHeader) -> None:
            self.check_key(request, to_predict=to_predict)

        return [Depends(check)] if self.has_keys else []

    def check_key(self, request: Request, *, to_predict: bool = False) -> None:
        """Require a valid key. A predict key is valid only if `to_predict` is set, even if it is also an API key."""
        if not self.has_keys:
            return
        key_digest = _authenticate(request, self._digests)
        get_audit_entry(request).key = key_digest[:8]
        if key_digest in self._predict_digests and not to_predict:
            raise RequestError(Code.FORBIDDEN, "This key is limited to /predict. Send one of DEMUR_API_KEYS.")

    def check_metrics_key(self, request: Request) -> None:
        """Require one of DEMUR_METRICS_KEYS, if any is set. These keys are valid only on the metrics port."""
        if self._metrics_digests:
            _authenticate(request, self._metrics_digests)

    def check_origin(self, headers: Headers) -> None:
        """Reject cross-site browser requests, which nothing else blocks when no key is configured.

        A cross-site page is named in Origin. With DNS rebinding, the browser treats the service as same-origin, and
        the foreign name is in Host instead.
        """
        host = headers.get("host", "localhost").lower()
        host_name = _parse_host_name(host)
        origin = headers.get("origin")
        if host_name not in self._host_names and not _is_ip_address(host_name):
            detail = "With no API key, Host must be localhost, an IP address or a name in DEMUR_ALLOWED_HOSTS."
            raise RequestError(Code.FORBIDDEN, detail)
        if origin is not None and origin.lower().partition("://")[2] not in {host, *self._authorities} - {""}:
            detail = "With no API key, other sites' pages are refused. Name your proxy in DEMUR_ALLOWED_HOSTS."
            raise RequestError(Code.FORBIDDEN, detail)


def _authenticate(request: Request, valid_digests: list[str]) -> str:
    """Return the digest of the request's key. Raises `RequestError` unless it is in `valid_digests`."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    # A proxy may put its own token in Authorization, so X-API-Key takes precedence.
    key_digest = _hash_key(request.headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else ""))
    if not any(hmac.compare_digest(key_digest, digest) for digest in valid_digests):
        raise RequestError(Code.UNAUTHORIZED, "Send a valid key, as `Authorization: Bearer KEY` or `X-API-Key`.")
    return key_digest


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _parse_host_name(authority: str) -> str:
    """Return `authority` without its port and trailing dot."""
    return re.sub(r"\.?(:\d*)?$", "", authority)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True
