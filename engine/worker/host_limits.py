"""The CPUs and memory that this process may really use. In a container that is less than the host has."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Hyperthreads aren't counted: they share the units that matrix products saturate."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    for folder in _cgroup_folders("cpu", root):
        words = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            cores = min(cores, int(words[0]) // int(words[1]))
    return max(cores, 1)


def available_memory_bytes(root: Path = _ROOT) -> int:
    available = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory", root):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            words = _read(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # The page cache doesn't count as used, because the kernel gives it up.
            used = sum(int(stat.get(key, 0)) for key in ("anon", "shmem", "total_rss"))
            available = min(available, int(limit[0]) - used)
    return max(available, 0)


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set the limit. Versions 1 and 2."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents))


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
