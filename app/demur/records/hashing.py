"""The keyed hashes that stand for identifiers in the store, and the key that they are computed with."""

import hashlib
import hmac
import json
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from demur.errors import StoreError
from demur.labels.matching import normalise_accession
from demur.records.database import Database
from demur.records.schema import get_property, set_property

MIN_KEY_LENGTH = 16
_KEY_CHECK_PROPERTY = "key_check"


@dataclass(frozen=True)
class Hasher:
    """Computes HMAC-SHA-256 hashes. Without `key`, a patient id cannot be tested against them."""

    key: bytes = field(repr=False)

    def hash_to_text(self, *parts: object) -> str:
        """Return 32 hexadecimal digits."""
        return hmac.new(self.key, json.dumps(parts).encode(), hashlib.sha256).hexdigest()[:32]

    def hash_to_integer(self, *parts: object) -> int:
        """Return a signed 64-bit integer."""
        return int.from_bytes(bytes.fromhex(self.hash_to_text(*parts)[:16]), signed=True)

    def hash_accession(self, accession: str | None) -> int | None:
        return self.hash_to_integer("accession", normalise_accession(accession)) if accession else None

    def hash_study_uid(self, study_uid: str | None) -> int | None:
        return self.hash_to_integer("study", study_uid) if study_uid else None


def load_hasher(database: Database, key: str | None) -> Hasher:
    """Return the hasher for `key`, or for the key file beside an SQLite store if `key` is None.

    Raises `StoreError` if the store was created with another key, under which no outcome would find its study.
    """
    with database.begin_write() as connection:
        stored_check = get_property(connection, _KEY_CHECK_PROPERTY)
        if key is None:
            if database.path is None:
                raise StoreError("PostgreSQL needs DEMUR_RECORDS_KEY, the same on every replica: openssl rand -hex 32.")
            key = _read_key_file(database.path.with_name(f"{database.path.name}.key"), create=stored_check is None)
        key = key.strip()
        if len(key) < MIN_KEY_LENGTH:
            raise StoreError(f"The key of the records (DEMUR_RECORDS_KEY) needs {MIN_KEY_LENGTH} characters or more.")
        hasher = Hasher(hashlib.sha256(key.encode()).digest())
        check = hasher.hash_to_text(_KEY_CHECK_PROPERTY)
        if stored_check is None:
            set_property(connection, _KEY_CHECK_PROPERTY, check)
        elif stored_check != check:
            raise StoreError(
                f"The records store {database.name} was made with another key. Set DEMUR_RECORDS_KEY to that key."
            )
    return hasher


def _read_key_file(path: Path, create: bool) -> str:
    try:
        if create and not (path.exists() and path.stat().st_size):
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
                stream.write(f"{secrets.token_hex(32)}\n")
                stream.flush()
                os.fsync(stream.fileno())
        return path.read_text(errors="replace")
    except OSError as error:
        raise StoreError(
            f"The key of the records, {path}, cannot be used: {error.strerror}. Restore it, or set DEMUR_RECORDS_KEY."
        ) from error
