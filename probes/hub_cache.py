"""Locks and partial files of one model in the Hugging Face cache. It never takes a lock to find out."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from stallwatch.probes.deadline import python_module, run_tool
from stallwatch.probes.processes import command_of


@dataclass(frozen=True)
class HeldLock:
    path: str
    holder_pid: int | None
    """None if it is in another pid namespace."""
    holder_command: str


@dataclass(frozen=True)
class HubCache:
    locks: list[HeldLock]
    partial_files: dict[str, int]
    """Path to size in bytes."""


def inspect_hub_cache(repo_folder: str, timeout_s: float) -> HubCache:
    """In a child, because the cache is often on a network mount, and that may be the fault."""
    found = json.loads(run_tool(python_module(__name__, repo_folder), timeout_s))
    return HubCache([HeldLock(**lock) for lock in found["locks"]], found["partial_files"])


def read_hub_cache(repo_folder: Path) -> HubCache:
    holders = _lock_holders()
    locks, partial_files = [], {}
    for path in sorted((repo_folder.parent / ".locks" / repo_folder.name).glob("*.lock")):
        with contextlib.suppress(OSError):
            found = path.stat()
            on_inode = holders.get(found.st_ino, {})
            # btrfs and overlays give stat another device number than /proc/locks has.
            pid = on_inode.get(found.st_dev) or next((pid for pid in on_inode.values() if _has_open(pid, path)), None)
            if pid is not None or found.st_dev in on_inode:
                locks.append(HeldLock(str(path), pid, command_of(pid) if pid else ""))
    for path in (repo_folder / "blobs").glob("*.incomplete"):
        with contextlib.suppress(OSError):
            partial_files[str(path)] = path.stat().st_size
    return HubCache(locks, partial_files)


def _lock_holders() -> dict[int, dict[int, int]]:
    """Inode to device to pid, which is 0 where the kernel doesn't tell."""
    holders: dict[int, dict[int, int]] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            with contextlib.suppress(ValueError):
                _, _kind, _, _, pid, file, _, _ = line.split()  # a waiter's line has one word more
                major, minor, inode = file.split(":")
                holders.setdefault(int(inode), {})[os.makedev(int(major, 16), int(minor, 16))] = max(int(pid), 0)
    return holders


def _has_open(pid: int, path: Path) -> bool:
    try:
        return any(fd.readlink() == path.resolve() for fd in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:
        return False


if __name__ == "__main__":
    json.dump(asdict(read_hub_cache(Path(sys.argv[1]))), sys.stdout)
