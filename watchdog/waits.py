"""What a process is doing, read from its stacks.

Busy is not progress: a rank in a hung collective spins at full speed. So it matters whether a stack
shows a wait that we know, or code that may be computing.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.evidence import Evidence, Process

_BUSY_CPU_PERCENT = 10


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
    depth: int | None = None  # how near the top of the stack it must be

    def shown_by(self, frames: list[Frame]) -> bool:
        return any(
            self.file in frame.file and (not self.functions or frame.function.rpartition(".")[2] in self.functions)
            for frame in frames[: self.depth]
        )


_SIGNS = (
    _Sign(Wait.FILE_LOCK, "/filelock/"),
    _Sign(Wait.HUB, "/huggingface_hub/file_download.py", ("get_hf_file_metadata", "hf_hub_download")),
    _Sign(Wait.RENDEZVOUS, "/torch/distributed/rendezvous.py", depth=2),
    _Sign(Wait.RENDEZVOUS, "/engine/ranks/group.py", ("meet",), depth=1),
    _Sign(Wait.COLLECTIVE, "/torch/distributed/distributed_c10d.py", depth=1),
    _Sign(Wait.COLLECTIVE, "/engine/ranks/group.py", ("connect",), depth=1),
    _Sign(Wait.DEVICE, "/torch/cuda/", ("synchronize", "replay"), depth=1),
    _Sign(Wait.MESSAGE, "/multiprocessing/connection.py", depth=2),
    _Sign(Wait.PARKED, "/asyncio/base_events.py", ("_run_once",), depth=2),
    _Sign(Wait.PARKED, "/concurrent/futures/", ("result", "_worker"), depth=2),
    _Sign(Wait.PARKED, "/threading.py", ("wait",), depth=1),
    _Sign(Wait.PARKED, "/engine/front/engine.py", ("_send_outbox",), depth=1),
)


def wait_shown_by(frames: list[Frame]) -> Wait | None:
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
    return f"{doing} in {describe_frame(frames[0])}" if frames else f"{doing} in code that could not be read"


def describe_frame(frame: Frame) -> str:
    return f"{frame.function} ({'/'.join(frame.file.split('/')[-2:])}:{frame.line})"


def _gpu_only_spins(process: Process, evidence: Evidence) -> bool:
    """A kernel always runs, yet no memory moves."""
    own = [gpu for gpu in evidence.gpus if gpu.uuid == process.member.facts.get("gpu_uuid")]
    return any((gpu.busy_percent or 0) >= 90 and gpu.memory_busy_percent == 0 for gpu in own)
