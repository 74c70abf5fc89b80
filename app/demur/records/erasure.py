"""Removing the bytes of deleted identifiers from the database's files, without blocking predictions.

SQLite's `secure_delete` overwrites a deleted row, but not the copies that remain wherever the row was moved between
pages. So no live row of `identifiers` is ever moved: rows are only appended, and erased by setting their columns to
NULL. What is left to do afterwards is to truncate the write-ahead log.

PostgreSQL only marks a row as dead, and nothing but `VACUUM FULL`, which locks the table, removes its bytes. So
`identifiers` is partitioned, and only the partitions that held deleted rows are rewritten, one at a time.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

from sqlalchemy import Connection, delete, insert, select, text, update

from demur.errors import StoreError
from demur.records import schema
from demur.records.database import MAX_BOUND_VALUES, TIMEOUT_S, Database
from demur.records.schema import identifiers, pending_erasures

WRITER_PAUSE_S = 0.02  # between two steps that hold a lock, so that waiting predictions run first
_SQLITE_LOG = "write-ahead log"
_SQLITE_FILE = "database file"  # after a migration
_CHECKPOINT_TIMEOUT_MS = 50
_RETRY_INTERVAL_S = 0.1
_PRUNE_MARGIN_ROWS = 5000  # over ten pages of erased rows; a deletion rebalances at most three
_READER_CAUSE = "another program is reading the database"
_SNAPSHOT_CAUSE = "a transaction, backup or replication slot that predates the deletion is still open"
_logger = logging.getLogger("demur")

_POSTGRES_DELETE = text("""
    WITH deleted AS (DELETE FROM identifiers WHERE id = ANY(:ids) RETURNING tableoid)
    INSERT INTO pending_erasures (time_ms, target, transaction_id, file_node)
    SELECT :time_ms, CAST(CAST(tableoid AS regclass) AS text), txid_current(), pg_relation_filenode(tableoid)
    FROM deleted GROUP BY tableoid
""")
# VACUUM FULL keeps each dead row that some snapshot can still see. It sets relfrozenxid to the oldest transaction
# that it had to allow for, which proves afterwards whether it removed the rows of a deletion.
_POSTGRES_TABLE_STATE = text("""
    SELECT
        pg_relation_filenode(oid) AS file_node,
        age(relfrozenxid) < deletion.age AS is_past_deletion,
        pg_has_role(relowner, 'USAGE')
            OR pg_has_role((SELECT datdba FROM pg_database WHERE datname = current_database()), 'USAGE') AS is_owner,
        deletion.age <= greatest(
            -1,
            (SELECT max(age(backend_xmin)) FROM pg_stat_activity WHERE datname = current_database() OR datname IS NULL),
            (SELECT max(age(xmin)) FROM pg_replication_slots)
        ) AS is_visible
    FROM pg_class, (SELECT age(CAST(CAST(:transaction_id AS text) AS xid)) AS age) AS deletion
    WHERE oid = CAST(:target AS regclass)
""")


def erase_identifiers(connection: Connection, identifier_ids: Collection[int]) -> None:
    """Delete rows of `identifiers`, and record in the same transaction which files still hold their bytes."""
    if not identifier_ids:
        return
    time_ms = schema.get_time_ms()
    if connection.dialect.name == "postgresql":
        connection.execute(_POSTGRES_DELETE, {"ids": list(identifier_ids), "time_ms": time_ms})
        return
    blank = update(identifiers).values(accession=None, study_uid=None, patient=None, instance_uids=None)
    for batch in batched(identifier_ids, MAX_BOUND_VALUES, strict=False):
        connection.execute(blank.where(identifiers.c.id.in_(batch)))
    connection.execute(insert(pending_erasures), {"time_ms": time_ms, "target": _SQLITE_LOG})


def prune_erased_identifiers(connection: Connection) -> int:
    """Delete a batch of SQLite's erased rows from the start of `identifiers`, and return their number.

    Only rows far from the first live row are deleted, so that no live row is moved.
    """
    if connection.dialect.name == "postgresql":
        return 0
    is_live = identifiers.c.patient.is_not(None) | identifiers.c.accession.is_not(None)
    is_live |= identifiers.c.study_uid.is_not(None)
    query = select(identifiers.c.id, is_live.label("is_live")).order_by(identifiers.c.id)
    rows = connection.execute(query.limit(_PRUNE_MARGIN_ROWS + MAX_BOUND_VALUES)).all()
    erased_count = next((index for index, row in enumerate(rows) if row.is_live), len(rows))
    if erased_count <= _PRUNE_MARGIN_ROWS:
        return 0
    first_kept_id = rows[erased_count - _PRUNE_MARGIN_ROWS].id
    return connection.execute(delete(identifiers).where(identifiers.c.id < first_kept_id)).rowcount


class Eraser:
    """Works off the table `pending_erasures`. An entry is removed only once its bytes are verifiably gone."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()

    def list_pending(self) -> Sequence[Any]:
        """Return the rows of `pending_erasures`, oldest first."""
        with self._database.begin_read() as connection:
            return connection.execute(select(pending_erasures).order_by(pending_erasures.c.id)).all()

    def erase_at_startup(self) -> None:
        """Run `erase_pending`, including the rewrite of a whole SQLite file, which would block predictions later."""
        self.erase_pending(may_block=True)

    def erase_within(self, timeout_s: float) -> bool:
        """Retry `erase_pending` for about `timeout_s`, and return whether nothing is pending. Never raises."""
        deadline = time.monotonic() + timeout_s
        while not self.erase_pending(deadline=deadline):
            if time.monotonic() + _RETRY_INTERVAL_S >= deadline:
                return False
            time.sleep(_RETRY_INTERVAL_S)
        return True

    def erase_pending(self, *, may_block: bool = False, deadline: float | None = None) -> bool:
        """Try each pending erasure once, and return whether all succeeded. `deadline` is a `time.monotonic` value."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            with suppress(StoreError):  # the store is down, which `demur_records_up` reports
                entries_by_target = defaultdict[str, list[Any]](list)
                for entry in self.list_pending():
                    entries_by_target[entry.target].append(entry)
                is_complete = True
                for target, entries in entries_by_target.items():
                    if deadline and time.monotonic() > deadline:
                        return False
                    is_complete &= self._erase_target(target, entries, may_block)
                return is_complete
            return False
        finally:
            self._lock.release()

    def _erase_target(self, target: str, entries: Sequence[Any], may_block: bool) -> bool:
        """Erase the bytes of `entries` from `target`, and store the result. Return whether it succeeded."""
        if target == _SQLITE_FILE and not may_block:
            return False
        newest = entries[-1]
        file_node = newest.file_node
        try:
            if self._database.path:
                cause = self._erase_sqlite(rewrite=target == _SQLITE_FILE)
            else:
                cause, file_node = self._erase_postgres(newest)
        except StoreError as error:
            _logger.warning("Erasure of deleted data from %s failed. %s", target, error)
            cause = "the database reported an error, which is in the service's log"
        if cause and (cause, file_node) == (newest.cause, newest.file_node):
            return False
        is_covered = (pending_erasures.c.target == target) & (pending_erasures.c.id <= newest.id)
        with self._database.begin_write() as connection:
            if cause:
                _logger.warning("Erasure of deleted data from %s is pending: %s.", target, cause)
                connection.execute(update(pending_erasures).where(is_covered).values(cause=cause, file_node=file_node))
            else:
                connection.execute(delete(pending_erasures).where(is_covered))
        return cause is None

    def _erase_sqlite(self, rewrite: bool) -> str | None:
        """Truncate the write-ahead log, after a VACUUM if `rewrite` is set. Return the cause of a failure."""
        self._database.checkpoint()  # does most of the copying before writers are locked out
        with self._database.lock_writes(), self._database.connect() as connection:
            if rewrite:
                assert self._database.path
                # The working copy holds patient data, so it must not go to the system's temporary directory.
                directory = str(self._database.path.parent).replace("'", "''")
                connection.exec_driver_sql(f"PRAGMA temp_store_directory = '{directory}'")
                connection.exec_driver_sql("VACUUM")
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MS}")
            try:
                is_busy = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {1000 * TIMEOUT_S}")
        return _READER_CAUSE if is_busy else None

    def _erase_postgres(self, entry: Any) -> tuple[str | None, int]:
        """Rewrite the table of `entry`, unless an administrator has. Return the cause of a failure, and its file."""
        parameters = {"target": entry.target, "transaction_id": entry.transaction_id % 2**32}
        with self._database.connect() as connection:
            before = connection.execute(_POSTGRES_TABLE_STATE, parameters).one()
            if before.file_node != entry.file_node and before.is_past_deletion:
                return None, before.file_node
            if not before.is_owner:
                return f"only the table's owner can run VACUUM FULL {entry.target}", before.file_node
            if before.is_visible:
                return _SNAPSHOT_CAUSE, before.file_node
            # Without SKIP_LOCKED, predictions would queue behind this statement while it waits for a reader.
            connection.exec_driver_sql(f"VACUUM (FULL, SKIP_LOCKED) {entry.target}")
            after = connection.execute(_POSTGRES_TABLE_STATE, parameters).one()
        time.sleep(WRITER_PAUSE_S)
        if after.file_node == before.file_node:
            return "another session has locked the table", after.file_node
        return (None if after.is_past_deletion else _SNAPSHOT_CAUSE), after.file_node
