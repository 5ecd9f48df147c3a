"""Looks for the progress that sends no heartbeat: bytes from the hub, and compilers at work."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from stallwatch.probes.counters import compiler_cpu_s
from stallwatch.probes.hub_cache import read_hub_cache
from stallwatch.probes.sockets import tcp_sockets
from stallwatch.watchdog.progress import Progress

Key = TypeVar("Key")
_MORE_THAN_A_HANDSHAKE_BYTES = 64 * 1024


class Lookout:
    """`look` compares with the look before. It may block on a dead mount, so give it a thread."""

    def __init__(self) -> None:
        self._compilers: dict[int, float] = {}
        self._received: dict[int, int] = {}
        self._partial_files: dict[str, int] = {}

    def look(self, progress: Progress) -> bool:
        front = progress.front
        if front is None or front.pid is None:
            return False
        before, self._compilers = self._compilers, compiler_cpu_s(front.pid)
        compiling = _rose(before, self._compilers)
        repo_folder = progress.fact("hub_repo_folder")
        downloading = front.stage == "download" and repo_folder and self._download_moved(front.pid, Path(repo_folder))
        return bool(compiling or downloading)

    def _download_moved(self, pid: int, repo_folder: Path) -> bool:
        """Whoever holds the model's lock downloads for us too."""
        cache = read_hub_cache(pid, str(repo_folder.parent), [repo_folder.name])
        sockets = tcp_sockets({pid, *(lock.holder_pid for lock in cache.locks)})
        received = {each.inode: each.bytes_received for own in sockets.values() for each in own if each.bytes_received}
        # Retries against a silent hub each bring a handshake and headers, on a new connection.
        moved = _rose(self._partial_files, cache.partial_files) or _rose(
            self._received, received, _MORE_THAN_A_HANDSHAKE_BYTES
        )
        self._received, self._partial_files = received, cache.partial_files
        return moved


def _rose(before: Mapping[Key, float], after: Mapping[Key, float], newcomer_above: float = 0) -> bool:
    return any(value > before.get(key, newcomer_above) for key, value in after.items())
