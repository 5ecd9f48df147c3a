"""Python stacks of another process, without pausing it and without its variables."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

from stallwatch.probes import procfs
from stallwatch.probes.counters import read_counters
from stallwatch.probes.deadline import Unavailable, run_tool

_ATTEMPTS = 3  # a read of a running process can be torn
_DUMP_WAIT_S = 0.5
_REMEDIES = {
    "can't be run": " Install it with `pip install py-spy`.",
    "(?i)permission|not permitted": " Run as root, or grant SYS_PTRACE (`--cap-add SYS_PTRACE` in Docker).",
}
_DUMPED_FRAME = re.compile(r'  File "(?P<file>.*)", line (?P<line>\d+|\?+) in (?P<function>.*)')


@dataclass(frozen=True)
class Frame:
    function: str
    file: str
    line: int


@dataclass(frozen=True)
class ThreadStack:
    name: str
    frames: list[Frame]
    """Innermost first."""


def read_stacks(pid: int, timeout_s: float, dump_file: str | None = None) -> list[ThreadStack]:
    """The main thread comes first. `dump_file` is where the process's faulthandler writes on SIGURG."""
    try:
        return _ask_py_spy(pid, timeout_s - _DUMP_WAIT_S if dump_file else timeout_s)
    except Unavailable as error:
        if dump_file and (threads := _ask_faulthandler(pid, Path(dump_file))):
            return threads
        remedy = next((words for sign, words in _REMEDIES.items() if re.search(sign, str(error))), "")
        raise Unavailable(f"py-spy: {error}{remedy}") from None


def read_native_stack(pid: int, timeout_s: float) -> list[Frame]:
    """The main thread with its C frames. This pauses the process, and hangs on a thread in state D or T."""
    threads = _dump(pid, "--native", timeout_s)
    return threads[0].frames if threads else []


def parse_py_spy(dump: str) -> list[ThreadStack]:
    threads = [
        ThreadStack(
            thread.get("thread_name") or f"thread {thread['thread_id']:#x}",
            [Frame(frame["name"][:200], frame["filename"], frame["line"]) for frame in thread["frames"]],
        )
        for thread in reversed(json.loads(dump))  # oldest first, for when no thread has a name
    ]
    return sorted(threads, key=lambda thread: thread.name != "MainThread")


def parse_faulthandler(dump: str) -> list[ThreadStack]:
    threads: list[ThreadStack] = []
    for line in dump.splitlines():
        if header := re.match(r"(?:Current t|T)hread (0x[0-9a-f]+)", line):
            threads.append(ThreadStack(f"thread {header[1]}", []))
        elif threads and (frame := _DUMPED_FRAME.fullmatch(line)):
            number = int(frame["line"]) if frame["line"].isdecimal() else 0
            threads[-1].frames.append(Frame(frame["function"], frame["file"], number))
    return threads[::-1]


def _py_spy() -> str:
    """Beside this interpreter first: a venv that isn't activated isn't on the PATH."""
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"


def _dump(pid: int, manner: str, timeout_s: float) -> list[ThreadStack]:
    output = run_tool([_py_spy(), "dump", manner, "--json", "--pid", str(pid)], round(timeout_s, 1))
    try:
        return parse_py_spy(output)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Unavailable("its output is no stack dump") from None


def _ask_py_spy(pid: int, timeout_s: float) -> list[ThreadStack]:
    deadline = time.monotonic() + timeout_s
    for _ in range(_ATTEMPTS - 1):
        try:
            return _dump(pid, "--nonblocking", deadline - time.monotonic())
        except Unavailable:
            if deadline - time.monotonic() < 0.2:
                raise
    return _dump(pid, "--nonblocking", deadline - time.monotonic())


def _expects_the_signal(pid: int, dump_file: Path) -> bool:
    """The pid may be another's by now. Where its files are hidden from us, its handlers have to do."""
    if files := procfs.open_files(pid):
        return any(Path(path).name == dump_file.name for path in files.values())
    return bool(int((procfs.status_field(pid, "SigCgt") or ["0"])[0], 16) >> (signal.SIGURG - 1) & 1)


def _ask_faulthandler(pid: int, dump_file: Path) -> list[ThreadStack]:
    counters = read_counters(pid)
    if counters is None or counters.is_stopped or not _expects_the_signal(pid, dump_file):
        return []
    dump = ""
    with contextlib.suppress(OSError), dump_file.open(errors="replace") as file:
        file.seek(0, os.SEEK_END)
        os.kill(pid, signal.SIGURG)
        deadline = time.monotonic() + _DUMP_WAIT_S
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = file.read()
            if dump and not more:
                break
            dump += more
    return parse_faulthandler(dump)
