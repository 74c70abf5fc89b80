"""The store's current tables. A change to them, or to the JSON in them, needs a migration."""

import time
from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    delete,
    false,
    insert,
    select,
)

DAY_MS = 86_400_000
_ID = BigInteger().with_variant(Integer(), "sqlite")

metadata = MetaData()

properties = Table(
    "properties",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

models = Table(
    "models",
    metadata,
    Column("version", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("card", JSON, nullable=False),  # identifies the network, and holds the error rate targets
)

# One row for each record and each outcome. No other table holds an identifier, so `erasure` needs to clear only this
# one. On PostgreSQL it is partitioned by a hash of `id`.
identifiers = Table(
    "identifiers",
    metadata,
    Column("id", _ID, primary_key=True),
    Column("accession", Text),
    Column("study_uid", Text),
    Column("patient", JSON(none_as_null=True)),  # `PatientAttributes`; an outcome has them once assigned to a study
    Column("instance_uids", JSON(none_as_null=True)),  # in the order of `records.images`
)

# Studies are looked up by keyed hashes of their UIDs and of their normalized accession numbers.
records = Table(
    "records",
    metadata,
    Column("id", _ID, primary_key=True),
    Column("identity", Text, nullable=False, unique=True),  # equal for an identical resend
    Column("time_ms", BigInteger, nullable=False, index=True),  # since the Unix epoch
    Column("version", Text, ForeignKey("models.version"), nullable=False),
    Column("shadow_of", Text),  # for a shadow model's record, the identity of the served one
    Column("study_hash", BigInteger, nullable=False, index=True),  # of the UID, else accession number, else an image
    Column("accession_hash", BigInteger, index=True),
    Column("tier", Text, nullable=False, server_default="negative"),  # a `Tier`, from which the priority follows
    # These five are derived from other rows. They are stored so that partial indexes can serve the lists.
    Column("counted", Boolean, nullable=False),  # served, and not superseded
    Column("reported", Boolean, nullable=False),
    Column("finished", Boolean, nullable=False, server_default=false()),  # every verdict has a label
    Column("wrong", Boolean, nullable=False),  # a verdict is wrong, or a true case was not flagged
    Column("tier_rank", Integer, nullable=False, server_default="0"),
    Column("complete", Boolean, nullable=False),
    Column("options", JSON, nullable=False),
    Column("verdicts", JSON, nullable=False),
    Column("images", JSON, nullable=False),  # without their instance UIDs
    Column("identifier_id", BigInteger, nullable=False, server_default="0", index=True),
    sqlite_autoincrement=True,  # an id is never reused
)

# One row for each change. A finding's label is that of the last linked row that names the finding.
outcomes = Table(
    "outcomes",
    metadata,
    Column("id", _ID, primary_key=True),
    Column("time_ms", BigInteger, nullable=False, index=True),
    Column("study_hash", BigInteger, index=True),
    Column("accession_hash", BigInteger, index=True),
    Column("labels", JSON, nullable=False),
    Column("key", Text),  # the sender's API key, as the audit line names it
    Column("identifier_id", BigInteger, nullable=False, server_default="0"),
    Column("conflict", Text),  # a `MatchConflict`; such an outcome is linked to no record
    Column("source", Text),  # `json` or `sheet`; unknown for an outcome of format 0001
    sqlite_autoincrement=True,
)
HAS_CONFLICT = outcomes.c.conflict.is_not(None)
Index("ix_outcomes_conflict", outcomes.c.id, sqlite_where=HAS_CONFLICT, postgresql_where=HAS_CONFLICT)

# The records that each outcome applies to. `links` keeps this table current.
outcome_links = Table(
    "outcome_links",
    metadata,
    Column("record_id", BigInteger, primary_key=True, autoincrement=False),
    Column("outcome_id", BigInteger, primary_key=True, autoincrement=False, index=True),
    sqlite_with_rowid=False,
)

# The verdicts of the counted records, by the day of the record. Each write updates them in its own transaction.
tallies = Table(
    "tallies",
    metadata,
    Column("day", Integer, primary_key=True, autoincrement=False),
    Column("version", Text, primary_key=True),
    Column("finding", Text, primary_key=True),
    Column("tier", Text, primary_key=True),
    Column("decision", Text, primary_key=True),
    Column("truth", Text, primary_key=True),  # empty until there is an outcome
    Column("count", Integer, nullable=False),
    sqlite_with_rowid=False,
)

# The counted records by their part of the worklist, which is updated with `tallies`.
worklist_counts = Table(
    "worklist_counts",
    metadata,
    Column("tier", Text, primary_key=True),
    Column("progress", Text, primary_key=True),
    Column("count", Integer, nullable=False),
    sqlite_with_rowid=False,
)

# The files that still hold the bytes of deleted identifiers.
pending_erasures = Table(
    "pending_erasures",
    metadata,
    Column("id", _ID, primary_key=True),
    Column("time_ms", BigInteger, nullable=False),
    Column("target", Text, nullable=False),  # a PostgreSQL table, or a file of SQLite's
    Column("transaction_id", BigInteger),  # PostgreSQL's, of the deletion
    Column("file_node", BigInteger),  # PostgreSQL's number of the table file that holds the bytes
    Column("cause", Text),  # why the last attempt failed
    sqlite_autoincrement=True,
)

STATUS_FILTERS: dict[str, ColumnElement[bool]] = {
    "awaiting": records.c.counted & ~records.c.reported,
    "unfinished": records.c.counted & ~records.c.finished,
    "reported": records.c.counted & records.c.reported,
    "wrong": records.c.counted & records.c.wrong,
}
WORKLIST_STATUSES = ("awaiting", "unfinished")  # those that are listed by tier
for _status, _filter in STATUS_FILTERS.items():
    _sort_columns = [records.c.tier_rank, records.c.id] if _status in WORKLIST_STATUSES else [records.c.id]
    Index(f"ix_records_{_status}", *_sort_columns, sqlite_where=_filter, postgresql_where=_filter)


def get_time_ms() -> int:
    """Return the system time as the `time_ms` columns hold it."""
    return time.time_ns() // 1_000_000


def to_datetime(time_ms: int) -> datetime:
    return datetime.fromtimestamp(time_ms / 1000, UTC)


def get_property(connection: Connection, name: str) -> str | None:
    value: str | None = connection.scalar(select(properties.c.value).where(properties.c.name == name))
    return value


def set_property(connection: Connection, name: str, value: str | None) -> None:
    """Set the property `name`, or remove it if `value` is None."""
    connection.execute(delete(properties).where(properties.c.name == name))
    if value is not None:
        connection.execute(insert(properties), {"name": name, "value": value})
