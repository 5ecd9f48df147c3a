"""Earlier starts on this host, in one small private file. Its calls can block on a dead mount."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import shlex
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from stallwatch.probes import procfs
from stallwatch.probes.records import load
from stallwatch.watchdog.output.store import prepare_folder, state_folder, write_privately
from stallwatch.watchdog.redaction.redact import redact_for

MAX_STARTS = 200
MAX_STARTS_OF_A_COMMAND = 10
_MAX_BYTES = 256 * 1024
# A scheduler changes these from one start to the next, and they don't change the work.
_PLACEMENT = re.compile(r" --(?:[\w-]*[-_])?(?:port|host|addr|address|endpoint|rdzv[-_]id)[= ]\S+")


@dataclass(frozen=True)
class Start:
    command: str
    """A hash, since a command line may hold secrets."""
    host: str
    boot_id: str
    """Each new container has a new host name, but shares this with its host."""
    seconds: dict[str, float] = field(default_factory=dict)
    """On the critical path, by stage."""
    cold_caches: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, command: Sequence[str]) -> Start:
        digest = hashlib.sha256(redact_for(_PLACEMENT.sub("", shlex.join(command))).encode(errors="replace"))
        return cls(digest.hexdigest()[:16], socket.gethostname(), procfs.text("/proc/sys/kernel/random/boot_id")[:36])

    def is_like(self, other: Start) -> bool:
        return self.command == other.command and (self.host == other.host or "" != self.boot_id == other.boot_id)


def starts_like(start: Start) -> list[Start]:
    """Oldest first."""
    return list(filter(start.is_like, _read()))


def remember(start: Start) -> None:
    starts = [*_read(), start]
    outdated = {id(each) for each in list(filter(start.is_like, starts))[:-MAX_STARTS_OF_A_COMMAND]}
    kept = [asdict(each) for each in starts if id(each) not in outdated][-MAX_STARTS:]
    with contextlib.suppress(OSError, RuntimeError):  # many containers have no home to write to
        prepare_folder(_path().parent)
        write_privately(_path(), json.dumps(kept).encode())


def _read() -> list[Start]:
    with contextlib.suppress(OSError, RuntimeError, ValueError), _path().open("rb") as file:
        return list(load(list[Start], json.loads(file.read(_MAX_BYTES))))
    return []


def _path() -> Path:
    return state_folder() / "starts.json"
