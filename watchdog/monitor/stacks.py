"""What a process is doing, read from its stacks.

Busy is not progress: a rank in a hung collective spins at full speed. So it matters whether a stack
shows a wait that we know, or code that may be computing.
"""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import dataclass
from enum import Enum

from stallwatch.probes.gpus import Gpu
from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.model.evidence import Evidence, Process

_BUSY_CPU_PERCENT = 10
_STANDARD_LIBRARY = re.compile(r"^<frozen|/python3\.\d+/(?!site-packages|dist-packages)")
_PLUMBING = ("selectors.py", "zmq/sugar/poll.py", "c10d_logger.py")  # their callers tell more
_NATIVE_FILE = re.compile(r"\.(so[.\d]*|c|cc|cpp|cu|h|hpp)$")
_ENGINE_FILE = re.compile(r"(^|/)(vllm|sglang|aphrodite|tensorrt_llm|engine)/")
_ON_A_REQUEST = {"execute_model", "sample_tokens", "run_batch", "get_response", "step", "step_with_batch_queue"}


class Wait(Enum):
    COLLECTIVE = "in a collective"
    RENDEZVOUS = "at the rendezvous"
    DEVICE = "for its GPU"
    MESSAGE = "for a message from another process"
    FILE_LOCK = "for a file lock"
    BUILD_LOCK = "for a build lock"
    HUB = "for the hub"
    HTTP = "for an HTTP answer"
    CHILD = "for a child process"
    REQUESTS = "for requests"
    PARKED = "for work"


FOR_PEERS = (Wait.COLLECTIVE, Wait.RENDEZVOUS, Wait.DEVICE)
BLOCKING = (*FOR_PEERS, Wait.FILE_LOCK, Wait.BUILD_LOCK, Wait.HUB)
IDLE = (Wait.MESSAGE, Wait.CHILD, Wait.REQUESTS, Wait.PARKED)


@dataclass(frozen=True)
class _FramePattern:
    file: str
    functions: tuple[str, ...] = ()  # none: any
    on_top: bool = True  # else anywhere in the stack

    def matches(self, frames: list[Frame]) -> bool:
        return any(
            self.file in f"/{frame.file}" and (not self.functions or short_name(frame) in self.functions)
            for frame in (frames[:1] if self.on_top else frames)
        )


def _anywhere(file: str, *functions: str) -> _FramePattern:
    return _FramePattern(file, functions, on_top=False)


_WAITS = (
    (Wait.FILE_LOCK, _anywhere("/filelock/", "acquire", "__enter__")),
    (Wait.BUILD_LOCK, _FramePattern("/file_baton.py", ("wait",))),
    (Wait.PARKED, _FramePattern("/threading.py", ("wait", "_wait_for_tstate_lock", "join"))),
    (
        Wait.HUB,
        _anywhere(
            "/huggingface_hub/file_download.py", "get_hf_file_metadata", "hf_hub_download", "http_get", "xet_get"
        ),
    ),
    (Wait.HUB, _anywhere("/huggingface_hub/hf_api.py", "repo_info", "model_info", "list_repo_tree", "file_exists")),
    (Wait.HUB, _anywhere("/huggingface_hub/utils/_http.py", "_http_backoff_base", "http_backoff")),
    (Wait.HTTP, _anywhere("/http/client.py")),
    (Wait.HTTP, _anywhere("/httpcore")),
    (Wait.REQUESTS, _anywhere("/sglang/", "recv_requests")),  # idle ranks poll through a broadcast
    (Wait.RENDEZVOUS, _FramePattern("/torch/distributed/rendezvous.py")),
    (Wait.COLLECTIVE, _FramePattern("/torch/distributed/distributed_c10d.py")),
    (Wait.COLLECTIVE, _FramePattern("pynccl")),
    (Wait.COLLECTIVE, _FramePattern("/custom_all_reduce.py")),
    (Wait.COLLECTIVE, _FramePattern("/engine/distributed.py", ("connect",))),
    (Wait.RENDEZVOUS, _FramePattern("/engine/worker/rendezvous.py", ("join",))),
    (Wait.DEVICE, _FramePattern("/torch/cuda/", ("synchronize", "replay"))),
    (Wait.MESSAGE, _FramePattern("/multiprocessing/connection.py")),
    (Wait.MESSAGE, _FramePattern("/shm_broadcast.py")),
    (Wait.MESSAGE, _FramePattern("/zmq/sugar/socket.py")),
    (Wait.MESSAGE, _anywhere("/vllm/", "wait_for_engine_startup")),
    (Wait.CHILD, _FramePattern("/subprocess.py", ("_try_wait", "_wait", "_communicate", "communicate"))),
    (Wait.CHILD, _FramePattern("/multiprocessing/popen_fork.py", ("poll",))),
    (Wait.CHILD, _anywhere("/torch/distributed/elastic/agent/", "_invoke_run")),
    (Wait.REQUESTS, _FramePattern("/asyncio/base_events.py", ("_run_once",))),
    (Wait.REQUESTS, _FramePattern("/asyncio/runners.py", ("run",))),  # uvloop's own frames are native
    (Wait.REQUESTS, _FramePattern("/uvloop/")),
    (Wait.REQUESTS, _FramePattern("/socketserver.py", ("serve_forever",))),
    (Wait.REQUESTS, _FramePattern("/socket.py", ("accept",))),
    (Wait.PARKED, _FramePattern("/concurrent/futures/", ("_worker",))),
    (Wait.MESSAGE, _anywhere("/engine/executor/ray_cluster.py", "reserved")),
    (Wait.MESSAGE, _FramePattern("/ray/_private/worker.py", ("get_objects", "wait"))),
    (Wait.PARKED, _FramePattern("/ray/_private/worker.py", ("main_loop", "listen_error_messages", "print_logs"))),
    (Wait.PARKED, _FramePattern("/multiprocessing/forkserver.py", ("main",))),
    (Wait.PARKED, _FramePattern("/engine/frontend/engine.py", ("_send_outbox",))),
)
_NATIVE_WAITS = (
    (Wait.RENDEZVOUS, re.compile(r"c10d::(TCP|File|Prefix)Store")),
    (Wait.COLLECTIVE, re.compile(r"c10d::.{0,200}(Work|ProcessGroup)|^nccl[A-Z]")),
    (Wait.DEVICE, re.compile(r"^cu(da)?\w+Synchronize")),
)
# The first that fits wins, so stages that nest within others come first.
_STAGES = (
    (
        "download",
        _anywhere("/huggingface_hub/", "hf_hub_download", "snapshot_download", "get_hf_file_metadata", "repo_info"),
    ),
    ("download", _anywhere("/model_loader/", "download_weights_from_hf")),
    ("rendezvous", _anywhere("/torch/distributed/rendezvous.py")),
    ("comm_init", _anywhere("/torch/distributed/distributed_c10d.py", "init_process_group", "new_group")),
    ("comm_init", _anywhere("/distributed/", "ncclCommInitRank", "_gather_ipc_meta", "init_model_parallel_group")),
    ("comm_init", _anywhere("", "ncclCommInitRankConfig", "ncclCommInitRankFunc")),
    ("compile", _anywhere("/torch/utils/cpp_extension.py", "_jit_compile")),
    ("compile", _anywhere("/torch/utils/file_baton.py", "wait")),
    ("compile", _anywhere("/torch/_inductor/compile_fx.py")),
    ("compile", _anywhere("/triton/compiler/", "compile")),
    ("import", _anywhere("importlib._bootstrap", "_find_and_load")),
    ("spawn", _anywhere("/multiprocessing/spawn.py", "_check_not_importing_main")),
    ("graph_capture", _anywhere("", "capture_model", "init_cuda_graphs", "capture_graphs")),
    ("weight_load", _anywhere("/model_loader/")),
    ("weight_load", _anywhere("/safetensors/")),
    ("weight_load", _anywhere("/torch/serialization.py", "load")),
    ("weight_load", _anywhere("/transformers/modeling_utils.py", "from_pretrained")),
    ("weight_load", _anywhere("/engine/loading/reader.py")),
    ("kv_cache", _anywhere("", "determine_available_memory", "determine_num_available_blocks", "init_memory_pool")),
    ("warmup", _anywhere("", "compile_or_warm_up_model")),
    ("serving", _anywhere("", "execute_model", "run_busy_loop", "event_loop_normal", "event_loop_overlap")),
    ("serving", _anywhere("/engine/worker/loop.py")),
)


def short_name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def wait_in(frames: list[Frame]) -> Wait | None:
    return _wait_in(tuple(frames))


@functools.lru_cache(256)  # every rule asks about every rank, and most ranks have the same stack
def _wait_in(frames: tuple[Frame, ...]) -> Wait | None:
    native = [frame for frame in frames if _NATIVE_FILE.search(frame.file)]
    python = [frame for frame in frames if not (_NATIVE_FILE.search(frame.file) or frame.file.endswith(_PLUMBING))]
    by_python = (wait for wait, sign in _WAITS if sign.matches(python))
    by_native = (wait for wait, mark in _NATIVE_WAITS if any(mark.search(frame.function) for frame in native))
    return next(itertools.chain(by_python, by_native), None)


def stage_in(frames: list[Frame]) -> str | None:
    calls = [frame for frame in frames if frame.function != "<module>"]  # to import a stage's code is not to run it
    return next((stage for stage, sign in _STAGES if sign.matches(calls)), None)


def relevant_frames(process: Process) -> list[Frame]:
    """The main thread's, unless that only waits for a thread which downloads or, in our front, does anything."""
    is_front = process.member.role == "front"
    if is_front or wait_in(process.main_frames) is Wait.PARKED:
        for wanted in (Wait.HUB, Wait.FILE_LOCK, Wait.BUILD_LOCK, *[None] * is_front):
            for thread in process.threads:
                if thread.frames and wait_in(thread.frames) is wanted:
                    return thread.frames
    return process.main_frames


def wait_of(process: Process, evidence: Evidence) -> Wait | None:
    wait = wait_in(relevant_frames(process)) or wait_in(process.native_frames)
    if wait in (Wait.PARKED, Wait.REQUESTS) and _computes_in_a_thread(process):
        wait = None
    if wait is None and is_busy(process) and _gpu_only_spins(process, evidence):
        return Wait.DEVICE  # behind a hung kernel the launch queue fills up, and then any operator blocks
    return wait


def waits_of_its_threads(process: Process) -> set[Wait | None]:
    """Empty unless its main thread only waits for them, as with a thread pool. An engine's threads just keep house."""
    leaves_it_to_them = (Wait.PARKED,) if process.member.is_worker else (Wait.PARKED, Wait.REQUESTS)
    if process.member.role not in ("process", "rank") or wait_in(relevant_frames(process)) not in leaves_it_to_them:
        return set()
    return {wait_in(thread.frames) for thread in process.threads[1:] if thread.frames}


def _computes_in_a_thread(process: Process) -> bool:
    waits = waits_of_its_threads(process)
    return None in waits and waits.isdisjoint(FOR_PEERS) and is_busy(process)


def waiting(evidence: Evidence, wait: Wait) -> list[Process]:
    """The processes of a job that may be stuck which are in this wait."""
    return [each for each in evidence.processes if evidence.may_be_stuck and wait_of(each, evidence) is wait]


def is_busy(process: Process) -> bool:
    """It uses a CPU, or is starved of one. Beside a main thread that waits for storage, the others only poll."""
    if (state := process.state) is None:
        return False
    return state.cpu_percent >= _BUSY_CPU_PERCENT or (state.num_runnable_threads > 0 and state.state != "D")


def works_on_a_request(process: Process) -> bool:
    """In the engine's own code: a trainer or a client beside it may have a `step` too."""
    return any(short_name(each) in _ON_A_REQUEST and _ENGINE_FILE.search(each.file) for each in process.main_frames)


def awaits_requests(process: Process) -> bool:
    """A scheduler that has nothing to run."""
    return any(short_name(frame) == "_process_input_queue" for frame in process.main_frames)


def takes_requests(process: Process, evidence: Evidence) -> bool:
    if not process.threads:  # without stacks, the kernel's word has to do
        channel = (process.state and process.state.wait_channel) or ""
        return not evidence.workers and any(call in channel for call in ("epoll", "ep_poll", "accept"))
    stacks = [*process.earlier_stacks, *(thread.frames for thread in process.threads)]
    return any(wait_in(frames) is Wait.REQUESTS for frames in stacks)


def unexplained(evidence: Evidence) -> list[Process]:
    """The processes that are in no wait that we know. A helper, such as a shell, counts only while it is busy."""
    return [
        process
        for process in evidence.processes
        if not (process.member.is_responsive or process.member.is_dead or process.member.pid is None)
        and (process.member.role != "helper" or is_busy(process))
        and wait_of(process, evidence) is None
    ]


def whereabouts(process: Process) -> str:
    frames = relevant_frames(process)
    if _computes_in_a_thread(process):
        frames = next(each.frames for each in process.threads[1:] if each.frames and not wait_in(each.frames))
    doing = "is busy" if is_busy(process) else "sleeps" if process.state else "is"
    if not frames:
        return f"{doing} in code that could not be read"
    caller = next((frame for frame in frames if not _STANDARD_LIBRARY.search(frame.file)), frames[0])
    return f"{doing} in {describe_frame(frames[0])}" + (f", under {describe_frame(caller)}" * (caller is not frames[0]))


def describe_frame(frame: Frame) -> str:
    return f"{frame.function} ({'/'.join(frame.file.split('/')[-2:])}{f':{frame.line}' if frame.line else ''})"


def gpus_of(process: Process, evidence: Evidence) -> list[Gpu]:
    uuid, pid = process.member.facts.get("gpu_uuid"), process.member.pid
    return [
        gpu
        for gpu in evidence.gpus_beside(process)
        if (uuid and gpu.uuid == uuid) or any(holder.pid == pid for holder in gpu.holders or [])
    ]


def _gpu_only_spins(process: Process, evidence: Evidence) -> bool:
    """A kernel always runs, yet no memory moves."""
    return any((gpu.busy_percent or 0) >= 90 and gpu.memory_busy_percent == 0 for gpu in gpus_of(process, evidence))


def uses_nccl(process: Process) -> bool:
    """That the library is loaded says nothing: a CUDA build of torch always loads it."""
    if "backend" in process.member.facts:
        return process.member.facts["backend"] == "nccl"
    names = [frame.file + frame.function for frame in process.main_frames]
    return any("nccl" in name.lower() for name in names + (process.state.thread_names if process.state else []))
