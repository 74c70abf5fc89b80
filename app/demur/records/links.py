"""The links between outcomes and records, as `demur.labels.matching` decides them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from sqlalchemy import Connection, bindparam, delete, exists, func, insert, select, union_all, update

from demur.labels.matching import MatchConflict, StudyDescriptor, StudyIndex
from demur.labels.vocabulary import Label
from demur.records.database import MAX_BOUND_VALUES, fetch_rows_in
from demur.records.identifiers import read_identifiers
from demur.records.record import (
    NewRecord,
    classify_progress,
    derive_truth,
    is_unflagged_case,
    is_wrong,
    merge_labels,
    parse_verdicts,
)
from demur.records.schema import outcome_links, outcomes, records
from demur.records.tallies import TallyChanges

SELECT_RECORD_SUMMARY = select(*(column for column in records.c if column.name not in ("images", "options")))
_SELECT_RECORD_KEYS = select(records.c.id, records.c.identifier_id, records.c.study_hash, records.c.accession_hash)

# The statements that every prediction runs are built once: building one costs more than running it.
_STUDY_HASH = bindparam("record_study_hash", type_=records.c.study_hash.type)
_ACCESSION_HASH = bindparam("record_accession_hash", type_=records.c.accession_hash.type)
_IS_LINKED_BY_OTHER_ACCESSION = exists().where(
    outcome_links.c.outcome_id == outcomes.c.id,
    records.c.id == outcome_links.c.record_id,
    records.c.accession_hash == outcomes.c.accession_hash,
    records.c.accession_hash != _ACCESSION_HASH,
)
_STUDY_ACCESSION_HASHES = select(records.c.accession_hash).where(records.c.study_hash == _STUDY_HASH)
# An ambiguous outcome stays so until a reader resolves it, even if all but one of its studies are deleted.
_SELECT_UNAMBIGUOUS = select(outcomes).where(outcomes.c.conflict.is_distinct_from(MatchConflict.AMBIGUOUS.value))
# With OR, PostgreSQL would scan the table. Without COALESCE, SQLite could choose the index on `study_hash` for NULL.
_SELECT_AFFECTED_OUTCOMES = union_all(
    _SELECT_UNAMBIGUOUS.where(outcomes.c.study_hash == _STUDY_HASH, ~_IS_LINKED_BY_OTHER_ACCESSION),
    _SELECT_UNAMBIGUOUS.where(
        func.coalesce(outcomes.c.study_hash, 0) == 0, outcomes.c.accession_hash.in_(_STUDY_ACCESSION_HASHES)
    ),
)


@dataclass(frozen=True)
class StudyReference:
    """The identifiers that an outcome or a deletion gives, with their hashes."""

    descriptor: StudyDescriptor
    study_hash: int | None
    accession_hash: int | None


def load_study_index(connection: Connection, references: Collection[StudyReference]) -> StudyIndex[int]:
    """Return an index of the ids of all records that can affect the match of any of `references`."""
    accession_hashes = {reference.accession_hash for reference in references}
    rows = fetch_rows_in(connection, _SELECT_RECORD_KEYS, records.c.accession_hash, accession_hashes)
    study_hashes = {reference.study_hash for reference in references} | {row.study_hash for row in rows}
    rows += fetch_rows_in(connection, _SELECT_RECORD_KEYS, records.c.study_hash, study_hashes)
    entries = read_identifiers(connection, rows)
    return StudyIndex((entries[record_id].study, record_id) for record_id in sorted(entries))


def read_references(connection: Connection, rows: Sequence[Any]) -> dict[int, StudyReference]:
    """Return the reference of each of `rows` of the table `outcomes`, by its id."""
    entries = read_identifiers(connection, rows)
    return {row.id: StudyReference(entries[row.id].study, row.study_hash, row.accession_hash) for row in rows}


def read_history(connection: Connection, record_ids: Iterable[int]) -> defaultdict[int, list[Any]]:
    """Return the outcome rows that are linked to each record, oldest first."""
    query = select(outcome_links.c.record_id, outcomes).join_from(
        outcome_links, outcomes, outcomes.c.id == outcome_links.c.outcome_id
    )
    history = defaultdict[int, list[Any]](list)
    for row in fetch_rows_in(connection, query.order_by(outcomes.c.id), outcome_links.c.record_id, record_ids):
        history[row.record_id].append(row)
    return history


def read_labels(connection: Connection, record_ids: Collection[int]) -> dict[int, dict[str, Label]]:
    """Return the current labels of each record."""
    history = read_history(connection, record_ids)
    return {record_id: merge_labels(row.labels for row in history[record_id]) for record_id in record_ids}


def relink_for_record(connection: Connection, record: NewRecord) -> None:
    """Match again the outcomes that `record`, which has just been inserted, may attach to or make ambiguous."""
    hashes = {"record_study_hash": record.study_hash, "record_accession_hash": record.accession_hash}
    relink_outcomes(connection, connection.execute(_SELECT_AFFECTED_OUTCOMES, hashes).all())


def relink_outcomes(connection: Connection, rows: Sequence[Any], index: StudyIndex[int] | None = None) -> None:
    """Match `rows` of the table `outcomes`, and update their links, the records' flags and the tallies.

    `index` is loaded if it is None.
    """
    if not rows:
        return
    references = read_references(connection, rows)
    index = index or load_study_index(connection, references.values())
    matches = {outcome_id: index.match(reference.descriptor) for outcome_id, reference in references.items()}
    changed_conflicts = [
        {"outcome_id": row.id, "conflict": matches[row.id].conflict}
        for row in rows
        if row.conflict != matches[row.id].conflict
    ]
    if changed_conflicts:
        connection.execute(update(outcomes).where(outcomes.c.id == bindparam("outcome_id")), changed_conflicts)

    stored_links = fetch_rows_in(connection, select(outcome_links), outcome_links.c.outcome_id, matches)
    old_links = {(link.record_id, link.outcome_id) for link in stored_links}
    new_links = {(record_id, outcome_id) for outcome_id, match in matches.items() for record_id in match.items}
    changed_record_ids = {record_id for record_id, _ in old_links ^ new_links}
    if not changed_record_ids:
        return
    old_labels = read_labels(connection, changed_record_ids)
    for batch in batched({outcome_id for _, outcome_id in old_links}, MAX_BOUND_VALUES, strict=False):
        connection.execute(delete(outcome_links).where(outcome_links.c.outcome_id.in_(batch)))
    if new_links:
        link_rows = [{"record_id": record_id, "outcome_id": outcome_id} for record_id, outcome_id in new_links]
        connection.execute(insert(outcome_links), link_rows)
    _recount_records(connection, old_labels)


def _recount_records(connection: Connection, old_labels: dict[int, dict[str, Label]]) -> None:
    """Update the flags and tallies of the records whose labels were `old_labels`."""
    new_labels = read_labels(connection, old_labels)
    tally_changes = TallyChanges()
    flag_changes = []
    for record in fetch_rows_in(connection, SELECT_RECORD_SUMMARY, records.c.id, old_labels):
        labels = new_labels[record.id]
        tally_changes.add(record._mapping, old_labels[record.id], -1)
        tally_changes.add(record._mapping, labels)
        flags = _derive_flags(record, labels)
        if any(record._mapping[name] != value for name, value in flags.items()):
            flag_changes.append({"record_id": record.id, **flags})
    if flag_changes:
        connection.execute(update(records).where(records.c.id == bindparam("record_id")), flag_changes)
    tally_changes.write(connection)


def _derive_flags(record: Any, labels: dict[str, Label]) -> dict[str, bool]:
    """Return the columns of `record` that follow from its `labels`."""
    verdicts = parse_verdicts(record.verdicts)
    truths = [derive_truth(verdict.finding, labels.get(verdict.finding)) for verdict in verdicts]
    has_error = any(
        is_wrong(verdict.decision, truth) or is_unflagged_case(verdict, truth)
        for verdict, truth in zip(verdicts, truths, strict=True)
    )
    return {"reported": bool(labels), "finished": classify_progress(verdicts, labels) == "finished", "wrong": has_error}
