"""The file systems that a job depends on, and build locks left in its caches. This can block on a dead mount."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stallwatch.probes import procfs
from stallwatch.probes.hub_cache import cache_folder, user_caches


@dataclass(frozen=True)
class FileSystem:
    purpose: str
    path: str
    kind: str
    options: str
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Storage:
    file_systems: list[FileSystem]
    build_locks: dict[str, float]
    """Path to age in seconds. These lock by existing, so a killed build leaves them behind."""


def read_storage(pid: int, hub_cache: str | None = None) -> Storage:
    environment = procfs.environment_of(pid)
    places = {
        "hub cache": hub_cache or cache_folder(environment, procfs.command_of(pid)),
        "shared memory": "/dev/shm",
        "temporary files": environment.get("TMPDIR", "/tmp"),
    }
    in_use = [*procfs.open_files(pid).values(), *procfs.mapped_files(pid)]
    if weights := next((path for path in in_use if path.endswith((".safetensors", ".bin", ".gguf"))), None):
        places["weights"] = weights
    found = [_file_system(pid, purpose, path) for purpose, path in places.items()]
    return Storage([each for each in found if each], _build_locks(pid, environment))


def _file_system(pid: int, purpose: str, path: str) -> FileSystem | None:
    mounts = {words[1]: words for words in map(str.split, procfs.text(f"/proc/{pid}/mounts").splitlines())}
    levels = [path, *map(str, PurePosixPath(path).parents)]
    mount = next((mounts[level] for level in levels if level in mounts), ["", "", "unknown", ""])
    for level in levels:  # a cache needn't exist yet
        with contextlib.suppress(OSError):
            space = os.statvfs(procfs.inside(pid, level))
            sizes = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
            return FileSystem(purpose, path, mount[2], mount[3][:200], *sizes)
    return None


def _build_locks(pid: int, environment: dict[str, str]) -> dict[str, float]:
    caches = user_caches(environment)
    searches = {
        environment.get("TORCH_EXTENSIONS_DIR") or f"{caches}/torch_extensions": ("*/lock", "*/*/lock"),
        f"{caches}/flashinfer": ("*/cached_ops/*/lock", "*/*/cached_ops/*/lock"),
        "/tmp/aiter_configs": ("*.lock",),
    }
    ages: dict[str, float] = {}
    for folder, patterns in searches.items():
        for lock in (lock for pattern in patterns for lock in _glob(procfs.inside(pid, folder), pattern)):
            with contextlib.suppress(OSError):
                ages[procfs.as_seen_inside(lock)] = round(time.time() - lock.stat().st_mtime)
    return ages


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return list(folder.glob(pattern))
    except OSError:
        return []
