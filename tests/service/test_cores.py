import os

import pytest

from demur.inference import cores

V1 = "5:memory:/other\n4:cpu,cpuacct:/pods/one\n0::/\n"


def make_v1_files(directory, quota):
    return {f"cpu/{directory}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 2),
        (V1, make_v1_files(".", 50_000), 1),  # a container sees its own group as the root
        (V1, make_v1_files(".", -1) | make_v1_files("pods/one", 400_000), 4),
        (V1, make_v1_files(".", -1) | make_v1_files("other", 100_000), 8),
        (V1, make_v1_files(".", 6_400_000), 8),
        (None, {}, 8),
    ],
)
def test_the_lowest_cpu_quota_applies_in_cgroups_v1_and_v2(monkeypatch, tmp_path, memberships, files, expected):
    for name, text in (files | ({"cgroup": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    assert cores.count_available_cores() == expected
