"""The cores and memory that this process can get: Linux's control groups, and the host's load."""

import functools
import math
import os
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LOAD = Path("/proc/loadavg")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),  # past it, the kernel stalls the process
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_NO_LIMIT = 1 << 62


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # this version or this level has no such file
        return ""


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _folders(controller: str) -> list[Path]:
    """Our group and those above it. A container may see only the top of them."""
    folders = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = (*line.split(":", 2), "", "")[:3]
        own = Path(path.lstrip("/"))
        if not controllers:
            mounts = [_ROOT]
        elif controller in controllers.split(","):
            # The mount need not list them in the same order: "cpuacct,cpu" is at "cpu,cpuacct".
            mounts = [each for each in _ROOT.glob("*") if controller in each.name.split(",")]
        else:
            continue
        folders += [mount / level for mount in mounts for level in (own, *own.parents)]
    return folders


def cpu_quota() -> float:
    """How many cores' worth of time may be used; infinity if there is no quota."""
    quota = math.inf
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdecimal():
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def usable_cores() -> int:
    """The least of the machine's cores, this process's affinity, and its quota."""
    return max(1, math.ceil(min(_affinity(), cpu_quota())))


def has_cpu_quota() -> bool:
    """Whether this process is stopped for a while if it keeps all its cores busy."""
    return cpu_quota() < _affinity()


def threads_per_core() -> float:
    """How many of the host's threads want a core now, for each that it has. 0 if it is unknown."""
    words = _words(_LOAD)
    return int(words[3].partition("/")[0]) / (os.cpu_count() or 1) if words else 0


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _memory_folders() -> list[Path]:
    return _folders("memory")


def memory_headroom() -> float:
    """The bytes that can be taken before the kernel stalls or kills; infinity if no limit."""
    headroom = math.inf
    for folder in _memory_folders():
        for limit_file, usage_file, cache_name in _MEMORY_FILES:
            limit = "".join(_words(folder / limit_file))
            if limit.isdecimal() and int(limit) < _NO_LIMIT:
                usage, words = "".join(_words(folder / usage_file)), _words(folder / "memory.stat")
                cache = dict(zip(words[::2], words[1::2], strict=False)).get(cache_name, 0)
                headroom = min(headroom, int(limit) - int(usage or 0) + int(cache))
    return headroom
