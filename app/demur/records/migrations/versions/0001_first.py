"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "properties",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    op.create_table(
        "models",
        sa.Column("version", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("card", sa.JSON, nullable=False),
    )
    op.create_table(
        "records",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("identity", sa.Text, nullable=False, unique=True),
        sa.Column("time_ms", sa.BigInteger, nullable=False, index=True),
        sa.Column("version", sa.Text, sa.ForeignKey("models.version"), nullable=False),
        sa.Column("shadow_of", sa.Text),
        sa.Column("study_hash", sa.BigInteger, nullable=False, index=True),
        sa.Column("accession_hash", sa.BigInteger, index=True),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("counted", "reported", "wrong", "first")),
        *(sa.Column(name, sa.Text) for name in ("accession", "study_uid", "patient")),
        sa.Column("complete", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("options", "verdicts", "images")),
        sqlite_autoincrement=True,
    )
    counted, reported, wrong = (sa.column(name, sa.Boolean) for name in ("counted", "reported", "wrong"))
    for name, order, holds in (
        ("awaiting", ["first", "id"], counted & ~reported),
        ("reported", ["id"], counted & reported),
        ("wrong", ["id"], counted & wrong),
    ):
        op.create_index(f"ix_records_{name}", "records", order, sqlite_where=holds, postgresql_where=holds)
    op.create_table(
        "outcomes",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("time_ms", sa.BigInteger, nullable=False, index=True),
        sa.Column("study_hash", sa.BigInteger, index=True),
        sa.Column("accession_hash", sa.BigInteger, index=True),
        sa.Column("accession", sa.Text),
        sa.Column("study_uid", sa.Text),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("key", sa.Text),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "tallies",
        sa.Column("day", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("version", "finding", "decision", "truth")),
        sa.Column("count", sa.Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    if op.get_bind().dialect.name == "postgresql":
        # ANALYZE would copy samples of these into a system table, where a deletion does not reach them.
        for table, names in (
            ("records", ("accession", "study_uid", "patient")),
            ("outcomes", ("accession", "study_uid")),
        ):
            op.execute(f"ALTER TABLE {table} " + ", ".join(f"ALTER {name} SET STATISTICS 0" for name in names))
