"""Prevents patient data from being written to disk."""

import sys


def forbid_core_dumps() -> None:
    """Disable core dumps, which would write the uploaded files in memory to disk."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
