"""The entry point of the process that runs the shadow models."""

import io
import os
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from demur.errors import DemurError, InputError
from demur.predictor import Predictor
from demur.processes.child import serve_requests
from demur.records.findings import list_labelable_findings
from demur.records.hashing import Hasher
from demur.records.record import NewRecord, build_record, get_fingerprints
from demur.records.shadow import LoadModelsRequest, ShadowError, ShadowModel, ShadowRunRequest

_LOWEST_PRIORITY = 19
_MAX_OOM_SCORE = "1000"


class _ShadowRequestHandler:
    """Answers one `LoadModelsRequest`, then any number of `ShadowRunRequest`."""

    _predictor: Predictor
    _hasher: Hasher

    def __init__(self, exit_stack: ExitStack) -> None:
        """The predictor is closed with `exit_stack`."""
        self._exit_stack = exit_stack

    def __call__(self, request: LoadModelsRequest | ShadowRunRequest, payloads: list[bytes]) -> object:
        if isinstance(request, LoadModelsRequest):
            return self._load_models(request)
        return self._build_rows(request, payloads)

    def _load_models(self, request: LoadModelsRequest) -> list[ShadowModel]:
        try:
            self._predictor = self._exit_stack.enter_context(Predictor(**request.predictor_arguments))
        except DemurError as error:
            raise ShadowError(f"The shadow models cannot be loaded. {error}") from error
        self._hasher = request.hasher
        return [
            ShadowModel(task.version, task.card.model_dump(mode="json"), list_labelable_findings([task]))
            for task in self._predictor.tasks
        ]

    def _build_rows(self, request: ShadowRunRequest, payloads: list[bytes]) -> list[NewRecord]:
        """Return a record row for each result that has exactly the files of a served result."""
        files = [
            replace(file, open=partial(io.BytesIO, data)) for file, data in zip(request.files, payloads, strict=True)
        ]
        try:
            results = self._predictor.trace_files(files, request.options).results
        except InputError:
            return []
        rows = []
        for result in results:
            if identity := request.record_identities.get(get_fingerprints(result)):
                rows.append(build_record(result, request.options, self._hasher, identity))
        return rows


def main() -> None:
    _lower_process_priority()
    with ExitStack() as exit_stack:
        serve_requests(_ShadowRequestHandler(exit_stack), expected_error=ShadowError)


def _lower_process_priority() -> None:
    """Take the lowest CPU priority and, on Linux, the highest OOM score. The decoder processes inherit both."""
    if sys.platform != "win32":
        os.nice(_LOWEST_PRIORITY)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(_MAX_OOM_SCORE)


if __name__ == "__main__":
    main()
