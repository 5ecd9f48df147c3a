"""Which processes of this host belong to one Ray job. Workers are the raylet's children, and not the driver's.

Ray isn't asked: a hung cluster wouldn't answer. The logs that its processes hold open name the session and the job.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from stallwatch.probes import procfs

_DRIVER_LOG = re.compile(r"(.*/logs)/python-core-driver-([0-9a-f]{8})f+_(\d+)\.log")
_WORKER_LOG = re.compile(r"(.*/logs)/worker-[0-9a-f]+-([0-9a-f]{8})-(\d+)\.out")
_NO_JOB_YET = "ffffffff"  # a worker that was started ahead of need notes its job in the log instead
_LOG_HEAD_BYTES = 4096


@dataclass(frozen=True)
class RayJob:
    logs: str
    number: str
    network: str | None


def ray_job_of(pid: int) -> RayJob | None:
    """For a driver or a worker. Their children inherit open files, but not the pid in the name."""
    for path in procfs.open_files(pid).values():
        found = _DRIVER_LOG.fullmatch(path) or _WORKER_LOG.fullmatch(path)
        if found and int(found[3]) == procfs.inner_pid(pid):
            number = _job_noted_in(pid, path) if found[2] == _NO_JOB_YET else found[2]
            return RayJob(found[1], number, procfs.namespace_of(pid, "net")) if number else None
    return None


def ray_colleagues(pids: Iterable[int]) -> list[int]:
    """The drivers and workers here of any Ray job that these take part in."""
    jobs = set(filter(None, map(ray_job_of, pids)))
    return [pid for pid in procfs.pids() if ray_job_of(pid) in jobs] if jobs else []


def _job_noted_in(pid: int, path: str) -> str | None:
    with contextlib.suppress(OSError), procfs.inside(pid, path).open("rb") as log:
        if noted := re.search(rb"^:job_id:([0-9a-f]{8})$", log.read(_LOG_HEAD_BYTES), re.MULTILINE):
            return noted[1].decode()
    return None
