"""A thread inside a Python process that sends its stacks on request, for where py-spy can't read them.

It reads frames only while it holds the GIL, so unlike faulthandler it can't crash the process, and gives nothing
while a C call keeps the GIL. The request is a SIGURG to this one thread, which waits for it with every signal
blocked: no handler is installed, no system call of the program is interrupted, and no descriptor stays open.

This file also runs under a job's own Python, 3.8 or later. It imports only what is built in or already loaded.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import gc
import os
import sys
from _functools import partial  # type: ignore[import-not-found]
from _operator import attrgetter, methodcaller
from itertools import chain, compress, starmap
from time import sleep

THREAD_NAME = "stallwatch-dump"
_FRAME = "{0.f_code.co_name}\0{0.f_code.co_filename}\0{0.f_lineno}\0{0.f_back.__class__.__name__}"
_SEND_TIMEOUT_S = 2
_start_new_thread, _allocate_lock, _get_ident = _thread.start_new_thread, _thread.allocate_lock, _thread.get_ident
"""Taken now, since gevent replaces them."""


def reply_address(pid: int) -> str:
    """The abstract socket on which the requester listens. `pid` is the one by which the process knows itself."""
    return f"\0stallwatch-stacks-{pid}"


def find_thread(pid: "int | str") -> "int | None":
    for tid in _threads_of(pid):
        try:
            with open(f"/proc/{pid}/task/{tid}/comm", "rb") as name:
                if name.read().strip() == THREAD_NAME.encode():
                    return int(tid)
        except OSError:
            continue
    return None


def start() -> None:
    """Call it on the main thread. A build of Python without the GIL has no safe way to read frames."""
    if "t" not in sys.abiflags and find_thread("self") is None:
        dumper = _Dumper()
        dumper.start()
        os.register_at_fork(before=dumper.pause, after_in_parent=dumper.resume, after_in_child=dumper.start_in_child)


class _Dumper:
    def __init__(self) -> None:
        self._main = _get_ident()
        self._ident: int | None = None
        self._is_paused = False

    def start(self) -> None:
        self._is_paused, started = False, _allocate_lock()
        started.acquire()
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())  # the thread inherits this
            self._ident = _start_new_thread(self._serve, (started,))
            started.acquire(timeout=1)
        except RuntimeError:  # a limit on threads, or the interpreter is exiting
            self._ident = None
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def pause(self) -> None:
        """A program without threads of its own must fork without any: Python 3.12 and later would warn."""
        if self._ident and not self._is_paused and len(_threads_of("self")) == 2:
            self._is_paused = True
            _signal.pthread_kill(self._ident, _signal.SIGURG)
            for _ in range(5000):
                if len(_threads_of("self")) < 2:
                    break
                sleep(0.0002)

    def resume(self) -> None:
        # From 3.13 on, some releases count the threads only after this hook, so there the thread stays away.
        if self._is_paused and sys.version_info < (3, 13):
            self.start()

    def start_in_child(self) -> None:
        self._main, self._ident, self._is_paused = _get_ident(), None, False
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__") != "subprocess":  # `preexec_fn` may need to be the only thread
            self.start()

    def _serve(self, started: _thread.LockType) -> None:
        try:
            with open(f"/proc/self/task/{_thread.get_native_id()}/comm", "wb") as name:
                name.write(THREAD_NAME.encode())
        except OSError:
            pass
        started.release()
        while True:
            request = _signal.sigwaitinfo([_signal.SIGURG])
            if self._is_paused and request.si_pid == os.getpid():
                return
            try:  # noqa: SIM105
                self._reply(request.si_uid)
            except Exception:  # the requester has gone, most likely
                pass

    def _reply(self, requester_uid: int) -> None:
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            connection.settimeout(_SEND_TIMEOUT_S)
            connection.connect(reply_address(os.getpid()))
            credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            if memoryview(credentials).cast("I")[1] == requester_uid:  # anyone may bind an abstract name
                connection.sendall(self._dump().encode(errors="replace"), _socket.MSG_NOSIGNAL)
        finally:
            connection.close()

    def _dump(self) -> str:
        """Fields between NULs: the number of threads, a name and native id for each, and then the frames."""
        idents, frames = _snapshot()
        known = getattr(sys.modules.get("threading"), "_active", {})  # `enumerate` would take a lock
        fields = [str(len(idents))]
        for ident in idents:
            thread, is_main = known.get(ident), ident == self._main
            name = thread.name.replace("\0", "") if thread else "MainThread" if is_main else f"thread {ident:#x}"
            fields += [name, str(os.getpid() if is_main else getattr(thread, "native_id", None))]
        return "\0".join(fields + frames)


def _snapshot() -> "tuple[list[int], list[str]]":
    """The threads, and their frames breadth first: each thread's innermost, then the callers of those, and so on.

    The steps are C calls with no bytecode between them, so the GIL is never handed over while we hold a frame. That
    would keep the variables of a function alive after it has returned. The collector is off meanwhile, because
    in Python 3.11 it can deadlock `_current_frames`.
    """
    innermost: dict[int, object] = {}
    frames: list[object] = []
    idents: list[int] = []
    described: list[str] = []
    steps: list[object] = []
    steps += [
        partial(steps.extend, compress([gc.enable], starmap(gc.isenabled, [()]))),
        gc.disable,
        partial(innermost.update, chain.from_iterable(map(dict.items, starmap(sys._current_frames, [()])))),
        partial(idents.extend, innermost),
        partial(frames.extend, innermost.values()),
        partial(frames.extend, filter(None, map(attrgetter("f_back"), frames))),
        partial(described.extend, map(_FRAME.format, frames)),
        frames.clear,
        innermost.clear,
    ]
    try:
        list(map(methodcaller("__call__"), steps))
    except BaseException:
        if steps[-1] is gc.enable:
            gc.enable()
        raise
    finally:
        steps.clear()
    return idents, described


def _threads_of(pid: "int | str") -> "list[str]":
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
