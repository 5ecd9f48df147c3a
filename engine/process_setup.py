"""Sets a process's title, registers it with the watchdog, and reports its imports as progress."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import sys
from collections.abc import Callable, Iterator

from stallwatch.probes import stack_dumper
from stallwatch.watchdog import heartbeat

PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_PTRACER = 0x59616D61
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def prctl(option: int, argument: int | bytes) -> None:
    ctypes.CDLL(None).prctl(option, argument if isinstance(argument, bytes) else ctypes.c_ulong(argument), 0, 0, 0)


def return_large_blocks() -> None:
    """Makes glibc unmap each large block when it is freed. By default every thread comes to keep its own for good."""
    with contextlib.suppress(AttributeError):  # musl has no mallopt, and unmaps them anyway
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def keep_freed_blocks() -> None:
    """Make glibc keep a step's activations for the next layer. By default it may fault them in again for each."""
    with contextlib.suppress(AttributeError):  # as above
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def release_free_memory() -> None:
    with contextlib.suppress(AttributeError):  # as above
        ctypes.CDLL(None).malloc_trim(0)


def kill_on_hangup(lifeline: int, pid: int) -> None:
    """Have the kernel send SIGKILL when the pipe's other end closes, as it does when the API server dies.

    That also ends a rank which is stopped or holds the GIL. PR_SET_PDEATHSIG wouldn't do: it follows the
    parent *thread*, and a rank's parent needn't be the API server.
    """
    with contextlib.suppress(OSError):  # a sandbox may refuse; the rank then ends when it finds its link closed
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
        fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def set_title(title: str) -> None:
    prctl(_PR_SET_NAME, title.encode())


def register_process(role: str, rank: int | None = None, generation: int = 0) -> None:
    if rank is not None:
        set_title(f"stallwatch-r{rank}")
    heartbeat.describe(role=role, rank=rank, generation=generation)
    if (watchdog_pid := heartbeat.watchdog_pid(outermost=True)) is not None:
        prctl(_PR_SET_PTRACER, watchdog_pid)  # under Yama, lets the watchdog's py-spy in and nobody else
        stack_dumper.start()  # for where ptrace is forbidden


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The `import` stage. Each module is progress, so imports from a slow disk aren't taken for a hang."""
    with heartbeat.stage("import", unit="modules") as progress, counting_imports(progress.advance):
        yield


@contextlib.contextmanager
def counting_imports(on_module: Callable[[], None]) -> Iterator[None]:
    class Counter:
        def find_spec(self, *_: object, **__: object) -> None:
            on_module()

    counter = Counter()
    sys.meta_path.insert(0, counter)
    try:
        yield
    finally:
        # A new list, because other threads may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not counter]
