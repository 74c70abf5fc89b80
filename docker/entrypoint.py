"""The image's entry point: runs `demur` with the given arguments.

Compose recreates the container without DEMUR_RECORDS if the variable was set for an earlier command only. So that
recording never stops silently, `serve` then resumes the store in the /records volume, or exits if it cannot tell which.
"""

import os
import sys
from pathlib import Path

SQLITE_HEADER = b"SQLite format 3\0"
POSTGRESQL_MARKER = "postgresql-in-use"  # an empty file: the URL may hold a password, and is not stored
REMEDY = "Set DEMUR_RECORDS in .env to the store, or to `off` to stop recording."


def resolve_store(setting: str, volume: Path) -> str:
    """Return the store for DEMUR_RECORDS=`setting`, or "" for none. Exits if the choice could lose records."""
    marker = volume / POSTGRESQL_MARKER
    if setting == "off":
        return ""
    if "://" in setting:
        marker.touch()
        return setting
    if setting:
        if Path(setting).is_relative_to("/tmp"):
            sys.exit(f"DEMUR_RECORDS={setting} would be deleted with the container. Use a path under {volume}.")
        marker.unlink(missing_ok=True)
        return setting
    if marker.exists():
        sys.exit(f"Records were kept in PostgreSQL, but DEMUR_POSTGRES_PASSWORD and DEMUR_RECORDS are unset. {REMEDY}")
    stores = sorted(str(path) for path in volume.rglob("*") if is_sqlite_file(path))
    if len(stores) > 1:
        sys.exit(f"DEMUR_RECORDS is unset, and {volume} holds several stores: {', '.join(stores)}. {REMEDY}")
    if not stores:
        return ""
    print(f"DEMUR_RECORDS is unset: recording continues in {stores[0]}.", file=sys.stderr, flush=True)
    return stores[0]


def is_sqlite_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(SQLITE_HEADER)) == SQLITE_HEADER


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if arguments[:1] == ["serve"] and os.path.ismount("/records"):
        os.environ["DEMUR_RECORDS"] = resolve_store(os.environ.get("DEMUR_RECORDS", ""), Path("/records"))
    os.execvp("demur", ["demur", *arguments])
