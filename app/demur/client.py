"""An HTTP client with the interface of `Predictor.predict`."""

import os
import random
import secrets
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from functools import partial
from time import monotonic, sleep, time
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ValidationError

from demur.errors import Code, DemurError, InputError, RequestError, SkippedFile
from demur.inputs.files import InputFile, InputSource, iter_source_files
from demur.schemas.options import DEFAULT_TAU, parse_options
from demur.schemas.results import Prediction
from demur.tasks.aggregation import make_nothing_read_error

if TYPE_CHECKING:
    import httpx

_RETRY_STATUSES = {408, 429, 502, 503}  # the request was not processed, and a retry may succeed
_CONNECT_TIMEOUT_S = 10
_INITIAL_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 30
_FILENAME_ESCAPES = str.maketrans({'"': '\\"', "\\": "/", "\r": " ", "\n": " "})


class Client:
    """A client of a running service. Threads and forked processes may share one instance."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        retry_for_s: float = 60,
        timeout_s: float = 1800,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """Create a client for the service at `url`, such as `http://host:8000`. Proxy variables are ignored.

        While the service is busy or unreachable, a request is retried until `retry_for_s` of wall time have passed
        since the first attempt. `timeout_s` bounds the wait for a response. `ca_file` replaces the system's
        certificate authorities.
        """
        import ssl

        import httpx  # here, since it would slow every import of demur

        if not url.lower().startswith(("http://", "https://")):
            raise DemurError("The service's URL has to start with http:// or https://.")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise DemurError("An API key is one line of ASCII.")
        self._retry_for_s = retry_for_s
        self._is_closed = False
        try:
            self._create_pool = partial(
                httpx.Client,
                base_url=url,
                headers={"X-API-Key": key} if key else {},
                timeout=httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S),
                verify=ssl.create_default_context(cafile=ca_file),
                trust_env=False,
            )
            self._pools_by_pid = {os.getpid(): self._create_pool()}
        except httpx.InvalidURL as error:
            raise DemurError(f"The service's URL is not valid: {error}.") from error
        except OSError as error:
            raise DemurError(f"{ca_file} cannot be read as PEM certificates: {error.strerror}.") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close this process's connections."""
        self._is_closed = True
        self._get_pool().close()

    def _get_pool(self) -> httpx.Client:
        """Return this process's connection pool.

        A forked child inherits its parent's sockets, and on those it could read the response to another process's
        request. It creates its own pool and never touches the inherited one, whose locks may be held.
        """
        pid = os.getpid()
        return self._pools_by_pid.get(pid) or self._pools_by_pid.setdefault(pid, self._create_pool())

    def predict(
        self,
        *sources: InputSource,
        tau: float = DEFAULT_TAU,
        group: str | None = None,
        views: str | None = None,
        heat_maps: bool = False,
        previews: bool = False,
    ) -> Prediction:
        """Return the prediction for `sources`, each a file, a directory, a zip or a file's bytes.

        Raises `InputError` if no file can be read, and `RequestError` if the service rejects the key or the request's
        size, fails, or stays unreachable.
        """
        options = parse_options(tau=tau, group=group, views=views, heat_maps=heat_maps, previews=previews)
        if self._is_closed:
            raise DemurError("This Client is closed.")
        body = _MultipartBody(list(iter_source_files(sources)))
        if not body.files:
            raise make_nothing_read_error([])
        response = self._post_with_retries(body, options.model_dump(mode="json", exclude_defaults=True))
        with suppress(ValidationError):
            if response.is_success:
                prediction = Prediction.model_validate_json(response.content)
                return prediction.model_copy(update={"skipped": body.restore_skip_causes(prediction.skipped)})
            problem = _ProblemDetails.model_validate_json(response.content)
            if problem.skipped:
                raise make_nothing_read_error(body.restore_skip_causes(problem.skipped))
            raise (InputError if response.status_code == 422 else RequestError)(problem.code, problem.detail)
        code = Code.TOO_LARGE if response.status_code == 413 else Code.UNAVAILABLE
        raise RequestError(code, f"The answer, of status {response.status_code}, is not Demur's. Check URL and proxy.")

    def _post_with_retries(self, body: _MultipartBody, query: dict[str, str]) -> httpx.Response:
        """POST `body`, and retry transient failures. A read timeout or a 500 would recur, so it is not retried."""
        import httpx

        deadline = monotonic() + self._retry_for_s
        backoff_s = _INITIAL_BACKOFF_S
        while True:
            delay_s = backoff_s * random.uniform(0.5, 1)  # jitter, so that rejected clients do not retry together
            try:
                response = self._get_pool().post(
                    "predict", params=query, content=body.iter_chunks(), headers=body.headers
                )
            except httpx.TransportError as error:
                is_transient = isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError | httpx.ConnectTimeout)
                if not is_transient or _is_certificate_error(error) or monotonic() + delay_s > deadline:
                    raise RequestError(Code.UNAVAILABLE, f"Demur did not answer: {error}.") from error
            else:
                delay_s += _parse_retry_after_s(response.headers.get("Retry-After", ""))
                if response.status_code not in _RETRY_STATUSES or monotonic() + delay_s > deadline:
                    return response
            sleep(delay_s)
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)


def _is_certificate_error(error: BaseException) -> bool:
    """Return whether a failed certificate verification is in the exception chain of `error`."""
    import ssl

    cause = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLCertVerificationError) or (cause is not None and _is_certificate_error(cause))


def _parse_retry_after_s(header: str) -> float:
    """Return the delay that a Retry-After header gives in seconds or as an HTTP date, or 0 if it is invalid."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError, OverflowError):
        if header.isdigit():
            return float(header)
        retry_at = parsedate_to_datetime(header)
        # The asctime format has no time zone, and every HTTP date is in GMT.
        return max(0, retry_at.replace(tzinfo=retry_at.tzinfo or UTC).timestamp() - time())
    return 0


class _ProblemDetails(BaseModel):
    code: Code
    detail: str
    skipped: list[SkippedFile] = []


class _MultipartBody:
    """A multipart body that streams its files from disk on each attempt."""

    def __init__(self, files: list[InputFile]) -> None:
        self.files = files
        self._boundary = secrets.token_hex(16)
        self.headers = {"Content-Type": f"multipart/form-data; boundary={self._boundary}"}
        self._unreadable: dict[str, SkippedFile] = {}

    def iter_chunks(self) -> Iterator[bytes]:
        directories: dict[str | None, int] = {}
        for file in self.files:
            # The directory index limits the effect of a damaged file to the studies in its directory.
            parameters = (
                f'; directory="{directories.setdefault(file.container, len(directories))}"' if file.container else ""
            )
            parameters += '; found="true"' if file.in_directory else ""
            disposition = f'form-data; name="file"; filename="{file.name.translate(_FILENAME_ESCAPES)}"{parameters}'
            yield f"--{self._boundary}\r\nContent-Disposition: {disposition}\r\n\r\n".encode()
            yield from self._iter_content(file)
            yield b"\r\n"
        yield f"--{self._boundary}--\r\n".encode()

    def _iter_content(self, file: InputFile) -> Iterator[bytes]:
        """Yield the bytes of `file`. An unreadable file is sent empty, so that its study counts as incomplete."""
        try:
            file.read_head()
        except InputError as error:
            self._unreadable[file.name] = SkippedFile(file=file.name, code=error.code, detail=error.detail)
        else:
            yield from file.iter_chunks()

    def restore_skip_causes(self, skipped: list[SkippedFile]) -> list[SkippedFile]:
        """Return `skipped` with the local error for each file that was sent empty."""
        return [self._unreadable.get(skip.file, skip) for skip in skipped]
