"""The routes that `--records` adds. A handler that is not a coroutine runs in a thread."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing, closing
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from demur.api.admission import AdmissionController
from demur.api.audit import get_audit_entry
from demur.api.negotiation import rank_media_types
from demur.api.problems import MEDIA_TYPE, Problem, build_problem_response, describe_error_responses
from demur.api.uploads import Upload, get_declared_bytes
from demur.errors import Code, InputError
from demur.exporters.tables import format_csv
from demur.exporters.writers import JSON
from demur.inference.job import Job
from demur.labels.matching import StudyDescriptor
from demur.labels.vocabulary import BlankPolicy, FindingGrades
from demur.records.conflicts import ConflictError, LabelConflict, NormalWithFindings, OutcomeRow
from demur.records.deletion import delete_studies
from demur.records.export import RecordExport
from demur.records.findings import list_answered_findings
from demur.records.outcome_parsing import MAX_BODY_MB, OutcomeBody, parse_outcomes
from demur.records.outcomes import ConflictPolicy, add_outcomes, assign_outcome, discard_outcome
from demur.records.queries import (
    CSV_COLUMNS,
    IdentifierText,
    RecordPage,
    RecordQuery,
    RowId,
    UnresolvedPage,
    WorklistCounts,
    count_worklist,
    read_record_page,
    read_unresolved_page,
)
from demur.records.rates_cache import FindingRates, RatesCache
from demur.records.schema import to_datetime
from demur.records.store import Store
from demur.settings import Settings
from demur.tasks.aggregation import AnyTask

_ERASURE_TIMEOUT_S = 2  # after which a deletion answers, and its erasure continues in the background
_CSV = "text/csv"
_PRIVATE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_OUTCOMES_CONTENT = {
    JSON: {"schema": {"type": "array", "items": OutcomeBody.model_json_schema()}},
    _CSV: {"schema": {"type": "string", "format": "binary"}},
}


class _StrictQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")


class OutcomesQuery(_StrictQuery):
    blank: BlankPolicy | None = Field(default=None, description="What an empty label cell of a spreadsheet means.")
    on_conflict: ConflictPolicy = Field(
        default="replace", description="With `keep`, a label that contradicts a stored one is listed, and not stored."
    )


class DeletionQuery(_StrictQuery):
    accession: list[IdentifierText] = []
    study_uid: list[IdentifierText] = []
    record_id: list[RowId] = []

    def list_descriptors(self) -> list[StudyDescriptor]:
        """Pair the accession numbers and UIDs in order if their counts are equal. Otherwise each names a study."""
        if len(self.accession) == len(self.study_uid):
            return list(map(StudyDescriptor, self.accession, self.study_uid, strict=True))
        by_accession = [StudyDescriptor(accession, None) for accession in self.accession]
        return by_accession + [StudyDescriptor(None, study_uid) for study_uid in self.study_uid]


class UnresolvedQuery(_StrictQuery):
    after: int = Field(default=0, ge=0, lt=2**63, description="`next` of the previous page.")


class DiscardQuery(_StrictQuery):
    outcome_id: RowId


class AssignmentQuery(DiscardQuery):
    record_id: RowId


class OutcomesResponse(BaseModel):
    stored: int
    unchanged: int = Field(description="Outcomes that the store already had.")
    unmatched: int = Field(description="Of both, those whose study has no record yet.")
    ignored_columns: list[str]
    ignored_worksheets: list[str]
    hidden_rows: int = Field(description="The hidden rows of a workbook. They are read like the others.")
    replaced: list[LabelConflict] = Field(description="The stored labels that were overwritten.")
    conflicts: list[LabelConflict] = Field(description="The labels that `on_conflict=keep` left out.")
    unmatched_rows: list[OutcomeRow]
    normal_with_findings: list[NormalWithFindings] = Field(
        description="The rows whose study is now labelled normal and has a finding labelled present."
    )


class ConflictProblem(Problem):
    conflicts: list[LabelConflict]


_CONFLICT_RESPONSE = {
    "model": ConflictProblem,
    "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ConflictProblem"}}},
}


class DeletionResponse(BaseModel):
    records: int
    outcomes: int
    erasure_pending: bool | None = Field(
        default=None, description="Present, and true, while deleted bytes remain in the files. See `GET /erasures`."
    )


class PendingErasure(BaseModel):
    target: str = Field(description="The table or file that still holds deleted identifiers.")
    since: datetime
    cause: str | None = Field(description="Why the last attempt failed. Null before the first.")


def build_record_router(
    store: Store,
    rates_cache: RatesCache,
    tasks: Sequence[AnyTask],
    findings: FindingGrades,
    admission: AdmissionController,
    settings: Settings,
) -> APIRouter:
    """Return the router of all records routes. `findings` are those that an outcome may name."""
    router = APIRouter(responses=describe_error_responses(401, 403, 422, 503))
    _add_record_routes(router, store, rates_cache)
    _add_resolution_routes(router, store, rates_cache)
    limits = settings.model_copy(update={"max_body_mb": min(MAX_BODY_MB, settings.max_body_mb)})

    @router.post(
        "/outcomes",
        response_model=OutcomesResponse,
        responses=describe_error_responses(400, 404, 408, 413, 429) | {409: _CONFLICT_RESPONSE},
        openapi_extra={"requestBody": {"required": True, "content": _OUTCOMES_CONTENT}},
    )
    async def post_outcomes(request: Request, query: Annotated[OutcomesQuery, Query()]) -> OutcomesResponse | Response:
        """Store what readers found, as JSON, CSV or xlsx: all of it or none. An outcome may precede its study."""
        audit_entry = get_audit_entry(request)

        def store_body(body: bytes) -> OutcomesResponse:
            parsed = parse_outcomes(body, findings, query.blank)
            report = add_outcomes(
                store, parsed.outcomes, audit_entry.key, source=parsed.source, on_conflict=query.on_conflict
            )
            counts = asdict(report.counts)
            audit_entry.records = counts
            rates_cache.try_refresh()
            return OutcomesResponse(
                **counts,
                ignored_columns=parsed.ignored_columns,
                ignored_worksheets=parsed.ignored_worksheets,
                hidden_rows=parsed.hidden_row_count,
                replaced=report.replaced,
                conflicts=report.conflicts,
                unmatched_rows=report.unmatched_rows,
                normal_with_findings=report.normal_with_findings,
            )

        with admission.admit(get_declared_bytes(request, limits)) as reservation:
            body = await _read_single_file(Upload(request, limits, reservation, Job()))
            try:
                return await asyncio.to_thread(store_body, body)
            except ConflictError as error:
                return build_problem_response(request, error, ConflictProblem, conflicts=error.conflicts)

    @router.get("/rates")
    def get_rates() -> dict[str, list[FindingRates]]:
        """Return the error rates of the served models over the last 90 days."""
        return {"rates": rates_cache.refresh().findings}

    @router.get("/findings")
    async def get_findings() -> dict[str, Any]:
        """Return the findings that an outcome may name, and those that each model answers, with their grades."""
        return {"findings": findings, "models": {task.card.name: list_answered_findings(task) for task in tasks}}

    return router


def _add_record_routes(router: APIRouter, store: Store, rates_cache: RatesCache) -> None:
    @router.get(
        "/records", response_model=RecordPage, responses=describe_error_responses(406) | {200: {"content": {_CSV: {}}}}
    )
    def list_records(request: Request, query: Annotated[RecordQuery, Query()]) -> Response:
        """List records, newest first; the worklist's statuses come by tier. As CSV, a row for each verdict."""
        media_type = rank_media_types(request, [JSON, _CSV])[0]
        page = read_record_page(store, query)
        get_audit_entry(request).records = {"listed": len(page.records)}
        headers = dict(_PRIVATE_HEADERS)
        if page.next:
            headers["Link"] = f'<?{request.url.include_query_params(after=page.next).query}>; rel="next"'
        body = format_csv(page.iter_csv_rows(), CSV_COLUMNS) if media_type == _CSV else page.model_dump_json()
        return Response(body, headers=headers, media_type=media_type)

    @router.get("/records/counts")
    def count_records(response: Response) -> WorklistCounts:
        """Count the records that are awaiting a reader, partly read or finished, in all and by worklist tier."""
        response.headers.update(_PRIVATE_HEADERS)
        return count_worklist(store)

    @router.get("/records/export", response_class=StreamingResponse, responses={200: {"content": {_CSV: {}}}})
    def export_records(request: Request) -> StreamingResponse:
        """Stream all records as CSV, with one row for each, and all labels and their history."""
        export = RecordExport(store)

        def iter_chunks() -> Iterator[str]:
            for chunk in export.iter_csv_chunks():
                get_audit_entry(request).records = {"listed": export.record_count}
                yield chunk

        headers = _PRIVATE_HEADERS | {"Content-Disposition": 'attachment; filename="records.csv"'}
        return StreamingResponse(iter_chunks(), headers=headers, media_type=_CSV)

    @router.delete("/records", response_model_exclude_none=True)
    def delete_records(request: Request, query: Annotated[DeletionQuery, Query()]) -> DeletionResponse:
        """Delete the studies' records and outcomes, and erase their identifiers from the database's files."""
        descriptors = query.list_descriptors()
        if not (descriptors or query.record_id):
            raise InputError(Code.INVALID_PARAMETER, "Name the studies to delete, with accession= or study_uid=.")
        counts = delete_studies(store, descriptors, query.record_id)
        get_audit_entry(request).records = {"deleted_records": counts.records, "deleted_outcomes": counts.outcomes}
        is_erased = store.eraser.erase_within(_ERASURE_TIMEOUT_S)
        rates_cache.try_refresh()
        return DeletionResponse(**asdict(counts), erasure_pending=None if is_erased else True)

    @router.get("/erasures")
    def list_erasures() -> dict[str, list[PendingErasure]]:
        """List the tables and files that still hold deleted identifiers. The service retries each until it succeeds."""
        oldest_entries: dict[str, PendingErasure] = {}
        for entry in store.eraser.list_pending():
            since = to_datetime(entry.time_ms)
            oldest_entries.setdefault(entry.target, PendingErasure(target=entry.target, since=since, cause=entry.cause))
        return {"pending": list(oldest_entries.values())}


def _add_resolution_routes(router: APIRouter, store: Store, rates_cache: RatesCache) -> None:
    @router.get("/outcomes/unresolved")
    def list_unresolved(
        request: Request, response: Response, query: Annotated[UnresolvedQuery, Query()]
    ) -> UnresolvedPage:
        """List the stored outcomes that are ambiguous or contradictory. They count in no rate."""
        page = read_unresolved_page(store, query.after)
        get_audit_entry(request).records = {"listed": len(page.outcomes)}
        response.headers.update(_PRIVATE_HEADERS)
        return page

    @router.post("/outcomes/unresolved", status_code=204, responses=describe_error_responses(404))
    def assign_unresolved(request: Request, query: Annotated[AssignmentQuery, Query()]) -> None:
        """Apply an unresolved outcome to the study of one of its candidate records."""
        assign_outcome(store, query.outcome_id, query.record_id)
        get_audit_entry(request).records = {"resolved_outcomes": 1}
        rates_cache.try_refresh()

    @router.delete("/outcomes/unresolved", status_code=204, responses=describe_error_responses(404))
    def discard_unresolved(request: Request, query: Annotated[DiscardQuery, Query()]) -> None:
        """Delete an unresolved outcome."""
        discard_outcome(store, query.outcome_id)
        get_audit_entry(request).records = {"deleted_outcomes": 1}


async def _read_single_file(upload: Upload) -> bytes:
    """Return the request's body, or the only part of its form."""
    with closing(upload):
        async with aclosing(upload.iter_files()) as files:
            first_file = await anext(files, None)
            if await anext(files, None):
                raise InputError(Code.MALFORMED_REQUEST, "Send one file of outcomes at a time. Nothing was stored.")
            return first_file.read() if first_file else b""
