"""What a process is doing, read from its stacks.

Busy is not progress: a rank in a hung collective spins at full speed. So it matters whether a stack
shows a wait that we know, or code that may be computing.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.evidence import Evidence, Process

_BUSY_CPU_PERCENT = 10
_STANDARD_LIBRARY = re.compile(r"^<frozen|/python3\.\d+/(?!site-packages|dist-packages)")


class Wait(Enum):
    COLLECTIVE = "in a collective"
    RENDEZVOUS = "at the rendezvous"
    DEVICE = "for its GPU"
    MESSAGE = "for a message from another process"
    FILE_LOCK = "for a file lock"
    HUB = "for the hub"
    PARKED = "for work"


FOR_PEERS = (Wait.COLLECTIVE, Wait.RENDEZVOUS, Wait.DEVICE)


@dataclass(frozen=True)
class _Sign:
    wait: Wait
    file: str
    functions: tuple[str, ...] = ()  # none: any
    on_top: bool = True  # else anywhere in the stack

    def shown_by(self, frames: list[Frame]) -> bool:
        return any(
            self.file in frame.file and (not self.functions or frame.function.rpartition(".")[2] in self.functions)
            for frame in (frames[:1] if self.on_top else frames)
        )


_SIGNS = (
    _Sign(Wait.FILE_LOCK, "/filelock/", on_top=False),
    _Sign(Wait.HUB, "/huggingface_hub/file_download.py", ("get_hf_file_metadata", "hf_hub_download"), on_top=False),
    _Sign(Wait.RENDEZVOUS, "/torch/distributed/rendezvous.py"),
    _Sign(Wait.COLLECTIVE, "/torch/distributed/distributed_c10d.py"),
    _Sign(Wait.COLLECTIVE, "/engine/ranks/group.py", ("connect",)),
    _Sign(Wait.DEVICE, "/torch/cuda/", ("synchronize", "replay")),
    _Sign(Wait.MESSAGE, "/multiprocessing/connection.py"),
    _Sign(Wait.PARKED, "/asyncio/base_events.py", ("_run_once",)),
    _Sign(Wait.PARKED, "/concurrent/futures/", ("_worker",)),
    _Sign(Wait.PARKED, "/threading.py", ("wait",)),
    _Sign(Wait.PARKED, "/engine/front/engine.py", ("_send_outbox",)),
)


def wait_shown_by(frames: list[Frame]) -> Wait | None:
    frames = [frame for frame in frames if not frame.file.endswith("/selectors.py")]  # its caller tells more
    return next((sign.wait for sign in _SIGNS if sign.shown_by(frames)), None)


def telling_frames(process: Process) -> list[Frame]:
    """A rank works on its main thread. The front's main thread only waits, for the ranks or its own threads."""
    if process.member.rank is None:
        for wanted in (Wait.HUB, Wait.FILE_LOCK, None):
            for thread in process.threads:
                if thread.frames and wait_shown_by(thread.frames) is wanted:
                    return thread.frames
    return process.main_frames


def wait_of(process: Process, evidence: Evidence) -> Wait | None:
    wait = wait_shown_by(telling_frames(process))
    if wait is None and is_busy(process) and _gpu_only_spins(process, evidence):
        return Wait.DEVICE  # behind a hung kernel the launch queue fills up, and then any operator blocks
    return wait


def is_busy(process: Process) -> bool:
    state = process.state
    return state is not None and (state.cpu_percent >= _BUSY_CPU_PERCENT or state.num_runnable_threads > 0)


def unexplained(evidence: Evidence) -> list[Process]:
    """The processes that are in no wait that we know."""
    return [
        process
        for process in evidence.processes
        if not (process.member.is_responsive or process.member.is_dead) and wait_of(process, evidence) is None
    ]


def whereabouts(process: Process) -> str:
    frames = telling_frames(process)
    doing = "is busy" if is_busy(process) else "sleeps" if process.state else "is"
    if not frames:
        return f"{doing} in code that could not be read"
    caller = next((frame for frame in frames if not _STANDARD_LIBRARY.search(frame.file)), frames[0])
    return f"{doing} in {describe_frame(frames[0])}" + (f", under {describe_frame(caller)}" * (caller is not frames[0]))


def describe_frame(frame: Frame) -> str:
    return f"{frame.function} ({'/'.join(frame.file.split('/')[-2:])}:{frame.line})"


def _gpu_only_spins(process: Process, evidence: Evidence) -> bool:
    """A kernel always runs, yet no memory moves."""
    own = [gpu for gpu in evidence.gpus if gpu.uuid == process.member.facts.get("gpu_uuid")]
    return any((gpu.busy_percent or 0) >= 90 and gpu.memory_busy_percent == 0 for gpu in own)
