"""A rank's record of collectives: torch's Flight Recorder, and our own list of the calls that it misses.

Both are rings in memory. A thread saves them to the run's private folder now and then, and when the watchdog asks.
No tensor is read, and none is kept alive.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import itertools
import os
import pickle
import signal
import sys
import time
import zlib
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType, FrameType
    from typing import Any

ANY_RANK = -1
_MAX_CALLS = 2000
_MAX_STACKS = 1000
_MAX_STREAMS = 1000
_OWN_FRAMES = 3
"""`note`, the observer that calls it, and the hook."""
_TICK_S = 0.5
_MIN_INTERVAL_S = 2
_CPU_SHARE = 1 / 400
"""Of a rank's time, for saves that nobody has asked for. A save holds the GIL."""
_LOCK_PATIENCE_S = 2
_AFTER_CAPTURE_S = 5
_C10D = "torch.distributed.distributed_c10d"


class Recorder:
    def __init__(self, folder: str, group: Any) -> None:
        self.rank = int(group.rank())
        self.captured: list[tuple[Any, ...]] | None = None
        """The calls in the CUDA graph that is being captured, if one is."""
        self.rpcs: tuple[tuple[int, ...], int, int] = ((), 0, 0)
        """The workers that get the same RPCs as this one, how many it has begun, and how many have returned."""
        self._folder = folder
        self._identity = {"rank": self.rank, "world": _name_of_world(group), "started_at": time.time()}
        self._calls: deque[tuple[Any, ...]] = deque(maxlen=_MAX_CALLS)
        self._counters: dict[tuple[Any, ...], Iterator[int]] = {}
        self._stack_numbers: dict[tuple[int, ...], int] = {}
        self._stacks: list[list[tuple[CodeType, int]]] = [[]]
        self._groups: dict[str, list[int]] = {}
        self._lock = _thread.allocate_lock()
        self._is_closed = False
        self._captured_at = float("-inf")

    def note(self, stream: tuple[Any, ...], operation: str, shape: Any = (), dtype: Any = "", depth: int = 0) -> None:
        """Add a call, with `depth` frames of its stack. This is the hot path: what can wait is left to a save."""
        if self.captured is not None:  # it will run only when the graph is replayed
            self.captured.append((stream, shape))
            return
        counter = self._counters.get(stream)
        if counter is None:
            if len(self._counters) >= _MAX_STREAMS:
                return
            counter = self._counters[stream] = itertools.count()
        stack = self._number_of(sys._getframe(_OWN_FRAMES), depth) if depth else 0
        self._calls.append((stream, next(counter), operation, shape, dtype, stack, time.time_ns()))

    def begin_capture(self) -> None:
        """A dump of NCCL's record queries CUDA events, which would void a capture. So one in progress must end."""
        with self._turn():
            self.captured = []

    def end_capture(self) -> None:
        """This comes just before the capture ends, so NCCL's record is left alone for a moment longer."""
        self._captured_at, self.captured = time.monotonic(), None

    def close(self, error: BaseException | None) -> None:
        """Save for the last time. From then on our thread stays out of torch, which may be shutting down."""
        with self._turn() as has_turn, contextlib.suppress(Exception):
            was_closed, self._is_closed = self._is_closed, True
            has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
            if has_turn and not was_closed:
                self._save("failed" if has_failed else "finished")

    def keep_saving(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the job's own threads
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write("stallwatch-beat")  # by which the wait graph leaves it out
        due_at, answered, saved = 0.0, self._last_request(), None
        while not self._is_closed:
            time.sleep(_until_a_multiple_of(_TICK_S))
            request = self._last_request()
            if request == answered and time.monotonic() < due_at:
                continue
            began_s = time.thread_time()
            with self._lock, contextlib.suppress(Exception):
                if self._is_closed:
                    return
                if (mark := self._mark()) != saved:
                    self._save(None)
                    saved = mark
                else:
                    os.utime(self._path)  # which says that it is still the whole record
            answered = request
            due_at = time.monotonic() + _until_the_next_save(time.thread_time() - began_s)

    @property
    def _path(self) -> str:
        return f"{self._folder}/{os.getpid()}"

    @property
    def _may_be_capturing(self) -> bool:
        return self.captured is not None or time.monotonic() - self._captured_at < _AFTER_CAPTURE_S

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        has_turn = self._lock.acquire(timeout=_LOCK_PATIENCE_S)
        try:
            yield has_turn
        finally:
            if has_turn:
                self._lock.release()

    def _number_of(self, innermost: FrameType, depth: int) -> int:
        """Line numbers are slow to get, so a stack is known by its instructions. Its entry keeps their code alive."""
        key: list[int] = []
        frame: FrameType | None = innermost
        for _ in range(depth):
            if frame is None:
                break
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        number = self._stack_numbers.get(known_as := tuple(key), 0)
        if not number and len(self._stacks) < _MAX_STACKS:
            stack: list[tuple[CodeType, int]] = []
            frame = innermost
            while frame and len(stack) < depth:
                stack.append((frame.f_code, frame.f_lineno or 0))
                frame = frame.f_back
            self._stacks.append(stack)
            number = self._stack_numbers[known_as] = self._stacks.index(stack)
        return number

    def _last_request(self) -> int:
        try:
            return os.stat(f"{self._folder}/wanted").st_mtime_ns
        except OSError:
            return 0

    def _mark(self) -> object:
        """Return a value that changes with each call, for next to nothing."""
        latest = self._calls[-1] if self._calls else None
        return self._dumps(with_entries=False), latest, self.rpcs, self._may_be_capturing

    def _dumps(self, with_entries: bool) -> list[bytes]:
        c10d = sys.modules["torch._C._distributed_c10d"]
        names = ["_dump_fr_trace"] if self._may_be_capturing else ["_dump_fr_trace", "_dump_nccl_trace"]
        return [getattr(c10d, name)(with_entries) for name in names if hasattr(c10d, name)]

    def _save(self, ending: str | None) -> None:
        self._groups.update(_groups())
        is_partial = self._may_be_capturing
        rpcs = self.rpcs  # before the calls, so that none is missing from an RPC that has returned
        with _without_lazy_imports():
            dumps = self._dumps(with_entries=True)
        calls = list(map(_as_plain_data, list(self._calls)))  # before the stacks, which it refers to
        record = {
            **self._identity,
            "ending": ending,
            "is_partial": is_partial,
            "groups": self._groups,
            "rpcs": rpcs,
            "dumps": dumps,
            "calls": calls,
            "stacks": [[(code.co_name, code.co_filename, line) for code, line in own] for own in self._stacks.copy()],
        }
        with open(f"{self._path}.new", "wb") as file:
            file.write(zlib.compress(pickle.dumps(record, 4), 1))  # a larger write would pass for progress
        os.replace(f"{self._path}.new", self._path)


def _as_plain_data(call: tuple[Any, ...]) -> tuple[Any, ...]:
    stream, count, operation, shape, dtype, stack, time_ns = call
    return stream, count, operation, tuple(shape), str(dtype), stack, time_ns


def _until_the_next_save(cost_s: float) -> float:
    """Ranks save at the same times of day. So their records cover the same steps, and their pauses don't add up."""
    interval_s = _MIN_INTERVAL_S
    while interval_s * _CPU_SHARE < cost_s:
        interval_s *= 2
    return _until_a_multiple_of(interval_s) - _TICK_S / 2


def _until_a_multiple_of(interval_s: float) -> float:
    return interval_s - time.time() % interval_s


current: Recorder | None = None


def start(group: Any) -> None:
    """Begin to record, for a rank that has just joined this default group. Its backend has threads already."""
    global current
    folder = os.path.dirname(os.environ.get("STALLWATCH_HEARTBEAT", ""))
    with contextlib.suppress(Exception):
        # Our engine under `watch` has this module twice.
        is_first = vars(sys.modules[_C10D]).setdefault("_stallwatch_recorder", __name__) == __name__
        if is_first and group.size() > 1 and os.stat(folder).st_uid == os.geteuid():
            stop()
            os.makedirs(f"{folder}/ranks", 0o700, exist_ok=True)
            current = Recorder(f"{folder}/ranks", group)
            _thread.start_new_thread(current.keep_saving, ())


def stop() -> None:
    global current
    recorder, current = current, None
    if recorder:
        recorder.close(sys.exc_info()[1] or getattr(sys, "last_value", None))


def note_step(num_tokens: int, ranks: tuple[int, ...] = ()) -> None:
    """Note the start of an engine's step. `ranks` are those that must all have this batch."""
    if recorder := current:
        recorder.note(("collective", "steps", ranks or (recorder.rank,)), "step", (num_tokens,), "tokens")


def note_rpc(workers: tuple[int, ...]) -> None:
    """Note that a worker begins an RPC, which the engine sends to all of these."""
    if recorder := current:
        _, num_begun, _ = recorder.rpcs
        recorder.rpcs = workers, num_begun + 1, num_begun


def note_rpc_returned() -> None:
    if recorder := current:
        workers, num_begun, _ = recorder.rpcs
        recorder.rpcs = workers, num_begun, num_begun


def _name_of_world(group: Any) -> str:
    """Return what tells this job's ranks from another's: the port or the file of their store."""
    store = sys.modules[_C10D]._world.pg_map.get(group, (None, None))[1]
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "port", "") or getattr(store, "path", ""))


def _groups() -> dict[str, list[int]]:
    """Return each group's ranks, which gloo's dumps lack.

    Each copy is one step under the GIL, and keeps no group alive. Our thread must never be the one that frees it.
    """
    world = sys.modules[_C10D]._world
    names = dict(zip(map(id, world.pg_names), world.pg_names.values()))  # noqa: B905
    ranks = dict(zip(map(id, world.pg_group_ranks), map(list, world.pg_group_ranks.values())))  # noqa: B905
    return {str(name): ranks[key] for key, name in names.items() if key in ranks}


@contextlib.contextmanager
def _without_lazy_imports() -> Iterator[None]:
    """A dump asks for `torch._inductor`. That would import 900 modules, which also read the job's environment."""
    namespace, ours = vars(sys.modules["torch"]), _thread.get_ident()
    original = namespace.get("__getattr__")
    if original is None:
        yield
        return

    def only_for_the_job(name: str) -> Any:
        if _thread.get_ident() == ours:
            raise AttributeError(name)
        return original(name)

    namespace["__getattr__"] = only_for_the_job
    try:
        yield
    finally:
        namespace["__getattr__"] = original


def _forget() -> None:
    global current
    current = None


atexit.register(stop)
os.register_at_fork(after_in_child=_forget)
