"""Builds the ASGI application and its routes."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import Query, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp

from demur.api.admission import AdmissionController
from demur.api.audit import AuditMiddleware
from demur.api.auth import AccessControl
from demur.api.handler import UploadHandler
from demur.api.metrics import ServiceMetrics
from demur.api.page import add_page
from demur.api.problems import describe_error_responses, install_error_handlers, make_gpu_failure_error
from demur.api.request_filter import RequestFilterMiddleware, is_on_metrics_port
from demur.errors import Code, RequestError
from demur.predictor import Predictor
from demur.schemas.options import PredictOptions
from demur.schemas.results import Prediction
from demur.settings import Settings

if TYPE_CHECKING:
    from demur.api.recording import Recording

_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"file": {"type": "array", "items": _BINARY_SCHEMA}}}
_REQUEST_BODY_SPEC = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    },
}
_PNG_RESPONSE_SPEC = {"content": {"image/png": {"schema": _BINARY_SCHEMA}}}


async def _reject_without_records() -> None:
    raise RequestError(Code.NOT_FOUND, "This service stores nothing. Start it with --records to keep records.")


def create_app(
    predictor: Predictor, settings: Settings, admission: AdmissionController, recording: Recording | None
) -> ASGIApp:
    """Return the application with its middleware. The records routes answer 404 if `recording` is None."""
    # Plain FastAPI loads the /docs scripts from a CDN, and its telemetry would contain URLs and errors.
    telemetry = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    app = FastAPIOffline(title="Demur", version=version("demur"), redoc_url=None, telemetry=telemetry)
    install_error_handlers(app)
    add_page(app)
    access = AccessControl(settings)
    metrics = ServiceMetrics(predictor.tasks)
    handler = UploadHandler(predictor, admission, settings, recording)
    predict_auth = access.get_key_dependencies(to_predict=True)
    metrics.register_gauges(admission)
    if recording:
        metrics.registry.register(recording.metrics)
        metrics.stages.labels("records")
        app.include_router(recording.routes, dependencies=access.get_key_dependencies())
    else:
        for path in ("/records", "/outcomes", "/outcomes/unresolved", "/erasures", "/rates", "/findings"):
            app.add_api_route(path, _reject_without_records, methods=["GET", "POST", "DELETE"], include_in_schema=False)

    def require_engines() -> None:
        if not all(engine.usable for task in predictor.tasks for engine in task.engines):
            raise make_gpu_failure_error()

    @app.post(
        "/predict",
        dependencies=predict_auth,
        response_model=Prediction,
        responses=describe_error_responses(400, 401, 403, 406, 408, 413, 415, 422, 429, 503),
        openapi_extra={"requestBody": _REQUEST_BODY_SPEC},
    )
    async def predict(request: Request, options: Annotated[PredictOptions, Query()]) -> Response:
        """Reads one file sent as the body, or any number of parts (form `file` or DICOMweb). A file may be a zip."""
        return await handler.handle_predict(request, options)

    @app.post(
        "/image",
        dependencies=predict_auth,
        response_class=Response,
        responses={200: _PNG_RESPONSE_SPEC}
        | describe_error_responses(400, 401, 403, 404, 408, 413, 415, 422, 429, 503),
        openapi_extra={"requestBody": _REQUEST_BODY_SPEC},
    )
    async def render_image(request: Request, sha256: Annotated[str, Query(pattern="^[0-9a-fA-F]{64}$")]) -> Response:
        """Renders the uploaded radiograph whose file has this SHA-256, at up to 1,536 px. Makes no prediction."""
        return await handler.handle_image(request, sha256.lower())

    @app.get("/progress/{token}", dependencies=predict_auth, responses=describe_error_responses(401, 403, 404, 422))
    async def progress(token: str) -> dict[str, int]:
        """The progress of the POST /predict with this token in its Demur-Progress header. 0 if there is none."""
        return {"files_decoded": handler.get_decoded_file_count(token)}

    @app.get("/healthz", responses=describe_error_responses(503))
    async def healthz() -> dict[str, str]:
        """The process is alive, and its GPU, if it uses one, has not failed."""
        require_engines()
        return {"status": "ok"}

    @app.get("/readyz", responses=describe_error_responses(503))
    async def readyz() -> dict[str, str]:
        """The models are loaded and warm. The port does not open before they are."""
        require_engines()
        return {"status": "ready"}

    @app.get("/models", dependencies=predict_auth, responses=describe_error_responses(401, 403))
    async def models() -> dict[str, Any]:
        """Each model's card and the engine that runs it, and whether results are recorded."""
        return {"models": [task.describe() for task in predictor.tasks], "records": recording is not None}

    @app.get("/metrics", response_class=Response, responses=describe_error_responses(401, 403))
    async def prometheus(request: Request) -> Response:
        """Prometheus metrics. They count verdicts, so they need a key, if any is set, except on DEMUR_METRICS_PORT."""
        if is_on_metrics_port(request, settings):
            access.check_metrics_key(request)
        else:
            access.check_key(request)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return AuditMiddleware(RequestFilterMiddleware(app, access, admission, settings), metrics)
