"""Deleting studies, with their shadow records and outcomes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from sqlalchemy import Column, Connection, delete, exists, select

from demur.errors import Code, InputError
from demur.labels.matching import PatientAttributes, StudyDescriptor, StudyIndex, StudyMatch
from demur.records.database import MAX_BOUND_VALUES, fetch_rows_in
from demur.records.erasure import erase_identifiers
from demur.records.identifiers import read_identifiers
from demur.records.links import SELECT_RECORD_SUMMARY, StudyReference, load_study_index, read_labels, read_references
from demur.records.schema import HAS_CONFLICT, outcome_links, outcomes, records
from demur.records.store import Store, read_study
from demur.records.tallies import TallyChanges

IS_UNLINKED = ~exists().where(outcome_links.c.outcome_id == outcomes.c.id)
HAS_NO_CANDIDATE = ~exists().where(records.c.study_hash == outcomes.c.study_hash) & (
    outcomes.c.study_hash.is_not(None) | ~exists().where(records.c.accession_hash == outcomes.c.accession_hash)
)


@dataclass(frozen=True)
class DeletionCounts:
    records: int
    outcomes: int


def delete_studies(
    store: Store, descriptors: Sequence[StudyDescriptor], record_ids: Sequence[int] = ()
) -> DeletionCounts:
    """Delete the studies that `descriptors` name, and those of `record_ids`, in one transaction.

    Raises `InputError`, and deletes nothing, if a descriptor is ambiguous or contradictory, or has only an accession
    number that matches inexactly. The deleted bytes remain in the files until `store.eraser` has run.
    """
    with store.database.begin_write() as connection:
        try:
            assigned = [read_study(connection, record_id) for record_id in record_ids]
        except InputError as error:
            raise InputError(Code.INVALID_PARAMETER, f"Nothing was deleted: {error.detail}.") from None
        references = [store.build_reference(descriptor) for descriptor in (*descriptors, *assigned)]
        index = load_study_index(connection, references)
        matched_record_ids: set[int] = set()
        unmatched_outcomes: dict[int, Any] = {}
        for reference in references:
            if items := _require_unambiguous(index.match(reference.descriptor), reference):
                rows = fetch_rows_in(connection, select(records.c.id, records.c.identifier_id), records.c.id, items)
                _require_exact(reference, [entry.study for entry in read_identifiers(connection, rows).values()])
                matched_record_ids.update(items)
            else:
                unmatched_outcomes |= {row.id: row for row in _find_unmatched_outcomes(connection, reference)}
        remove_outcomes(connection, unmatched_outcomes.values())
        counts = remove_records(connection, matched_record_ids)
    return DeletionCounts(counts.records, counts.outcomes + len(unmatched_outcomes))


def remove_records(connection: Connection, record_ids: Collection[int]) -> DeletionCounts:
    """Delete records, and the outcomes that apply or may apply to no other record.

    An outcome must not outlive its study, or it could match another patient's study with a similar accession number.
    """
    rows = fetch_rows_in(connection, SELECT_RECORD_SUMMARY, records.c.id, record_ids)
    labels = read_labels(connection, record_ids)
    tally_changes = TallyChanges()
    for row in rows:
        tally_changes.add(row._mapping, labels[row.id], -1)
    tally_changes.write(connection)
    links = fetch_rows_in(connection, select(outcome_links), outcome_links.c.record_id, record_ids)
    _delete_rows(connection, outcome_links.c.record_id, record_ids)
    _delete_rows(connection, records.c.id, record_ids)
    erase_identifiers(connection, [row.identifier_id for row in rows])

    unlinked = select(outcomes).where(IS_UNLINKED)
    orphans = fetch_rows_in(connection, unlinked, outcomes.c.id, [link.outcome_id for link in links])
    unresolvable = select(outcomes).where(HAS_CONFLICT, HAS_NO_CANDIDATE)
    orphans += fetch_rows_in(connection, unresolvable, outcomes.c.study_hash, [row.study_hash for row in rows])
    orphans += fetch_rows_in(connection, unresolvable, outcomes.c.accession_hash, [row.accession_hash for row in rows])
    orphans_by_id = {row.id: row for row in orphans}
    remove_outcomes(connection, orphans_by_id.values())
    return DeletionCounts(len(rows), len(orphans_by_id))


def remove_outcomes(connection: Connection, rows: Collection[Any]) -> None:
    """Delete `rows` of the table `outcomes`, which must be linked to no record."""
    _delete_rows(connection, outcomes.c.id, [row.id for row in rows])
    erase_identifiers(connection, [row.identifier_id for row in rows])


def _find_unmatched_outcomes(connection: Connection, reference: StudyReference) -> Sequence[Any]:
    """Return the outcome rows that wait for the study of `reference`, which has no record."""
    query = select(outcomes).where(IS_UNLINKED)
    if reference.study_hash:
        rows = fetch_rows_in(connection, query, outcomes.c.study_hash, [reference.study_hash])
    else:
        rows = fetch_rows_in(connection, query, outcomes.c.accession_hash, [reference.accession_hash])
    stored_references = read_references(connection, rows)

    def describe(study: StudyDescriptor, patient: PatientAttributes | None) -> StudyDescriptor:
        # Readers type accession numbers in either case, so case does not tell two outcomes' studies apart.
        return StudyDescriptor(study.accession and study.accession.upper(), reference.descriptor.study_uid, patient)

    # An outcome has no patient attributes, so different UIDs have to count as different patients.
    studies = [stored_references[row.id].descriptor for row in rows]
    descriptors = [describe(study, PatientAttributes(identifier=study.study_uid)) for study in studies]
    index = StudyIndex(zip(descriptors, rows, strict=True))
    matched_rows = _require_unambiguous(index.match(describe(reference.descriptor, None)), reference)
    _require_exact(reference, [stored_references[row.id].descriptor for row in matched_rows])
    return matched_rows


def _require_exact(reference: StudyReference, matched_studies: Sequence[StudyDescriptor]) -> None:
    """Raise `InputError` if only case or leading zeros connect `reference` to `matched_studies`.

    The study that it names may have been deleted already, and the similar number be another patient's.
    """
    accession = reference.descriptor.accession
    stored_accessions = sorted({study.accession for study in matched_studies if study.accession})
    if stored_accessions and accession not in stored_accessions and not reference.descriptor.study_uid:
        raise InputError(
            Code.INVALID_PARAMETER,
            f"No study has accession={accession!r}. {stored_accessions[0]!r} is similar, but may be another "
            "patient's: a deletion needs the exact accession number. Nothing was deleted.",
        )


def _require_unambiguous[T](match: StudyMatch[T], reference: StudyReference) -> Sequence[T]:
    if match.conflict:
        values = {"accession": reference.descriptor.accession, "study_uid": reference.descriptor.study_uid}
        parameters = " with ".join(f"{name}={value!r}" for name, value in values.items() if value)
        raise InputError(
            Code.INVALID_PARAMETER,
            f"{parameters} is {match.conflict}: it {match.conflict.explanation}. Give one study's accession and "
            "study_uid, or the record_id that GET /records shows. Nothing was deleted.",
        )
    return match.items


def _delete_rows(connection: Connection, column: Column[Any], values: Iterable[int]) -> None:
    for batch in batched(values, MAX_BOUND_VALUES, strict=False):
        connection.execute(delete(column.table).where(column.in_(batch)))
