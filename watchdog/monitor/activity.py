"""Tells from two readings of a job, some seconds apart, whether it moved. It needs no heartbeats."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from stallwatch.probes import procfs
from stallwatch.probes.counters import Counters, compiler_cpu_s, read_counters, read_positions
from stallwatch.probes.deadline import run_in_daemon_thread
from stallwatch.probes.hub_cache import HubCache, cache_folder, partial_files_of, read_hub_cache
from stallwatch.probes.sockets import Connection, tcp_sockets
from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.engines.frames import stage_in, wait_in
from stallwatch.watchdog.engines.profile import Wait
from stallwatch.watchdog.model.evidence import Evidence, Movement, Process
from stallwatch.watchdog.model.progress import Member
from stallwatch.watchdog.wait_graph.processes import (
    FOR_PEERS,
    IDLE,
    gpus_of,
    relevant_frames,
    uses_nccl,
    waits_of_its_threads,
)

Key = TypeVar("Key")
_READ_BYTES = 16 * 1024  # more than polling a store amounts to
_WRITTEN_BYTES = 256 * 1024  # more than "still waiting" lines amount to
_MEMORY_BYTES = 4 << 20
_MORE_THAN_KEEPALIVES_BYTES = 32 * 1024
_HUB_CACHE_S = 0.5
_FETCHERS = re.compile(r"(\S*/)?(aria2c|curl|git-lfs|git-remote-https?|rclone|rsync|s5cmd|wget)( |$)")


@dataclass(frozen=True)
class Reading:
    """The mappings are by pid, but for `partial_files`, which is by path."""

    at: float
    counters: Mapping[int, Counters]
    sockets: Mapping[int, list[Connection]]
    positions: Mapping[int, Mapping[str, int]]
    compilers: Mapping[int, float]
    """CPU time of the job's own."""
    lock_holders_compilers: Mapping[int, float]
    lock_holders: tuple[int, ...]
    partial_files: Mapping[str, int]
    downloaders: Mapping[int, list[str]]
    """The hub client's partial files that each has open."""

    @property
    def own_files(self) -> dict[str, int]:
        """The others in the cache may be any job's."""
        paths = (path for own in self.downloaders.values() for path in own)
        return {path: self.partial_files[path] for path in paths if path in self.partial_files}


class Reader:
    def __init__(self) -> None:
        self._cache: Future[HubCache] | None = None

    def read(self, members: list[Member], with_hub_cache: bool = True, with_other_compilers: bool = False) -> Reading:
        """The first member is the top of the job."""
        pids = [member.pid for member in members if member.pid]
        cache = self._hub_cache(members) if with_hub_cache else HubCache([], {})
        holders = tuple({lock.holder_pid for lock in cache.locks} - set(pids))
        return Reading(
            at=time.monotonic(),
            counters={pid: counters for pid in pids if (counters := read_counters(pid))},
            sockets=tcp_sockets([*pids, *holders]),
            positions={pid: read_positions(pid) for pid in pids},
            compilers=compiler_cpu_s(pids[0]),
            lock_holders_compilers=compiler_cpu_s(None) if with_other_compilers else {},
            lock_holders=holders,
            partial_files=cache.partial_files,
            downloaders={pid: files for pid in pids if (files := partial_files_of(pid))},
        )

    def _hub_cache(self, members: list[Member]) -> HubCache:
        """On a dead mount only one read is ever left hanging."""
        if self._cache is None or self._cache.done():
            vantage = next((member for member in members if member.role != "helper"), members[0])
            self._cache = run_in_daemon_thread(partial(read_hub_cache, vantage.pid or 0, *hub_location(members)))
        has_answer = wait([self._cache], _HUB_CACHE_S).done and not self._cache.exception()
        return self._cache.result() if has_answer else HubCache([], {})


def movements(evidence: Evidence, before: Reading, after: Reading) -> list[Movement]:
    found = [movement for each in evidence.processes for movement in _of_process(each, evidence, before, after)]
    waits = {wait_in(relevant_frames(process)) for process in evidence.processes}
    # Whoever holds a lock that the job waits for works for the job too.
    another_builds = _worked(before.lock_holders_compilers, after.lock_holders_compilers)
    if compiled(before, after) or (another_builds and any(map(_waits_for_a_build, evidence.processes))):
        found.append(Movement("compile"))
    waits_for_a_lock = _waits_in_any_thread(evidence, Wait.FILE_LOCK)
    fetched = downloaded_bytes(before, after) if waits_for_a_lock else _rise(before.own_files, after.own_files)
    if fetched and not waits.isdisjoint((Wait.FILE_LOCK, Wait.HUB)):
        found.append(Movement("download", None, fetched / (after.at - before.at)))
    return found


def _waits_for_a_build(process: Process) -> bool:
    frames = relevant_frames(process)
    return wait_in(frames) in (Wait.BUILD_LOCK, Wait.FILE_LOCK) and stage_in(frames) != "download"


def _waits_in_any_thread(evidence: Evidence, wait: Wait) -> bool:
    return any(wait_in(thread.frames) is wait for process in evidence.processes for thread in process.threads)


def compiled(before: Reading, after: Reading) -> bool:
    return _worked(before.compilers, after.compilers)


def downloaded_bytes(before: Reading, after: Reading, *pids: int) -> float:
    """By these processes, and by whoever holds a lock in the hub cache."""
    received = sum(_received(before, after, pid) for pid in (*pids, *after.lock_holders))
    return received or _rise(before.partial_files, after.partial_files)


def _worked(before: Mapping[int, float], after: Mapping[int, float]) -> bool:
    return bool(_rise(before, after) or after.keys() - before.keys())


def _of_process(process: Process, evidence: Evidence, before: Reading, after: Reading) -> Iterator[Movement]:
    pid, seconds = process.member.pid or 0, after.at - before.at
    if pid not in before.counters or pid not in after.counters:
        return
    old, new = before.counters[pid], after.counters[pid]
    samples = [frames for frames in (*process.earlier_stacks, process.main_frames) if frames]
    waits = {wait_in(frames) for frames in (*samples, relevant_frames(process))} if samples else set()
    if Wait.REQUESTS in waits and not process.member.is_worker:
        sockets = after.sockets.get(pid)
        if process.member.role != "process" or sockets is None or any(own.state == "listening" for own in sockets):
            return  # an HTTP front stirs for every health check, also in front of a hung engine
        waits = {Wait.HTTP}  # an event loop that serves nobody is a client's
    waits |= waits_of_its_threads(process) & {None, Wait.HTTP}
    fetches = pid in after.downloaders or (process.state and _FETCHERS.match(process.state.command))
    received = _received(before, after, pid, process.variable("MASTER_PORT"))
    if received and (fetches or not waits.isdisjoint((Wait.HUB, Wait.HTTP))):
        yield Movement("download", pid, received / seconds)
    elif process.member.is_worker and Wait.RENDEZVOUS not in waits:  # there, ranks poll the store
        if received > (_MORE_THAN_KEEPALIVES_BYTES if uses_nccl(process) else 0):
            yield Movement("peers", pid, received / seconds)
    elif received > _MORE_THAN_KEEPALIVES_BYTES:
        yield Movement("download", pid, received / seconds)

    if waits and waits <= {*FOR_PEERS, *IDLE} and not _moves_between(samples):
        if any(gpu.memory_busy_percent for gpu in gpus_of(process, evidence)) and not waits <= set(IDLE):
            yield Movement("gpu", pid)
        return  # what a waiting process reads and writes is polling
    read = new.bytes_read_since(old)
    advanced = _rise(before.positions.get(pid, {}), after.positions.get(pid, {}))
    if advanced or read >= _READ_BYTES or new.major_faults > old.major_faults:
        paged_in = new.resident_bytes - old.resident_bytes if new.major_faults > old.major_faults else 0
        yield Movement("reads", pid, max(read, advanced, paged_in) / seconds)
    if (written := (new.written_bytes or 0) - (old.written_bytes or 0)) >= _WRITTEN_BYTES:
        yield Movement("writes", pid, written / seconds)
    if (grown := new.resident_bytes - old.resident_bytes) >= _MEMORY_BYTES and new.has_touched_pages_since(old):
        yield Movement("memory", pid, grown / seconds)
    if _moves_between(samples) and new.cpu_s > old.cpu_s:
        yield Movement("stacks", pid)


def place_of(frames: list[Frame]) -> Wait | tuple[str, ...]:
    return wait_in(frames) or tuple(frame.function for frame in frames)


def _moves_between(samples: list[list[Frame]]) -> bool:
    """Between pieces of work, that is. A polling loop moves too, but only within one function or one wait."""
    places = set(map(place_of, samples))
    return len(places) > (2 if places & {*IDLE, Wait.FILE_LOCK, Wait.HUB} else 1)


def _received(before: Reading, after: Reading, pid: int, store_port: str | None = None) -> int:
    """On connections that lasted. A retry's new connection brings a handshake and nothing more."""

    def counts(reading: Reading) -> dict[int, int]:
        return {
            each.inode: each.bytes_received
            for each in reading.sockets.get(pid, [])
            if each.bytes_received and store_port not in (str(each.local_port), each.peer.rpartition(":")[2])
        }

    old, new = counts(before), counts(after)
    return int(_rise(old, new)) + sum(
        n for inode, n in new.items() if inode not in old and n > _MORE_THAN_KEEPALIVES_BYTES
    )


def _rise(before: Mapping[Key, float], after: Mapping[Key, float]) -> float:
    return sum(max(value - before[key], 0) for key, value in after.items() if key in before)


def hub_location(members: list[Member]) -> tuple[str, list[str]]:
    """The job's hub cache, and its model's folder there if that is known."""
    if named := next((Path(m.facts["hub_repo_folder"]) for m in members if "hub_repo_folder" in m.facts), None):
        return str(named.parent), [named.name]
    pid = next((member.pid for member in members if member.pid and member.role != "helper"), None)
    return (cache_folder(procfs.environment_of(pid), procfs.command_of(pid)) if pid else ""), []
