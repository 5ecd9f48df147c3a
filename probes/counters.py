"""The cheap readings of a process, taken several times a second."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

_COMPILERS = frozenset({"cc1", "cc1plus", "cicc", "clang", "clang++", "fatbinary", "ld", "nvcc", "ptxas"})


@dataclass(frozen=True)
class Counters:
    """A counter that can't be read is None, never zero."""

    state: str
    """As in `ps`, or `frozen` for a frozen cgroup."""
    started_at_tick: int
    cpu_s: float
    major_faults: int
    resident_bytes: int
    read_bytes: int | None
    """Through read calls, from any kind of file."""
    exit_code: int | None
    """Of a zombie. Negative: the signal that ended it."""

    @property
    def is_stopped(self) -> bool:
        return self.state in ("T", "t", "frozen")


def read_counters(pid: int) -> Counters | None:
    """None if there is no such process."""
    try:
        fields = stat_fields(Path(f"/proc/{pid}"))
    except (FileNotFoundError, ProcessLookupError):
        return None
    state = fields[0]
    return Counters(
        state="frozen" if state in "DS" and _is_frozen(pid) else state,
        started_at_tick=int(fields[19]),
        cpu_s=(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
        major_faults=int(fields[9]),
        resident_bytes=int(fields[21]) * os.sysconf("SC_PAGE_SIZE"),
        read_bytes=_read_bytes(pid),
        exit_code=os.waitstatus_to_exitcode(int(fields[49])) if state == "Z" and len(fields) > 49 else None,
    )


def stat_fields(folder: Path) -> list[str]:
    """The fields of `stat` from the state on. The name before it may hold anything."""
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].decode().split()
    if not fields:
        raise ProcessLookupError(folder)
    return fields


def compiler_cpu_s(pid: int) -> dict[int, float]:
    """CPU time of each compiler among the process's descendants. Costly: it walks all of /proc."""
    times = {}
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.name() in _COMPILERS:
                    times[child.pid] = sum(child.cpu_times()[:2])
    return times


def _read_bytes(pid: int) -> int | None:
    try:
        return int(Path(f"/proc/{pid}/io").read_bytes().split()[1])
    except (OSError, IndexError, ValueError):
        return None


def _is_frozen(pid: int) -> bool:
    """A frozen process shows as merely asleep; only its cgroup tells."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/cgroup").read_text(errors="replace").splitlines():
            _, controller, group = line.split(":", 2)
            if controller == "freezer" and _has(f"/sys/fs/cgroup/freezer{group}/freezer.state", "FROZEN"):
                return True
            if not controller and _has(f"/sys/fs/cgroup{group}/cgroup.events", "frozen 1"):
                return True
    return False


def _has(path: str, text: str) -> bool:
    try:
        return text in Path(path).read_text()
    except OSError:
        return False
