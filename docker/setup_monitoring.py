"""Writes the access files of Prometheus, Alertmanager and Grafana into the directory given as the argument.

The password is generated once, and is also the key of Demur's metrics port. The three web interfaces require it
if DEMUR_HAS_KEYS is not empty.
"""

import ctypes
import json
import os
import secrets
import sys
from pathlib import Path

USERNAME = "demur"
BCRYPT_COST = 10


def hash_password(password: str) -> str:
    """Return a bcrypt hash, the only kind that Prometheus accepts. Debian's libxcrypt computes it."""
    libcrypt = ctypes.CDLL("libcrypt.so.1")
    libcrypt.crypt_gensalt.restype = ctypes.c_char_p
    libcrypt.crypt.restype = ctypes.c_char_p
    salt = libcrypt.crypt_gensalt(b"$2b$", ctypes.c_ulong(BCRYPT_COST), None, 0)
    return libcrypt.crypt(password.encode(), salt).decode()


def write_atomic(path: Path, text: str) -> None:
    """Prometheus reads its web configuration for each request, and would take a truncated one as allowing anyone."""
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(text)
    temporary_path.replace(path)


def write_access_files(directory: Path, requires_password: bool) -> None:
    password_path = directory / "password"
    if not password_path.exists():
        write_atomic(password_path, secrets.token_hex(24) + "\n")
    users = {USERNAME: hash_password(password_path.read_text().strip())} if requires_password else {}
    write_atomic(directory / "web.yml", json.dumps({"basic_auth_users": users}))
    write_atomic(directory / "anonymous", json.dumps(not requires_password))


if __name__ == "__main__":
    write_access_files(Path(sys.argv[1]), bool(os.environ.get("DEMUR_HAS_KEYS")))
