"""The cores and the memory that this process may really use, in a container too."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil

from configs.errors import ModelError

_SYS = Path("/sys")


def default_threads() -> int:
    """The physical performance cores, within affinity and quota."""
    return max(1, min(_performance_cores(), math.floor(_cpu_quota() or sys.maxsize)))


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for folder, limit_file, used_key in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        limit = _read(f"fs/cgroup/{folder}/{limit_file}")
        if limit.isdigit():
            # Cached files count towards the limit too, but the system drops them when it must.
            usage = dict(line.split() for line in _read(f"fs/cgroup/{folder}/memory.stat").splitlines())
            available = min(available, int(limit) - int(usage.get(used_key, 0)))
    return available


def require_memory(needed: int, precision: str) -> None:
    if needed > (available := available_memory()):
        advice = "choose a smaller model" if precision == "int8" else "try --precision int8 or a smaller model"
        raise ModelError(
            f"This model needs {needed / 2**30:.1f} GiB at {precision}, "
            f"but only {available / 2**30:.1f} GiB of memory is free; {advice}."
        )


def _performance_cores() -> int:
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, ValueError, subprocess.CalledProcessError):
            return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    fast = allowed & _cpu_list(_read("devices/cpu_core/cpus")) or allowed  # only hybrid Intel chips have this file
    return len({_read(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def _cpu_quota() -> float | None:
    quota, _, period = _read("fs/cgroup/cpu.max").partition(" ")
    if not quota:
        quota, period = _read("fs/cgroup/cpu/cpu.cfs_quota_us"), _read("fs/cgroup/cpu/cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdigit() else None


def _cpu_list(text: str) -> set[int]:
    """Reads a list such as `0-3,8`."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _read(name: str) -> str:
    try:
        return (_SYS / name).read_text().strip()
    except OSError:
        return ""
