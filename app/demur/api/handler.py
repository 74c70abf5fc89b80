"""Handles uploads. The work runs in a thread, so the event loop answers health probes under load."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from typing import TYPE_CHECKING

from fastapi import Request, Response

from demur.api.admission import AdmissionController
from demur.api.audit import get_audit_entry
from demur.api.negotiation import negotiate_response_format
from demur.api.uploads import Upload, get_declared_bytes, make_disconnect_error
from demur.errors import Code, CodedError, RequestError
from demur.exporters.writers import create_writers
from demur.inference.job import Job
from demur.inputs.files import InputFile
from demur.predictor import Predictor
from demur.schemas.options import PredictOptions
from demur.settings import Settings

if TYPE_CHECKING:
    from demur.api.recording import Recording

_MAX_TOKEN_LENGTH = 64


class UploadHandler:
    """Applies admission control, the upload limits and cancellation to POST /predict and POST /image."""

    def __init__(
        self, predictor: Predictor, admission: AdmissionController, settings: Settings, recording: Recording | None
    ) -> None:
        self._predictor = predictor
        self._admission = admission
        self._settings = settings
        self._recording = recording
        self._writers = create_writers(settings.accession_system)
        self._threads = ThreadPoolExecutor(settings.max_requests)
        self._jobs_by_token: dict[str, Job] = {}  # the token is the request's Demur-Progress header

    def get_decoded_file_count(self, token: str) -> int:
        """Return the decoded file count of the running request with `token`, or 0 if there is none."""
        job = self._jobs_by_token.get(token[:_MAX_TOKEN_LENGTH])
        return job.finished_file_count if job else 0

    async def handle_predict(self, request: Request, options: PredictOptions) -> Response:
        """Return the prediction for the uploaded files, in the negotiated format."""
        answer = negotiate_response_format(request, options, self._writers)
        entry = get_audit_entry(request)

        def run_prediction(files: Iterator[InputFile], job: Job) -> Response:
            if self._recording:
                entry.prediction, response = self._recording.record_and_respond(files, answer, job)
                return response
            entry.prediction = self._predictor.predict_files(files, answer.options, job)
            return answer.render(entry.prediction)

        return await self._process_upload(request, run_prediction)

    async def handle_image(self, request: Request, sha256: str) -> Response:
        """Return a PNG of the uploaded radiograph with the hash `sha256`. No verdict is made, counted or recorded."""

        def render_image(files: Iterator[InputFile], job: Job) -> Response:
            png = self._predictor.render_radiograph(files, sha256, job)
            deque(files, maxlen=0)  # a browser reads no response until its upload has ended
            return Response(png, headers={"Cache-Control": "no-store"}, media_type="image/png")

        return await self._process_upload(request, render_image)

    async def _process_upload(
        self, request: Request, process: Callable[[Iterator[InputFile], Job], Response]
    ) -> Response:
        """Admit the request, and run `process` in a thread, with an iterator that yields the files as they arrive."""
        loop = asyncio.get_running_loop()
        with self._admission.admit(get_declared_bytes(request, self._settings)) as reservation:
            job = get_audit_entry(request).job = Job(reservation.reserve)
            upload = Upload(request, self._settings, reservation, job)

            async def receive_next_file() -> InputFile | None:
                try:
                    return await anext(incoming_files, None)
                except CodedError as error:  # also discards the files received so far
                    job.cancel(error)
                    raise

            def iter_files() -> Iterator[InputFile]:
                return iter(lambda: asyncio.run_coroutine_threadsafe(receive_next_file(), loop).result(), None)

            with closing(upload):
                async with aclosing(upload.iter_files()) as incoming_files:
                    watcher = loop.create_task(self._watch_for_abort(request, upload, job))
                    if token := request.headers.get("demur-progress", "")[:_MAX_TOKEN_LENGTH]:
                        self._jobs_by_token[token] = job
                    try:
                        return await loop.run_in_executor(self._threads, process, iter_files(), job)
                    finally:
                        watcher.cancel()
                        self._jobs_by_token.pop(token, None)

    async def _watch_for_abort(self, request: Request, upload: Upload, job: Job) -> None:
        """Abandon `job` if the client disconnects or the request timeout expires."""
        timeout_s = self._settings.request_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                await upload.complete.wait()
                await request.receive()  # after the body, the only possible message is http.disconnect
            job.cancel(make_disconnect_error())
        except TimeoutError:
            detail = f"The request takes longer than the limit of {timeout_s:g} s. Send its studies one by one."
            job.cancel(RequestError(Code.TOO_LARGE, detail))
