"""Counts the CPU cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def count_available_cores() -> int:
    """Return the core count under the affinity mask and the cgroup CPU quotas, which `os.cpu_count` ignores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota) for quota in _iter_cpu_quotas() if quota > 0)])  # v1 writes -1 for none


def _iter_cpu_quotas() -> Iterator[float]:
    """Yield the quota in cores of this process's cgroup and each ancestor. A container may mount only the root."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            root, names = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
            cgroup_path = Path(path.lstrip("/"))
            for group in (cgroup_path, *cgroup_path.parents):
                with suppress(OSError, ValueError):  # no such group, or its quota is "max"
                    quota, period = " ".join((_CGROUPS / root / group / name).read_text() for name in names).split()
                    yield int(quota) / int(period)
