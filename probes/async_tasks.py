"""The suspended asyncio tasks of a process under `watch`. They have no thread, so py-spy can't see them."""

from __future__ import annotations

import ast
import contextlib
import signal
import time
from pathlib import Path

from stallwatch.probes import procfs
from stallwatch.probes.deadline import Unavailable
from stallwatch.probes.records import load
from stallwatch.probes.stacks import ThreadStack, signal_thread

_MAX_DUMP_BYTES = 4 << 20


def read_tasks(pid: int, timeout_s: float) -> list[ThreadStack]:
    """The hook's handler writes them. Ask only while the main thread is in a wait that Python retries."""
    folder = procfs.inside(pid, str(Path(procfs.environment_of(pid).get("STALLWATCH_HEARTBEAT", "/")).parent))
    has_handler = int((procfs.status_field(pid, "SigCgt") or ["0"])[0], 16) >> (signal.SIGURG - 1) & 1
    if not (has_handler and (folder / "hook-settings").exists()):
        raise Unavailable("only a job that `watch` has prepared shows its asyncio tasks")
    dump, deadline = folder / f"tasks-{procfs.inner_pid(pid)}", time.monotonic() + timeout_s
    dump.unlink(missing_ok=True)
    signal_thread(pid, pid, signal.SIGURG)
    while time.monotonic() < deadline:
        time.sleep(0.02)
        with contextlib.suppress(FileNotFoundError, SyntaxError), dump.open() as file:  # not yet, or half written
            tasks: list[ThreadStack] = load(list[ThreadStack], ast.literal_eval(file.read(_MAX_DUMP_BYTES)))
            dump.unlink()
            return tasks
    raise Unavailable(f"no answer within {timeout_s:g} s")
