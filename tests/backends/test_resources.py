import os

import pytest

from llms.backends import resources


def pretend(tmp_path, monkeypatch, files):
    """`own` stands for /proc/self/cgroup, and the rest is under /sys."""
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_SYS", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({"own": "0::/system.slice/a.service", "fs/cgroup/system.slice/a.service/cpu.max": "200000 100000"}, 2),
        ({"own": "0::/a/b", "fs/cgroup/a/cpu.max": "200000 100000", "fs/cgroup/a/b/cpu.max": "400000 100000"}, 2),
        ({"own": "0::/a", "fs/cgroup/other/cpu.max": "100000 100000"}, 6),
        ({"own": "0::/hidden/by/a/container", "fs/cgroup/cpu.max": "300000 100000"}, 3),
        (
            {
                "own": "3:cpu,cpuacct:/a",
                "fs/cgroup/cpu/a/cpu.cfs_quota_us": "2",
                "fs/cgroup/cpu/a/cpu.cfs_period_us": "1",
            },
            2,
        ),
        ({"devices/cpu_core/cpus": "0-3"}, 2),
        ({"fs/cgroup/cpu.max": "350000 100000"}, 3),
        ({"fs/cgroup/cpu.max": "max 100000"}, 6),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "50000", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_default_threads_are_the_fast_physical_cores_within_quota(tmp_path, monkeypatch, files, expected):
    siblings = ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"]
    topology = {f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings)}
    pretend(tmp_path, monkeypatch, topology | files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert resources.default_threads() == expected


@pytest.mark.parametrize(
    "files",
    [
        {"fs/cgroup/memory.max": "900", "fs/cgroup/memory.stat": "anon 200\nfile 500"},
        {"own": "0::/a/b", "fs/cgroup/a/b/memory.max": "900", "fs/cgroup/a/b/memory.stat": "anon 200"},
        {"own": "0::/a/b", "fs/cgroup/a/b/memory.max": "max", "fs/cgroup/a/memory.max": "700"},
        {"own": "4:memory:/a\n0::/", "fs/cgroup/memory/a/memory.limit_in_bytes": "700"},
    ],
)
def test_memory_is_what_the_tightest_of_the_processs_own_cgroups_leaves(tmp_path, monkeypatch, files):
    pretend(tmp_path, monkeypatch, files)
    assert resources.available_memory() == 700
