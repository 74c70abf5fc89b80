"""A batch's CSV file, and the SQLite checkpoint beside it that lists the files still to be read.

Rows are committed to the checkpoint, in the transaction that removes their files from it, before they are appended to
the CSV file. A kill can therefore only interrupt the last append, which the next run completes. The CSV file is never
truncated.
"""

import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from demur.errors import DemurError
from demur.exporters.tables import DecisionCounts, count_decisions, escape_terminal_text, format_csv
from demur.inputs.files import CHUNK_BYTES

_SAVE_INTERVAL_S = 0.25  # each save calls fsync
_PAGE_SIZE = 500
_SCHEMA = """
CREATE TABLE IF NOT EXISTS state (json TEXT);
CREATE TABLE IF NOT EXISTS files (place INTEGER PRIMARY KEY, named, part, path, member, container, in_folder, size);
CREATE INDEX IF NOT EXISTS turns ON files (named, part, place);
CREATE TABLE IF NOT EXISTS parts (key TEXT PRIMARY KEY, first INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS losses (reach TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS rejections (key TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS inputs (is_current, digest, name, PRIMARY KEY (is_current, digest)) WITHOUT ROWID;
"""
_WORK_TABLES = ("files", "parts", "losses", "rejections")


class PendingFile(NamedTuple):
    """A file that is still to be read."""

    listing_index: int  # in the listing
    named: bool  # whether its first bytes identify its study, or show that it has none
    part: int  # shared by the files that are aggregated together: the index of the first
    path: bytes
    member: int  # its index in the zip at `path`; otherwise 0
    container: str
    in_directory: bool
    size: int | None  # as it was listed; None for a file that no verdict can depend on


@dataclass
class _CheckpointState:
    run: dict[str, str]  # the settings and inputs that determine the rows
    size: int = 0  # of the CSV file before `appending`
    checksum: int = 0
    appending: str = ""
    counts: DecisionCounts = field(default_factory=dict)


def get_checkpoint_path(output_path: Path) -> Path:
    return output_path.with_name(f".{output_path.name}.demur")


@contextmanager
def open_checkpoint(output_path: Path) -> Iterator[BatchCheckpoint]:
    """Open the checkpoint of `output_path` with an exclusive lock, which keeps a second run from writing to it."""
    path = get_checkpoint_path(output_path)
    try:
        if not path.exists():
            _require_empty(output_path)
        path.touch(0o600)
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(f"PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; {_SCHEMA} COMMIT;")
            yield BatchCheckpoint(database, output_path)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise DemurError(f"Another run is writing {output_path}.") from error
        raise DemurError(f"{path}, which keeps the progress of {output_path}, cannot be used: {error}.") from error
    except OSError as error:
        raise DemurError(f"{output_path} cannot be written: {error.strerror}.") from error


def _require_empty(output_path: Path) -> None:
    if output_path.exists() and (not output_path.is_file() or output_path.stat().st_size):
        raise DemurError(f"{output_path} exists, and is not this run's to resume. Choose another name, or delete it.")


class BatchCheckpoint:
    """The progress of a batch, and the only writer of its CSV file."""

    def __init__(self, database: sqlite3.Connection, output_path: Path) -> None:
        self._database = database
        self._output_path = output_path
        self._state = _CheckpointState({})
        self._saved_at = 0.0
        self._unsaved_rows: list[str] = []
        self._written_bytes = 0  # the size that the CSV file must have

    @property
    def counts(self) -> DecisionCounts:
        return self._state.counts

    def add_input(self, digest: str, name: str) -> None:
        """Record a file of the current listing, for `resume` to compare with the listing of the first run."""
        self._database.execute("INSERT OR IGNORE INTO inputs VALUES (1, ?, ?)", (digest, name))

    def resume(self, run_settings: dict[str, str]) -> bool:
        """Resume the stored run and return True, or reset the checkpoint and return False if there is none."""
        stored = self._query_scalar("SELECT json FROM state")
        if not (stored and self._output_path.is_file() and self._output_path.stat().st_size):
            _require_empty(self._output_path)
            self._clear_tables("state", *_WORK_TABLES)
            self._database.execute("DELETE FROM inputs WHERE NOT is_current")
            self._database.execute("UPDATE inputs SET is_current = 0")
            self._state = _CheckpointState(run_settings)
            self._unsaved_rows = [format_csv([])]
            return False
        self._state = state = _CheckpointState(**json.loads(stored))
        if changed := [name for name, value in run_settings.items() if state.run.get(name) != value]:
            raise DemurError(
                f"{self._output_path} was begun with other {' and '.join(changed)}, so it cannot be resumed. "
                f"{self._describe_changed_input()}"
                "Run the command as it was, choose another name, or delete the file to start again."
            )
        self._database.execute("DELETE FROM inputs WHERE is_current")
        tail = self._read_missing_tail()
        self._written_bytes = state.size + len(state.appending.encode()) - len(tail)
        self._append(tail)
        return True

    def _describe_changed_input(self) -> str:
        """Return a sentence that names a file in which the two listings differ, or "" if there is none."""
        query = (
            "SELECT coalesce(name, 'An input file') FROM inputs WHERE is_current = ? "
            "AND digest NOT IN (SELECT digest FROM inputs WHERE is_current = ?) ORDER BY name"
        )
        if name := self._query_scalar(query, 1, 0):
            return f"{escape_terminal_text(name)} is new or has changed. "
        if name := self._query_scalar(query, 0, 1):
            return f"{escape_terminal_text(name)} is missing. "
        return ""

    def _read_missing_tail(self) -> bytes:
        """Verify the CSV file against the stored checksum, and return the unwritten part of the last append."""
        state = self._state
        checksum = 0
        appending = state.appending.encode()
        with self._output_path.open("rb") as stream:
            while chunk := stream.read(min(CHUNK_BYTES, state.size - stream.tell())):
                checksum = zlib.crc32(chunk, checksum)
            tail = stream.read(len(appending) + 1)
        if checksum != state.checksum or not appending.startswith(tail):
            raise DemurError(
                f"{self._output_path} was changed since Demur wrote it. Choose another name, or delete it."
            )
        return appending[len(tail) :]

    def add(self, entry: PendingFile, key: str | None) -> None:
        """Add `entry` to the part for `key`, or to a new part if `key` is None. Replaces an entry of equal index."""
        part = entry.listing_index
        if key:
            self._database.execute("INSERT OR IGNORE INTO parts VALUES (?, ?)", (key, part))
            part = self._query_scalar("SELECT first FROM parts WHERE key = ?", key)
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", entry._replace(part=part))

    def merge_unidentified_files(self) -> None:
        self._database.execute("UPDATE files SET part = -1 WHERE NOT named")

    def count_pending_files(self) -> int:
        return int(self._query_scalar("SELECT count(*) FROM files"))

    def iter_pending_files(self, named: bool) -> Iterator[PendingFile]:
        """Yield the pending files with the given value of `named`, ordered by part."""
        query = "SELECT * FROM files WHERE named = ? AND (part, place) > (?, ?) ORDER BY part, place LIMIT ?"
        cursor = (-1, -1)
        while page := [PendingFile(*row) for row in self._database.execute(query, (named, *cursor, _PAGE_SIZE))]:
            yield from page
            cursor = (page[-1].part, page[-1].listing_index)

    def record_unread_file(self, scope: str) -> None:
        self._database.execute("REPLACE INTO losses VALUES (?, ?)", (scope, self.count_unread_files(scope) + 1))

    def count_unread_files(self, scope: str) -> int:
        return int(self._query_scalar("SELECT count FROM losses WHERE reach = ?", scope) or 0)

    def add_rejection(self, key: str) -> None:
        """Record that a rejection note names the image with `key`."""
        self._database.execute("INSERT OR IGNORE INTO rejections VALUES (?)", (key,))

    def is_rejected(self, key: str) -> bool:
        return bool(self._query_scalar("SELECT 1 FROM rejections WHERE key = ?", key))

    def write(self, entries: list[PendingFile], rows: list[dict[str, Any]]) -> None:
        """Remove `entries` from the pending files, and buffer their `rows` for the next save."""
        self._database.executemany("DELETE FROM files WHERE place = ?", [(entry.listing_index,) for entry in entries])
        self._unsaved_rows.append(format_csv(rows, header=False))
        count_decisions(rows, self.counts)

    def save_if_due(self) -> None:
        if self._unsaved_rows and time.monotonic() - self._saved_at > _SAVE_INTERVAL_S:
            self.save()

    def save(self) -> None:
        """Commit the buffered rows to the checkpoint, then append them to the CSV file."""
        state = self._state
        appended = self._state.appending.encode()
        state.size = state.size + len(appended)
        state.checksum = zlib.crc32(appended, state.checksum)
        state.appending = "".join(self._unsaved_rows)
        self._unsaved_rows = []
        self._clear_tables("state")
        self._database.execute("INSERT INTO state VALUES (?)", (json.dumps(asdict(state)),))
        self._database.commit()
        self._append(state.appending.encode())
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        """Write the last rows and erase all file names. Checksums and counts stay, so that a rerun is a no-op."""
        self.save()
        self._read_missing_tail()  # verifies the whole file
        self._clear_tables(*_WORK_TABLES)
        self._database.execute("UPDATE inputs SET name = NULL")
        self.save()
        self._database.execute("VACUUM")

    def _append(self, data: bytes) -> None:
        if (self._output_path.stat().st_size if self._output_path.exists() else 0) != self._written_bytes:
            raise DemurError(
                f"{self._output_path} was changed, replaced or deleted during the run, so it is incomplete. "
                "Move it away if it exists, and run the command again to start anew."
            )
        self._written_bytes += len(data)
        with self._output_path.open("ab") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())

    def _clear_tables(self, *tables: str) -> None:
        for table in tables:
            self._database.execute(f"DELETE FROM {table}")

    def _query_scalar(self, query: str, *values: object) -> Any:
        return next(self._database.execute(query, values), [None])[0]
