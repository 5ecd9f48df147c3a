"""What a stack shows, by the frames of common libraries and of every engine profile: a wait, or a stage."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence

from stallwatch.probes.stacks import Frame
from stallwatch.watchdog.engines import PROFILES
from stallwatch.watchdog.engines.profile import Wait, anywhere, innermost

_WRAPPERS = ("selectors.py", "zmq/sugar/poll.py", "c10d_logger.py")  # their callers say more
_NATIVE_FILE = re.compile(r"\.(so[.\d]*|c|cc|cpp|cu|h|hpp)$")
# The first match wins, in this order: these, the engines' frames, and `_GENERAL_WAITS`.
_SPECIFIC_WAITS = (
    (Wait.FILE_LOCK, anywhere("/filelock/", "acquire", "__enter__")),
    (Wait.BUILD_LOCK, innermost("/file_baton.py", "wait")),
    (Wait.PARKED, innermost("/threading.py", "wait", "_wait_for_tstate_lock", "join")),
    (Wait.HUB, anywhere("/huggingface_hub/", "get_hf_file_metadata", "hf_hub_download", "http_get", "xet_get")),
    (Wait.HUB, anywhere("/huggingface_hub/hf_api.py", "repo_info", "model_info", "list_repo_tree", "file_exists")),
    (Wait.HUB, anywhere("/huggingface_hub/utils/_http.py", "_http_backoff_base", "http_backoff")),
    (Wait.HTTP, anywhere("/http/client.py")),
    (Wait.HTTP, anywhere("/httpcore")),
    (Wait.RENDEZVOUS, innermost("/torch/distributed/rendezvous.py")),
)
_GENERAL_WAITS = (
    (Wait.COLLECTIVE, innermost("/torch/distributed/distributed_c10d.py")),
    (Wait.DEVICE, innermost("/torch/cuda/", "synchronize", "replay")),
    (Wait.DEVICE, innermost("/torch/accelerator/", "synchronize", "replay")),
    (Wait.MESSAGE, innermost("/multiprocessing/connection.py")),
    (Wait.MESSAGE, innermost("/zmq/sugar/socket.py")),
    (Wait.MESSAGE, innermost("/ray/_private/worker.py", "get_objects", "wait")),
    (Wait.CHILD, innermost("/subprocess.py", "_try_wait", "_wait", "_communicate", "communicate")),
    (Wait.CHILD, innermost("/multiprocessing/popen_fork.py", "poll")),
    (Wait.REQUESTS, innermost("/asyncio/base_events.py", "_run_once")),
    (Wait.REQUESTS, innermost("/asyncio/runners.py", "run")),  # uvloop's own frames are native
    (Wait.REQUESTS, innermost("/uvloop/")),
    (Wait.REQUESTS, innermost("/socketserver.py", "serve_forever")),
    (Wait.REQUESTS, innermost("/socket.py", "accept")),
    (Wait.PARKED, innermost("/concurrent/futures/", "_worker")),
    (Wait.PARKED, innermost("/ray/_private/worker.py", "main_loop", "listen_error_messages", "print_logs")),
    (Wait.PARKED, innermost("/multiprocessing/forkserver.py", "main")),
)
_NATIVE_WAITS = (
    (Wait.RENDEZVOUS, re.compile(r"c10d::(TCP|File|Prefix)Store")),
    (Wait.COLLECTIVE, re.compile(r"c10d::.{0,200}(Work|ProcessGroup)|^nccl[A-Z]")),
    (Wait.DEVICE, re.compile(r"^cu(da)?\w+Synchronize")),
)
# The first match wins, so stages that nest within others come first.
_LIBRARY_STAGES = {
    "download": [
        anywhere("/huggingface_hub/", "hf_hub_download", "snapshot_download", "get_hf_file_metadata", "repo_info")
    ],
    "rendezvous": [anywhere("/torch/distributed/rendezvous.py")],
    "comm_init": [
        anywhere("/torch/distributed/distributed_c10d.py", "init_process_group", "new_group"),
        anywhere("", "ncclCommInitRankConfig", "ncclCommInitRankFunc"),
    ],
    "compile": [
        anywhere("/torch/utils/cpp_extension.py", "_jit_compile"),
        anywhere("/torch/utils/file_baton.py", "wait"),
        anywhere("/torch/_inductor/compile_fx.py"),
        anywhere("/torch/_dynamo/convert_frame.py"),
        anywhere("/triton/compiler/", "compile"),
        anywhere("/flashinfer/jit/", "build", "run_ninja"),
        anywhere("/cutlass/base_dsl/", "compile", "compile_and_cache", "generate_mlir"),
        anywhere("/torch/cuda/_utils.py", "_nvrtc_compile"),
    ],
    "import": [anywhere("importlib._bootstrap", "_find_and_load")],
    "spawn": [anywhere("/multiprocessing/spawn.py", "_check_not_importing_main")],
    "graph_capture": [],
    "weight_load": [
        anywhere("/safetensors/"),
        anywhere("/torch/serialization.py", "load"),
        anywhere("/transformers/modeling_utils.py", "from_pretrained"),
    ],
    "kv_cache": [],
    "warmup": [],
    "serving": [],
}


def wait_in(frames: Sequence[Frame]) -> Wait | None:
    return _wait_in(tuple(frames))


@functools.lru_cache(256)  # every rule asks about every rank, and most ranks have the same stack
def _wait_in(frames: tuple[Frame, ...]) -> Wait | None:
    native = [frame for frame in frames if _NATIVE_FILE.search(frame.file)]
    python = [frame for frame in frames if not (_NATIVE_FILE.search(frame.file) or frame.file.endswith(_WRAPPERS))]
    of_engines = [(wait, each) for p in PROFILES.values() for wait, group in p.wait_frames.items() for each in group]
    by_python = (wait for wait, each in (*_SPECIFIC_WAITS, *of_engines, *_GENERAL_WAITS) if each.matches(python))
    by_native = (wait for wait, name in _NATIVE_WAITS if any(name.search(frame.function) for frame in native))
    return next(itertools.chain(by_python, by_native), None)


def stage_in(frames: Sequence[Frame]) -> str | None:
    calls = [frame for frame in frames if frame.function != "<module>"]  # importing a stage's code doesn't run it
    for stage, patterns in _LIBRARY_STAGES.items():
        of_engines = (each for engine in PROFILES.values() for each in engine.stage_frames.get(stage, ()))
        if any(pattern.matches(calls) for pattern in itertools.chain(patterns, of_engines)):
            return stage
    return None


def runs_a_request(frames: Sequence[Frame]) -> bool:
    return any(pattern.matches(frames) for engine in PROFILES.values() for pattern in engine.request_frames)


def is_idle_scheduler(frames: Sequence[Frame]) -> bool:
    return any(pattern.matches(frames) for engine in PROFILES.values() for pattern in engine.idle_frames)
