"""Runs as `sitecustomize` in each Python process of a wrapped job, so that there is evidence when it hangs.

The job's interpreter may be any Python 3, without stallwatch. Nothing here may fail, print, or start a thread.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120  # pathlib would slow every start
_FOLDER = os.path.dirname(_HERE)  # noqa: PTH120
_PR_SET_PTRACER = 0x59616D61
_SIGURG = 23  # ignored by default, so asking for a dump can't kill
_OLD_TORCHES = tuple("torch-2." + minor + "." for minor in "012345678")
_dump_fds = []  # type: list[int]


def _let_the_watchdog_trace() -> None:
    """Under Yama only ancestors may, and the watchdog's py-spy is none. It is written out only where Yama is on."""
    watchdog_pid = os.environ.get("STALLWATCH_TRACER_PID")
    if watchdog_pid:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(watchdog_pid)), 0, 0, 0)


def _offer_stack_dumps() -> None:
    import faulthandler

    fd = os.open(_FOLDER + "/stacks-" + str(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(_SIGURG, fd)
    while _dump_fds:  # the parent's, unless the program has closed it and used the number again
        old = _dump_fds.pop()
        if os.readlink("/proc/self/fd/" + str(old)).startswith(_FOLDER) and old != fd:  # noqa: PTH115
            os.close(old)
    _dump_fds.append(fd)


def _offer_flight_recorder() -> None:
    """torch fails if it can't make this pipe, so it is named only here: on the watchdog's host, and for one process."""
    name = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
    if os.environ.get(name, _FOLDER).startswith(_FOLDER):
        os.environ.pop(name, None)
        os.stat(_FOLDER + "/stacks-" + str(os.getpid()))  # noqa: PTH116  # it shows that this user can make files there
        os.environ[name] = _FOLDER + "/recorder-" + str(os.getpid()) + "-"


def _speak_to_an_old_torch() -> None:
    """It knows the recorder's size by another name, about which a newer one would print a warning."""
    if os.environ.get("STALLWATCH_SIZED_RECORDER"):
        names = [name for folder in sys.path if folder.endswith("-packages") for name in os.listdir(folder)]  # noqa: PTH208
        if any(name.startswith(_OLD_TORCHES) for name in names):
            os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", os.environ["TORCH_FR_BUFFER_SIZE"])


def _leave_nccl_log_to_the_user() -> None:
    """A script that has set NCCL_DEBUG since expects the lines on stdout. Ours is known by its spelling."""
    if os.environ.get("NCCL_DEBUG") != "info" and os.environ.get("NCCL_DEBUG_FILE", "").startswith(_FOLDER):
        del os.environ["NCCL_DEBUG_FILE"]


def _prepare() -> None:
    for step in (
        _let_the_watchdog_trace,
        _offer_stack_dumps,
        _offer_flight_recorder,
        _speak_to_an_old_torch,
        _leave_nccl_log_to_the_user,
    ):
        try:  # noqa: SIM105  # contextlib would slow every start
            step()
        except Exception:
            pass


def _make_way() -> None:
    """For the `sitecustomize` that this one hides."""
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _prepare()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_prepare)
    _make_way()
