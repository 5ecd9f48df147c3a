"""Reads the records of collectives that a job's ranks save in the run's private folder."""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from stallwatch.probes import procfs
from stallwatch.probes.collective_record import MALFORMED, RankRecord, RecordBuilder
from stallwatch.probes.deadline import Unavailable
from stallwatch.probes.flight_recorder import MAX_DUMP_BYTES, load_plain_data
from stallwatch.probes.source import with_guards

_MAX_RECORDS = 256
_MAX_KEPT_OF_THE_DEAD = 64
_POLL_S = 0.1
_QUIET_US = 2_000_000


@dataclass(frozen=True)
class Saved:
    record: RankRecord
    pid: int | None
    """None if it is none of the processes that were asked about."""


@dataclass(frozen=True)
class _File:
    content: dict[str, Any]
    pid: int | None
    rank: int
    saved_ns: int

    @property
    def world(self) -> tuple[str, int]:
        return self.content["world"], self.rank - self.content["rank"]


def read_records(folder: Path, ranks: Mapping[int, int | None], patience_s: float = 0) -> list[Saved]:
    """Return the latest record of each rank. `ranks` has our number for each live process, by pid, if it is known.

    With patience, the ranks are asked to save now. A record that they don't confirm in that time isn't current.
    """
    folder = folder / "ranks"
    pids = {procfs.inner_pid(pid): pid for pid in ranks}
    asked_ns = _ask(folder, pids, patience_s) if patience_s and folder.is_dir() else None
    files = []
    for path in _newest_first(folder)[:_MAX_RECORDS]:
        with contextlib.suppress(OSError, Unavailable, zlib.error, *MALFORMED):
            saved_ns, pid = path.stat().st_mtime_ns, pids.get(int(path.name))
            content = load_plain_data(zlib.decompressobj().decompress(path.read_bytes(), MAX_DUMP_BYTES))
            rank = ranks.get(pid or 0)
            files.append(_File(content, pid, int(content["rank"] if rank is None else rank), saved_ns))
    files = [file for file in files if file.pid or not _is_superseded(file, ranks)]
    viewpoint = next(iter(ranks), os.getpid())
    records = []
    for file in _of_the_latest_run(files):
        with contextlib.suppress(Unavailable, *MALFORMED):
            record = _record_in(file, is_confirmed=asked_ns is not None and file.saved_ns >= asked_ns)
            records.append(Saved(replace(record, frames=with_guards(file.pid or viewpoint, record.frames)), file.pid))
    return sorted(records, key=lambda saved: saved.record.rank)


def last_saved_ns(folder: Path) -> int:
    """Return a number that changes with each save. It is 0 if no rank has saved anything."""
    with contextlib.suppress(OSError):
        return (folder / "ranks").stat().st_mtime_ns
    return 0


def remove_old_records(folder: Path, num_kept: int = _MAX_KEPT_OF_THE_DEAD) -> None:
    dead = [path for path in _newest_first(folder / "ranks") if not procfs.name_of(int(path.name))]
    for path in dead[num_kept:]:
        with contextlib.suppress(OSError):
            path.unlink()


def _newest_first(folder: Path) -> list[Path]:
    times = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.isdecimal() and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(OSError):
                    times[Path(entry.path)] = entry.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def _ask(folder: Path, pids: Mapping[int, int], patience_s: float) -> int | None:
    """Wait until each rank that still records has answered, and return when they were asked."""
    deadline = time.monotonic() + patience_s
    with contextlib.suppress(OSError):
        # It may be another user's folder, so no link is followed.
        descriptor = os.open(folder / "wanted", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        with os.fdopen(descriptor, "wb"):
            with contextlib.suppress(PermissionError):
                os.fchown(descriptor, folder.stat().st_uid, -1)
            os.utime(descriptor)
            asked_ns = os.fstat(descriptor).st_mtime_ns
        awaited = [path for path in _newest_first(folder) if _may_answer(pids.get(int(path.name)))]
        while _is_any_older(awaited, asked_ns) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return asked_ns
    return None


def _may_answer(pid: int | None) -> bool:
    if pid is None or procfs.status_field(pid, "State")[:1] in (["T"], ["t"], ["Z"]):
        return False
    return "stallwatch-beat" in procfs.thread_names(pid)


def _is_any_older(paths: Collection[Path], than_ns: int) -> bool:
    return any(path.stat().st_mtime_ns < than_ns for path in paths)


def _is_superseded(file: _File, ranks: Mapping[int, int | None]) -> bool:
    """Return whether the dead rank has been started again. The new process has no record until it joins its group."""
    for pid, rank in ranks.items():
        with contextlib.suppress(psutil.Error):
            if rank == file.rank and psutil.Process(pid).create_time() > file.content["started_at"]:
                return True
    return False


def _of_the_latest_run(files: list[_File]) -> list[_File]:
    """Leave out what an earlier attempt has left, and a second job whose ranks have the same numbers."""
    worlds: dict[tuple[str, int], dict[int, _File]] = {}
    for file in sorted(files, key=lambda file: (file.pid is None, -file.content["started_at"])):
        worlds.setdefault(file.world, {}).setdefault(file.rank, file)
    chosen: dict[int, _File] = {}
    for by_rank in worlds.values():
        began_ns = next(iter(by_rank.values())).content["started_at"] * 1e9
        own = {rank: file for rank, file in by_rank.items() if file.pid or file.saved_ns >= began_ns - 1e9}
        is_running = any(file.pid for file in own.values())
        if not chosen or (is_running and chosen.keys().isdisjoint(own)):
            chosen |= own
    return list(chosen.values())


def _record_in(file: _File, is_confirmed: bool) -> RankRecord:
    content = file.content
    builder = RecordBuilder(file.rank, first_rank=file.world[1])
    for dump in content["dumps"]:
        builder.add_dump(load_plain_data(dump), content["groups"], with_channels=False)
    builder.add_own(content["calls"], content["stacks"])
    builder.add_rpcs(*content["rpcs"])
    ending = content["ending"] if content["ending"] in ("finished", "failed") else None
    record = builder.build(ending=ending)
    # A rank that was killed had stopped calling if it saved the same record for a while.
    was_quiet = file.pid is None and file.saved_ns // 1000 - record.last_call_us >= _QUIET_US
    return replace(record, is_current=(is_confirmed or was_quiet or ending is not None) and not content["is_partial"])
