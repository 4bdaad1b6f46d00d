"""The cores, the memory and the cache that this process may really use, in a container or a systemd unit too."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil

from configs.errors import ModelError

_SYS = Path("/sys")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def default_threads() -> int:
    """The physical performance cores, within affinity and quota."""
    return max(1, min(_performance_cores(), math.floor(_cpu_quota() or sys.maxsize)))


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for controller, limit_file, used_key in (
        ("", "memory.max", "anon"),
        ("memory", "memory.limit_in_bytes", "total_rss"),
    ):
        for group in _cgroups(controller):
            if (limit := _read(group / limit_file)).isdigit():
                # Cached files count towards the limit too, but the system drops them when it must.
                usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                available = min(available, int(limit) - int(usage.get(used_key, 0)))
    return available


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tabstop")


def require_memory(needed: int, precision: str) -> None:
    if needed > (available := available_memory()):
        narrower = {"float32": "int8", "float16": "int8", "int8": "int4"}.get(precision)
        advice = f"try --precision {narrower} or a smaller model" if narrower else "choose a smaller model"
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
    fast = (
        allowed & _cpu_list(_read(_SYS / "devices/cpu_core/cpus")) or allowed
    )  # only hybrid Intel chips have this file
    return len({_read(_SYS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def _cpu_quota() -> float | None:
    limits = [_read(group / "cpu.max").partition(" ")[::2] for group in _cgroups("")]
    limits += [(_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")) for group in _cgroups("cpu")]
    return min((int(quota) / int(period) for quota, period in limits if quota.isdigit()), default=None)


def _cgroups(controller: str) -> list[Path]:
    """The process's own cgroup and all above it, since each one's limit holds. In cgroup v2 the controller is ""."""
    entries = (line.split(":", 2) for line in _read(_OWN_CGROUPS).splitlines())
    own = Path(next((path for _, names, path in entries if controller in names.split(",")), "/").lstrip("/"))
    return [_SYS / "fs/cgroup" / controller / group for group in (own, *own.parents)]


def _cpu_list(text: str) -> set[int]:
    """Reads a list such as `0-3,8`."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
