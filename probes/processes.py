"""What the kernel says about one process."""

from __future__ import annotations

import contextlib
import re
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

from stallwatch.probes.counters import read_counters, stat_fields
from stallwatch.probes.deadline import Unavailable

# Only what bears on hangs is collected: the rest of an environment is none of a bug report's business.
_RELEVANT_VARIABLE = re.compile(
    r"(NCCL|GLOO|CUDA|NVIDIA|TORCH|PYTORCH|TRITON|HF|OMP|MKL|MASTER|STALLWATCH)_|(?i:(https?|all|no)_proxy$)"
    r"|(RANK|LOCAL_RANK|WORLD_SIZE|HOME|LD_PRELOAD|LD_LIBRARY_PATH)$"
)
_CPU_WINDOW_S = 0.4


@dataclass(frozen=True)
class ProcessState:
    command: str
    state: str
    wait_channel: str | None
    """The kernel function in which the main thread sleeps."""
    tracer_pid: int | None
    cpu_percent: float
    num_threads: int
    num_runnable_threads: int
    environment: dict[str, str]
    """As it was when the process started."""


def inspect_process(pid: int) -> ProcessState:
    folder = Path(f"/proc/{pid}")
    before, began = read_counters(pid), time.monotonic()
    time.sleep(_CPU_WINDOW_S)
    after = read_counters(pid)
    if before is None or after is None:
        raise Unavailable("the process is gone")
    thread_states = _thread_states(folder)
    tracer = re.search(r"^TracerPid:\s*([1-9]\d*)", _text(folder / "status"), re.MULTILINE)
    variables = (entry.partition("=") for entry in _text(folder / "environ").split("\0"))
    return ProcessState(
        command=command_of(pid),
        state=after.state,
        wait_channel=_text(folder / "wchan").removeprefix("0") or None,
        tracer_pid=int(tracer[1]) if tracer else None,
        cpu_percent=round(100 * (after.cpu_s - before.cpu_s) / (time.monotonic() - began), 1),
        num_threads=len(thread_states),
        num_runnable_threads=thread_states.count("R"),
        environment={name: value for name, _, value in variables if _RELEVANT_VARIABLE.match(name)},
    )


def command_of(pid: int) -> str:
    arguments = _text(Path(f"/proc/{pid}/cmdline")).rstrip("\0")
    return shlex.join(arguments.split("\0")) if arguments else ""


def _thread_states(folder: Path) -> list[str]:
    states = []
    for thread in (folder / "task").iterdir():
        with contextlib.suppress(OSError):
            states.append(stat_fields(thread)[0])
    return states


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return ""
