"""The pages of `GET /records` and `GET /outcomes/unresolved`. A shadow model's records are in neither."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import ColumnElement, Connection, Select, func, select, tuple_

from demur.labels.matching import MatchConflict
from demur.labels.vocabulary import Label
from demur.records.database import fetch_rows_in
from demur.records.identifiers import read_identifiers
from demur.records.links import load_study_index, read_history, read_references
from demur.records.record import (
    Progress,
    StoredVerdict,
    classify_progress,
    derive_truth,
    format_age_band,
    is_unflagged_case,
    is_wrong,
    list_unread_findings,
    merge_labels,
    parse_images,
    parse_verdicts,
)
from demur.records.schema import (
    HAS_CONFLICT,
    STATUS_FILTERS,
    WORKLIST_STATUSES,
    identifiers,
    models,
    outcomes,
    records,
    to_datetime,
)
from demur.records.store import Store
from demur.records.tallies import read_worklist_counts
from demur.records.tiers import Tier
from demur.schemas.results import Priority

IdentifierText = Annotated[str, Field(min_length=1, max_length=200)]
RowId = Annotated[int, Field(ge=1, lt=2**63)]
CSV_COLUMNS = (
    *("id", "time", "accession", "study_uid", "model", "version", "status", "superseded"),
    *("finding", "decision", "probability", "reason", "truth", "wrong", "priority", "not_excluded"),
)
UNRESOLVED_PAGE_SIZE = 50
MAX_CANDIDATES = 50  # listed for one outcome
_MAX_LISTED_SEARCH_MATCHES = 1000
_RECENT_IDENTIFIER_COUNT = 5000

_MODEL_NAME = select(models.c.name).where(models.c.version == records.c.version).scalar_subquery()
_SELECT_RECORDS = select(records, _MODEL_NAME.label("model"))


class RecordQuery(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    accession: IdentifierText | None = None
    study_uid: IdentifierText | None = None
    search: IdentifierText | None = Field(
        default=None, pattern=r"^[^\x00]*$", description="Any part of an accession number or a study UID."
    )
    status: Literal["awaiting", "unfinished", "reported", "wrong"] | None = Field(
        default=None,
        description="`unfinished` is awaiting or partly read. Without a status, superseded records are listed too.",
    )
    limit: int = Field(default=50, ge=1, le=1000)
    after: str | None = Field(default=None, pattern=r"^[0-3]-[0-9]{1,18}$", description="`next` of the previous page.")


class RecordedVerdict(BaseModel):
    finding: str
    decision: str
    probability: float | None
    reason: str | None
    rules_out: bool = Field(description="Whether the decision says that the finding is absent.")
    truth: str | None = Field(description="The decision that would have been right, or `uncertain`.")
    wrong: bool
    not_excluded: bool = Field(description="Whether it is a rule-in-only finding that was not flagged.")
    unflagged: bool = Field(description="Whether it is `not_excluded`, and the outcome says that it is present.")


class RecordedImage(BaseModel):
    instance_uid: str | None
    age_band: str | None
    sex: str | None
    view: str | None
    scanner: str | None


class OutcomeChange(BaseModel):
    time: datetime
    labels: dict[str, Label | None]
    key: str | None = Field(description="The sender's API key, as the audit line names it.")
    source: Literal["json", "sheet"] | None


class Record(BaseModel):
    id: int
    time: datetime
    accession: str | None
    study_uid: str | None
    study_key: str = Field(description="Equal for records whose identifiers and patient attributes are all equal.")
    model: str
    version: str
    options: dict[str, Any]
    complete: bool
    status: Literal["awaiting", "reported"]
    superseded: bool
    attention: Literal["abnormal", "abstained", "sampled", "negative"]
    priority: Priority
    tier: Tier
    progress: Progress
    unread_findings: list[str] = Field(description="The findings of `verdicts` that have no label.")
    outcome_version: int = Field(description="An outcome that names it as `version` cannot overwrite a later one.")
    verdicts: list[RecordedVerdict]
    images: list[RecordedImage]
    labels: dict[str, Label] = Field(description="The current outcome. -1 is uncertain.")
    history: list[OutcomeChange] = Field(description="Each change of the outcome, oldest first.")


class RecordPage(BaseModel):
    records: list[Record]
    next: str | None

    def iter_csv_rows(self) -> Iterator[dict[str, Any]]:
        """Yield one row with `CSV_COLUMNS` for each verdict."""
        for record in self.records:
            record_fields = record.model_dump(mode="json", include=set(CSV_COLUMNS))
            for verdict in record.verdicts:
                yield record_fields | dict(verdict)


class WorklistCounts(BaseModel):
    awaiting: int
    partial: int
    finished: int
    tiers: dict[Tier, dict[Progress, int]]


class UnresolvedOutcome(OutcomeChange):
    id: int
    accession: str | None
    study_uid: str | None
    conflict: MatchConflict
    candidates: list[Record] = Field(description=f"The newest {MAX_CANDIDATES} records that it may belong to.")


class UnresolvedPage(BaseModel):
    outcomes: list[UnresolvedOutcome]
    next: int | None


def read_record_page(store: Store, query: RecordQuery) -> RecordPage:
    """Return one page, newest first. The worklist's statuses are sorted by tier first."""
    with store.database.begin_read() as connection:
        rows = connection.execute(_build_statement(store, connection, query)).all()
        page_rows = rows[: query.limit]
        cursor = f"{page_rows[-1].tier_rank}-{page_rows[-1].id}" if len(rows) > len(page_rows) else None
        return RecordPage(records=_build_records(store, connection, page_rows), next=cursor)


def count_worklist(store: Store) -> WorklistCounts:
    with store.database.begin_read() as connection:
        tiers = read_worklist_counts(connection)
    totals = {progress: sum(counts[progress] for counts in tiers.values()) for progress in tiers[Tier.URGENT]}
    return WorklistCounts.model_validate({"tiers": tiers, **totals})


def read_unresolved_page(store: Store, after_id: int = 0) -> UnresolvedPage:
    """Return one page of the outcomes that have a conflict, oldest first."""
    statement = select(outcomes).where(HAS_CONFLICT, outcomes.c.id > after_id).order_by(outcomes.c.id)
    served_records = _SELECT_RECORDS.where(records.c.shadow_of.is_(None))
    entries = []
    with store.database.begin_read() as connection:
        rows = connection.execute(statement.limit(UNRESOLVED_PAGE_SIZE + 1)).all()
        references = read_references(connection, rows)
        index = load_study_index(connection, references.values())
        for row in rows[:UNRESOLVED_PAGE_SIZE]:
            study = references[row.id].descriptor
            match = index.match(study)
            candidate_ids = sorted([*match.items, *match.candidates])[-MAX_CANDIDATES:]
            candidates = fetch_rows_in(connection, served_records.order_by(records.c.id), records.c.id, candidate_ids)
            entry = UnresolvedOutcome(
                id=row.id,
                time=to_datetime(row.time_ms),
                labels=row.labels,
                key=row.key,
                source=row.source,
                accession=study.accession,
                study_uid=study.study_uid,
                conflict=row.conflict,
                candidates=_build_records(store, connection, candidates),
            )
            entries.append(entry)
    return UnresolvedPage(outcomes=entries, next=entries[-1].id if len(rows) > len(entries) else None)


def _build_statement(store: Store, connection: Connection, query: RecordQuery) -> Select[*tuple[Any, ...]]:
    statement = _SELECT_RECORDS.where(STATUS_FILTERS[query.status] if query.status else records.c.shadow_of.is_(None))
    if query.accession:
        statement = statement.where(records.c.accession_hash == store.hasher.hash_accession(query.accession))
    if query.study_uid:
        statement = statement.where(records.c.study_hash == store.hasher.hash_study_uid(query.study_uid))
    if query.search and query.search.strip():
        statement = statement.where(_build_search_filter(store, connection, query.search.strip(), query.limit))
    sort_columns = [records.c.tier_rank, records.c.id] if query.status in WORKLIST_STATUSES else [records.c.id]
    if query.after:
        cursor = tuple(map(int, query.after.split("-")))[-len(sort_columns) :]
        statement = statement.where(tuple_(*sort_columns) < cursor)
    return statement.order_by(*(column.desc() for column in sort_columns)).limit(query.limit + 1)


def _build_search_filter(store: Store, connection: Connection, text: str, page_size: int) -> ColumnElement[bool]:
    """Return the condition that a record's accession number or study UID contains `text`, in any case.

    This scans `identifiers`, because an index of substrings would be one more copy of them to erase.
    """
    contains_text = identifiers.c.accession.icontains(text, autoescape=True)
    if not text.strip("0123456789."):  # otherwise no valid UID can contain it
        contains_text |= identifiers.c.study_uid.contains(text)
    else:
        contains_text |= identifiers.c.study_uid == text
    matching_ids = select(identifiers.c.id).where(contains_text)
    has_equivalent_accession = records.c.accession_hash == store.hasher.hash_accession(text)
    listed_ids = connection.scalars(matching_ids.limit(_MAX_LISTED_SEARCH_MATCHES + 1)).all()
    if len(listed_ids) <= _MAX_LISTED_SEARCH_MATCHES:
        return records.c.identifier_id.in_(listed_ids) | has_equivalent_accession
    # With many matches, testing the records in their order fills a page sooner.
    is_record_entry = identifiers.c.id == records.c.identifier_id
    newest_id = select(func.max(records.c.identifier_id)).scalar_subquery()
    recent_matches = matching_ids.where(identifiers.c.id > newest_id - _RECENT_IDENTIFIER_COUNT).limit(page_size)
    if len(connection.scalars(recent_matches).all()) == page_size:
        # PostgreSQL evaluates a scalar subquery for each record, but would hash all matches of an EXISTS first.
        return select(contains_text).where(is_record_entry).scalar_subquery() | has_equivalent_accession
    return matching_ids.where(is_record_entry).exists() | has_equivalent_accession


def _build_records(store: Store, connection: Connection, rows: Sequence[Any]) -> list[Record]:
    history = read_history(connection, [row.id for row in rows])
    entries = read_identifiers(connection, rows)
    built_records = []
    for row in rows:
        study = entries[row.id].study
        labels = merge_labels(change.labels for change in history[row.id])
        verdicts = parse_verdicts(row.verdicts)
        tier = Tier(row.tier)
        derived_fields = {
            "time": to_datetime(row.time_ms),
            "accession": study.accession,
            "study_uid": study.study_uid,
            "study_key": store.hasher.hash_to_text("study_key", row.study_hash, *astuple(study)),
            "status": "reported" if row.reported else "awaiting",
            "superseded": not row.counted,
            "attention": tier.value if tier.priority is Priority.ROUTINE else "abnormal",
            "priority": tier.priority,
            "progress": classify_progress(verdicts, labels),
            "unread_findings": list_unread_findings(verdicts, labels),
            "outcome_version": len(history[row.id]),
            "verdicts": [_describe_verdict(verdict, labels) for verdict in verdicts],
            "images": [
                image._asdict() | {"age_band": format_age_band(image.age_band_start)}
                for image in parse_images(row.images, entries[row.id].instance_uids)
            ],
            "labels": labels,
            "history": [change._asdict() | {"time": to_datetime(change.time_ms)} for change in history[row.id]],
        }
        built_records.append(Record.model_validate(row._asdict() | derived_fields))
    return built_records


def _describe_verdict(verdict: StoredVerdict, labels: dict[str, Label]) -> dict[str, Any]:
    truth = derive_truth(verdict.finding, labels.get(verdict.finding))
    return verdict._asdict() | {
        "truth": truth or None,
        "wrong": is_wrong(verdict.decision, truth),
        "unflagged": is_unflagged_case(verdict, truth),
    }
