"""One interface to SQLite and PostgreSQL: connections, transactions, the write lock and migrations."""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, ColumnElement, Connection, Row, Select, create_engine, event, exc, inspect, make_url

from demur.errors import StoreError

TIMEOUT_S = 5  # for a lock, a connection or an unresponsive server
MAX_BOUND_VALUES = 2000  # in one IN clause

# Settings are local to the transaction, because a pooler may hand the next one to another session.
_SET_LOCK_TIMEOUT = f"SET LOCAL lock_timeout = '{TIMEOUT_S}s'"
# A search's cost estimate counts every partition of `identifiers`, and would trigger a needless JIT compilation.
_POSTGRES_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ; {_SET_LOCK_TIMEOUT}; SET LOCAL jit = off"
# A replica that hangs while it holds the write lock loses it after 60 s.
_POSTGRES_BEGIN_WRITE = (
    f"BEGIN; {_SET_LOCK_TIMEOUT}; SET LOCAL idle_in_transaction_session_timeout = '60s'; "
    f"SELECT pg_advisory_xact_lock({int.from_bytes(b'demur')})"
)
_POSTGRES_CONNECT_ARGUMENTS = {
    "connect_timeout": TIMEOUT_S,
    "tcp_user_timeout": 1000 * TIMEOUT_S,
    "keepalives_idle": TIMEOUT_S,
    "keepalives_interval": 1,
    "client_encoding": "utf8",  # otherwise a SQL_ASCII database returns text as bytes
    "prepare_threshold": None,  # prepared statements do not survive transaction-mode pooling
}
_MULTI_HOST_URL = re.compile(r"(?P<prefix>postgres[^:]*://(?:[^/]*@)?)(?P<hosts>[^/?@]*,[^/?@]*)(?P<suffix>[/?].*|)")
_MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")


class Database:
    """A thread-safe connection pool. Every database error is raised as a `StoreError`, which quotes no row."""

    def __init__(self, location: str, *, create: bool) -> None:
        """Open the store at `location`, a path or a URL.

        With `create`, a missing store is created and an older one is migrated. Without it, nothing is written, and
        `revision` may be an older one.
        """
        url = _parse_location(location)
        self.path: Path | None = None  # of an SQLite store
        if url.get_backend_name() == "sqlite":
            self.path = Path(url.database or "").resolve()
            _require_file(self.path, create)
        self.name = str(self.path) if self.path else _describe_url(url)
        try:
            self._engine = create_engine(
                url,
                connect_args={"timeout": TIMEOUT_S} if self.path else _POSTGRES_CONNECT_ARGUMENTS,
                isolation_level="AUTOCOMMIT",  # this class begins each transaction, with the lock that it needs
                pool_timeout=TIMEOUT_S,
                pool_pre_ping=not self.path,
                hide_parameters=True,
                json_serializer=partial(json.dumps, separators=(",", ":")),
            )
        except ImportError as error:
            raise StoreError("PostgreSQL needs its driver: pip install 'demur[postgres]'.") from error
        except exc.ArgumentError as error:
            raise StoreError(f"The URL of the records store {self.name} has an invalid host or port.") from error
        if self.path:
            event.listen(self._engine, "connect", _configure_sqlite_connection)
        self._write_lock = threading.Lock()
        try:
            self.revision = self._migrate(create)
            if create and self.path:
                _restrict_permissions(self.path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Begin a transaction that sees one snapshot of the store and blocks no writer."""
        with self._begin("BEGIN" if self.path else _POSTGRES_BEGIN_READ) as connection:
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Begin a transaction that is durable once it ends.

        Write transactions are serialized across all replicas, so a result and its outcome cannot miss each other,
        and the verdict counts always agree with the rows.
        """
        with self.lock_writes(), self._begin("BEGIN IMMEDIATE" if self.path else _POSTGRES_BEGIN_WRITE) as connection:
            yield connection

    @contextmanager
    def lock_writes(self) -> Iterator[None]:
        """Exclude this process's other writers. They queue here, because SQLite would make them poll."""
        if not self._write_lock.acquire(timeout=TIMEOUT_S):
            raise self._build_error("it is locked")
        try:
            yield
        finally:
            self._write_lock.release()

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Check out a connection in autocommit mode. An open transaction is rolled back when it is returned."""
        try:
            with self._engine.connect() as connection:
                yield connection
        except exc.DBAPIError as error:
            raise self._build_error(str(error.orig).partition("\n")[0]) from None  # later lines may quote a row
        except exc.TimeoutError:
            raise self._build_error("every connection is busy") from None

    def checkpoint(self) -> None:
        """Copy SQLite's write-ahead log into the main file, without blocking readers or writers."""
        if self.path:
            with self.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")

    @contextmanager
    def _begin(self, begin_statement: str) -> Iterator[Connection]:
        with self.connect() as connection:
            connection.exec_driver_sql(begin_statement)
            yield connection
            connection.exec_driver_sql("COMMIT")

    def _build_error(self, cause: str) -> StoreError:
        return StoreError(f"The records store {self.name} cannot be used: {cause.rstrip('.')}.")

    def _migrate(self, create: bool) -> str:
        """Return the store's schema revision, after upgrading it if `create` is set."""
        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
        known_revisions = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        latest = known_revisions[0]
        with self.begin_read() as connection:
            revision = MigrationContext.configure(connection).get_current_revision()
            is_empty = not inspect(connection).get_table_names()
        if revision and revision not in known_revisions:
            raise StoreError(
                f"The records store {self.name} has the schema {revision}; this Demur reads up to {latest}. "
                "Upgrade Demur."
            )
        if revision and (revision == latest or not create):
            return revision
        if not (revision or (is_empty and create)):
            raise StoreError(f"{self.name} is not a records store of Demur's{', and is not empty' if create else ''}.")
        if self.path:
            with self.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        with self.begin_write() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
        return latest


def fetch_rows_in(
    connection: Connection, query: Select[*tuple[Any, ...]], column: ColumnElement[Any], values: Iterable[int | None]
) -> list[Row[*tuple[Any, ...]]]:
    """Return the rows of `query` whose `column` is among `values`, of which there may be any number."""
    distinct = {value for value in values if value is not None}
    batches = batched(distinct, MAX_BOUND_VALUES, strict=False)
    return [row for batch in batches for row in connection.execute(query.where(column.in_(batch)))]


def _configure_sqlite_connection(connection: Any, _connection_record: object) -> None:
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA secure_delete = ON")


def _parse_location(location: str) -> URL:
    if "://" not in location:
        return URL.create("sqlite", database=str(Path(location).expanduser()))
    try:
        url = _parse_url(location)
    except exc.ArgumentError, ValueError:
        url = URL.create("unknown")
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return URL.create("sqlite", database=url.database)
    raise StoreError("The records store is a path, or a URL such as postgresql://user:password@host/database.")


def _parse_url(location: str) -> URL:
    """Parse a URL. libpq's list `host:port,host:port` moves to the query string, where SQLAlchemy expects it."""
    multi_host = _MULTI_HOST_URL.fullmatch(location)
    if not multi_host:
        return make_url(location)
    url = make_url(multi_host["prefix"] + multi_host["suffix"])
    addresses = [make_url(f"postgresql://{address}") for address in multi_host["hosts"].split(",")]
    query = {
        "host": ",".join(address.host or "" for address in addresses),
        "port": ",".join(str(address.port or "") for address in addresses),
        "target_session_attrs": url.query.get("target_session_attrs", "read-write"),  # skip a standby
    }
    return url.update_query_dict(query)


def _describe_url(url: URL) -> str:
    """Return `url` without its password and its query string, which may also hold one."""
    host = url.host or ",".join(url.normalized_query.get("host", ()))
    return str(url.set(drivername="postgresql", host=host, query={}))


def _require_file(path: Path, create: bool) -> None:
    """Check that `path` is a file, or create it with mode 0600, which SQLite copies to its other files."""
    try:
        if create and not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        raise StoreError(f"The records store {path} cannot be created: {error.strerror}.") from error
    if not path.is_file():
        raise StoreError(f"The records store {path} {'is not a file' if path.exists() else 'does not exist'}.")


def _restrict_permissions(path: Path) -> None:
    """Set mode 0600 on the files of a store that was copied or restored with a wider mode."""
    for suffix in ("", "-wal", "-shm"):
        file = path.with_name(path.name + suffix)
        if file.exists() and file.stat().st_mode & 0o077:
            try:
                file.chmod(0o600)
            except OSError as error:
                raise StoreError(f"Other users can read {file}, and chmod failed: {error.strerror}.") from error
