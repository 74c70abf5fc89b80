"""Converts exceptions to RFC 9457 problem details."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from demur.api.audit import get_audit_entry
from demur.errors import (
    Code,
    CodedError,
    DeviceError,
    InferenceError,
    NothingReadError,
    RequestError,
    SkippedFile,
    StoreError,
)
from demur.schemas.options import make_invalid_options_error

MEDIA_TYPE = "application/problem+json"
_STATUSES = {
    Code.EMPTY_INPUT: 400,
    Code.MALFORMED_REQUEST: 400,
    Code.CLIENT_LEFT: 400,
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.NOT_ACCEPTABLE: 406,
    Code.UPLOAD_TIMEOUT: 408,
    Code.CONFLICT: 409,
    Code.TOO_LARGE: 413,
    Code.UNSUPPORTED_FORMAT: 415,
    Code.UNSUPPORTED_ENCODING: 415,
    Code.OVERLOADED: 429,
    Code.INTERNAL_ERROR: 500,
    Code.UNAVAILABLE: 503,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "2"},
    503: {"Retry-After": "10"},
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    code: Code
    detail: str
    skipped: list[SkippedFile] = []


def build_problem_response(
    request: Request, error: CodedError, model: type[Problem] = Problem, **extensions: Any
) -> Response:
    """Return the problem response for `error`, with the fields that `model` adds. The audit entry gets its code."""
    get_audit_entry(request).code = error.code
    status = _STATUSES.get(error.code, 422)
    body = model(
        title=HTTPStatus(status).phrase,
        status=status,
        code=error.code,
        detail=error.detail,
        skipped=error.skipped if isinstance(error, NothingReadError) else [],
        **extensions,
    )
    return Response(body.model_dump_json(), status, _HEADERS.get(status), media_type=MEDIA_TYPE)


def describe_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` entries for the error `statuses` of a route."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"model": Problem, "content": content} for status in statuses}


def make_gpu_failure_error() -> RequestError:
    return RequestError(Code.UNAVAILABLE, "The GPU has failed, and this process has to be restarted.")


def install_error_handlers(app: FastAPI) -> None:
    """Register exception handlers that answer every error with problem details."""

    @app.exception_handler(CodedError)
    async def handle_coded_error(request: Request, error: CodedError) -> Response:
        return build_problem_response(request, error)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        return build_problem_response(request, make_invalid_options_error(error.errors()))

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        code = Code.NOT_FOUND if error.status_code == 404 else Code.METHOD_NOT_ALLOWED
        response = build_problem_response(
            request, RequestError(code, "Send files with POST /predict. /openapi.json lists every route.")
        )
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(DeviceError)
    async def handle_device_error(request: Request, error: DeviceError) -> Response:
        return build_problem_response(request, make_gpu_failure_error())

    @app.exception_handler(StoreError)
    async def handle_store_error(request: Request, error: StoreError) -> Response:
        get_audit_entry(request).failure = [str(error)]  # logged only: the client must not learn the database location
        detail = "The records store is down, full or locked; the service's log says which. Send the request again."
        return build_problem_response(request, RequestError(Code.UNAVAILABLE, detail))

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> Response:
        detail = str(error) if isinstance(error, InferenceError) else "Demur failed on this request."
        return build_problem_response(request, RequestError(Code.INTERNAL_ERROR, detail))
