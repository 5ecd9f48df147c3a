"""Starts and ends child processes, and separates a job's from our own. As a subreaper we adopt the job's orphans."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from stallwatch.probes import procfs

GPU_TEARDOWN_S = 120
"""How long a killed process may take to go. Freeing its GPU memory alone can take over 30 s."""
_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT_S = 5
_MAX_GENERATIONS = 64
_RLIMIT_LOCKS = 10
ignored_signals: set[int] = set()
"""Those that we inherited as ignored and have had to handle. Children inherit them as ignored."""
_started: dict[int, subprocess.Popen[Any]] = {}
_inherited: set[psutil.Process] = set()
"""Our children from before `exec`: an entrypoint's sidecar, or the `tee` of `2> >(tee log)`."""


def start(command: str | Sequence[str], **options: Any) -> subprocess.Popen[Any]:
    for pid, earlier in _started.copy().items():
        if earlier.returncode is not None:
            _started.pop(pid, None)
    if ignored_signals:
        options.setdefault("preexec_fn", lambda: _ignore(ignored_signals - {signal.SIGCHLD}))
    child = subprocess.Popen(command, **options)
    _started[child.pid] = child
    return child


def start_job(command: Sequence[str], is_users: bool = True, **options: Any) -> subprocess.Popen[Any]:
    """Its orphans can be recognized later. A user's command gets SIGCHLD as we inherited it."""
    limit = _job_limit()

    def set_up() -> None:
        _ignore(ignored_signals if is_users else ignored_signals - {signal.SIGCHLD})
        _set_limit(limit)

    return start(command, preexec_fn=set_up, **options)


def keep_exit_statuses() -> None:
    """While SIGCHLD is ignored the kernel discards them, and every child seems to have exited with 0."""
    if signal.signal(signal.SIGCHLD, signal.SIG_DFL) is signal.SIG_IGN:
        ignored_signals.add(signal.SIGCHLD)


def _ignore(numbers: set[int]) -> None:
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)


def adopt_orphans() -> None:
    """So that we can wait until their GPU memory is free, and leave no zombies. Call it before starting a job."""
    _inherited.update(psutil.Process().children(recursive=True))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


@functools.cache
def _job_limit() -> tuple[int, int]:
    """The job's processes differ from all others that we may adopt in their limit on file locks.

    Linux ignores that limit, and it survives `env -i`, `setsid` and a new process title. The change is made to us,
    unless we may adopt processes that don't descend from us: a sidecar's, or as PID 1 those of `docker exec`.
    """
    import resource  # Windows has none, and imports this module

    soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
    changed = (max((1 << 62 if soft == resource.RLIM_INFINITY else soft) - os.getpid(), 0), hard)
    if os.getpid() == 1 or _inherited:
        return changed
    _set_limit(changed)
    return soft, hard


def _set_limit(limit: tuple[int, int]) -> None:
    import resource

    with contextlib.suppress(OSError, ValueError):  # a sandbox may refuse
        resource.setrlimit(_RLIMIT_LOCKS, limit)


def is_ours(pid: int) -> bool:
    """Whether it descends from this process, as all of a job does once we adopt its orphans."""
    for _ in range(_MAX_GENERATIONS):
        pid = int((procfs.status_field(pid, "PPid") or ["0"])[0])
        if pid in (0, os.getpid()):
            break
    return pid == os.getpid()


def kill_on_hangup(lifeline: int) -> None:
    """Has the kernel kill the caller's process group once the pipe's other end closes, as it does when we die.

    It is for `preexec_fn`: a parent that did this afterwards could be killed first.
    """
    import fcntl  # Windows has none, and imports this module

    with contextlib.suppress(OSError):  # a sandbox may refuse
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def reap_orphans() -> dict[int, int]:
    """Their exit codes by pid, negative for a signal."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if own := _running(ended.si_pid):
                if own.poll() is None:  # another thread is collecting it
                    break
            else:
                codes[ended.si_pid] = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
    return codes


def processes_of(job: subprocess.Popen[Any]) -> list[psutil.Process]:
    """Those that descend from it, and its orphans. Parents come first."""
    found, theirs = [], {os.getpid()}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            parent, own = process.ppid(), _running(process.pid)
            is_adopted = parent == os.getpid() and own is None
            if parent in theirs and own in (None, job) and not (is_adopted and _is_unrelated(process)):
                found.append(process)
                theirs.add(process.pid)
    return found


def _is_unrelated(orphan: psutil.Process) -> bool:
    """See `_job_limit`."""
    theirs, ours = (re.findall("Max file locks.*", procfs.text(f"/proc/{pid}/limits")) for pid in (orphan.pid, "self"))
    return orphan in _inherited or (bool(ours) and theirs == ours)


def family_of(child: subprocess.Popen[Any]) -> list[psutil.Process]:
    try:
        top = psutil.Process(child.pid)
        return [top, *top.children(recursive=True)] if child.poll() is None else []
    except psutil.Error:
        return []


def kill_all(find: Callable[[], list[psutil.Process]]) -> list[int]:
    """Repeats until none is left, since a process may fork as it is killed. Returns the pids that would not die."""
    deadline = time.monotonic() + _KILL_WAIT_S
    while (left := find()) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
        reap_orphans()
    return [process.pid for process in left]


def remaining(pids: Sequence[int]) -> list[int]:
    """Those of these descendants that haven't gone yet."""
    reap_orphans()
    return [pid for pid in pids if is_ours(pid)]


def shell_status(exit_code: int) -> int:
    return exit_code if exit_code >= 0 else 128 - exit_code


def _running(pid: int) -> subprocess.Popen[Any] | None:
    child = _started.get(pid)
    return child if child and child.returncode is None else None
