"""Move all identifiers to one table, link outcomes to records explicitly, and count by worklist tier.

Format 0001 applied an outcome to every record with its accession number or UID. This migration detaches all outcomes,
empties the counts, and sets the properties that make `demur.records.upgrade` derive them again when the store opens.
"""

import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_PARTITION_COUNT = 64
_BATCH_SIZE = 2000
# Positions in an entry of `records.images`.
_INSTANCE_UID = 2
_AGE_BAND_START = 3
_SEX = 4


def upgrade() -> None:
    is_postgres = op.get_bind().dialect.name == "postgresql"
    identifiers = _create_identifiers(is_postgres)
    op.create_table(
        "outcome_links",
        sa.Column("record_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("outcome_id", sa.BigInteger, primary_key=True, autoincrement=False, index=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "pending_erasures",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("time_ms", sa.BigInteger, nullable=False),
        sa.Column("target", sa.Text, nullable=False),
        sa.Column("transaction_id", sa.BigInteger),
        sa.Column("file_node", sa.BigInteger),
        sa.Column("cause", sa.Text),
        sqlite_autoincrement=True,
    )
    for table_name in ("records", "outcomes"):
        op.add_column(table_name, sa.Column("identifier_id", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("outcomes", sa.Column("conflict", sa.Text))
    has_conflict = sa.column("conflict").is_not(None)
    op.create_index(
        "ix_outcomes_conflict", "outcomes", ["id"], sqlite_where=has_conflict, postgresql_where=has_conflict
    )

    op.add_column("outcomes", sa.Column("source", sa.Text))
    op.add_column("records", sa.Column("tier", sa.Text, nullable=False, server_default="negative"))
    op.add_column("records", sa.Column("tier_rank", sa.Integer, nullable=False, server_default="0"))
    op.add_column("records", sa.Column("finished", sa.Boolean, nullable=False, server_default=sa.false()))
    op.drop_index("ix_records_awaiting", "records")
    _create_count_tables()

    last_record_id = _move_record_identifiers(identifiers)
    _move_outcome_identifiers(last_record_id)
    for column_name in ("accession", "study_uid", "patient", "first"):
        op.execute(f'ALTER TABLE records DROP COLUMN "{column_name}"')
    _create_record_indexes()
    for column_name in ("accession", "study_uid"):
        op.execute(f"ALTER TABLE outcomes DROP COLUMN {column_name}")
    if is_postgres:
        op.execute("SELECT setval('identifiers_id_seq', max(id)) FROM identifiers")
    # A new store has no property yet: `Store` sets the key check after the migrations.
    if op.get_bind().scalar(sa.text("SELECT count(*) FROM properties")):
        op.execute("INSERT INTO properties (name, value) VALUES ('recount_after_id', '0'), ('relink_after_id', '0')")
        _schedule_rewrite(is_postgres)


def _create_identifiers(is_postgres: bool) -> sa.Table:
    identifiers = op.create_table(
        "identifiers",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("accession", sa.Text),
        sa.Column("study_uid", sa.Text),
        sa.Column("patient", sa.JSON(none_as_null=True)),
        sa.Column("instance_uids", sa.JSON(none_as_null=True)),
        postgresql_partition_by="HASH (id)",
    )
    if is_postgres:
        for index in range(_PARTITION_COUNT):
            op.execute(
                f"CREATE TABLE identifiers_{index} PARTITION OF identifiers "
                f"FOR VALUES WITH (MODULUS {_PARTITION_COUNT}, REMAINDER {index})"
            )
        # ANALYZE would copy samples of these columns into a system table, where a deletion does not reach them.
        op.execute("ALTER TABLE identifiers ALTER accession SET STATISTICS 0, ALTER study_uid SET STATISTICS 0")
    return identifiers


def _create_count_tables() -> None:
    op.drop_table("tallies")
    op.create_table(
        "tallies",
        sa.Column("day", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("version", "finding", "tier", "decision", "truth")),
        sa.Column("count", sa.Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "worklist_counts",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("tier", "progress")),
        sa.Column("count", sa.Integer, nullable=False),
        sqlite_with_rowid=False,
    )


def _create_record_indexes() -> None:
    op.create_index("ix_records_identifier_id", "records", ["identifier_id"])
    for status, column_name in (("awaiting", "reported"), ("unfinished", "finished")):
        condition = sa.column("counted", sa.Boolean) & ~sa.column(column_name, sa.Boolean)
        op.create_index(
            f"ix_records_{status}", "records", ["tier_rank", "id"], sqlite_where=condition, postgresql_where=condition
        )


def _move_record_identifiers(identifiers: sa.Table) -> int:
    """Copy each record's identifiers to a row with the record's id. Return the last id."""
    connection = op.get_bind()
    records = sa.table(
        "records",
        *map(sa.column, ("id", "accession", "study_uid", "patient", "identifier_id", "tier")),
        sa.column("images", sa.JSON),
        sa.column("reported", sa.Boolean),
        sa.column("wrong", sa.Boolean),
        sa.column("first", sa.Boolean),
    )
    batch_query = records.select().order_by(records.c.id).limit(_BATCH_SIZE)
    update = records.update().where(records.c.id == sa.bindparam("record_id")).values(reported=False, wrong=False)
    last_id = 0
    while rows := connection.execute(batch_query.where(records.c.id > last_id)).all():
        connection.execute(identifiers.insert(), [_build_identifiers(row) for row in rows])
        changes = []
        for row in rows:
            images = [[*image[:_INSTANCE_UID], None, *image[_INSTANCE_UID + 1 :]] for image in row.images]
            tier = "sampled" if row.first else "negative"  # final only if the verdicts give no higher tier
            changes.append({"record_id": row.id, "identifier_id": row.id, "images": images, "tier": tier})
        connection.execute(update, changes)
        last_id = rows[-1].id
    return last_id


def _build_identifiers(record: Any) -> dict[str, Any]:
    sex = next((image[_SEX] for image in record.images if image[_SEX]), None)
    age = next((str(image[_AGE_BAND_START]) for image in record.images if image[_AGE_BAND_START] is not None), None)
    return {
        "id": record.id,
        "accession": record.accession,
        "study_uid": record.study_uid,
        "patient": [record.patient, None, None, sex, age],  # format 0001 kept no issuer or birth date
        "instance_uids": [image[_INSTANCE_UID] for image in record.images],
    }


def _move_outcome_identifiers(id_offset: int) -> None:
    op.execute(f"UPDATE outcomes SET identifier_id = id + {id_offset}")
    op.execute(
        "INSERT INTO identifiers (id, accession, study_uid) "
        "SELECT identifier_id, accession, study_uid FROM outcomes ORDER BY id"
    )


def _schedule_rewrite(is_postgres: bool) -> None:
    """Request one rewrite of the old tables, whose files still hold the dropped columns."""
    time_ms = time.time_ns() // 1_000_000
    op.execute("DELETE FROM properties WHERE name = 'wipe_due'")
    if not is_postgres:
        op.execute(f"INSERT INTO pending_erasures (time_ms, target) VALUES ({time_ms}, 'database file')")
        return
    for table_name in ("records", "outcomes"):
        op.execute(
            "INSERT INTO pending_erasures (time_ms, target, transaction_id, file_node) "
            f"VALUES ({time_ms}, '{table_name}', txid_current(), pg_relation_filenode('{table_name}'))"
        )
