"""Reading and writing the table `identifiers`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, insert, select

from demur.labels.matching import PatientAttributes, StudyDescriptor
from demur.records.database import fetch_rows_in
from demur.records.schema import identifiers

_INSERT = insert(identifiers).returning(identifiers.c.id, sort_by_parameter_order=True)


@dataclass(frozen=True)
class Identifiers:
    """Everything in a record or an outcome that leads to a patient."""

    study: StudyDescriptor
    instance_uids: Sequence[str | None] | None = None  # None for an outcome


def insert_identifiers(connection: Connection, entries: Sequence[Identifiers]) -> list[int]:
    """Append `entries`, which must not be empty, and return their ids."""
    rows = [vars(entry.study) | {"instance_uids": entry.instance_uids} for entry in entries]
    return list(connection.scalars(_INSERT, rows))


def read_identifiers(connection: Connection, rows: Iterable[Any]) -> dict[int, Identifiers]:
    """Return the identifiers of `rows`, which are all records or all outcomes, by the row's id.

    This is a separate query because a join would lock every PostgreSQL partition, and so wait for any rewrite.
    """
    row_ids = {row.identifier_id: row.id for row in rows}
    entries = {}
    for entry in fetch_rows_in(connection, select(identifiers), identifiers.c.id, row_ids):
        patient = PatientAttributes(*entry.patient) if entry.patient else None
        study = StudyDescriptor(entry.accession, entry.study_uid, patient)
        entries[row_ids[entry.id]] = Identifiers(study, entry.instance_uids)
    return entries
