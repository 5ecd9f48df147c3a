"""Starts the rank processes, and makes sure that none outlives the API server."""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from multiprocessing.process import BaseProcess

from stallwatch.engine.worker import main
from stallwatch.engine.worker.messages import Channel, RankPlacement

_parent_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


class RankProcess:
    def __init__(
        self, rank: int, start_method: str, channels: list[Connection], close_in_child: list[Connection]
    ) -> None:
        """`channels`: to the API server, then to its peers."""
        self.rank = rank
        lifeline, self._lifeline = Pipe(duplex=False)
        _parent_ends.add(self._lifeline)
        with lifeline, _sigint_blocked():
            self._process = _start(rank, start_method, [lifeline, *channels], close_in_child)
            assert self._process.pid is not None
            self.pid = self._process.pid
            _kill_on_hangup(lifeline, self.pid)

    def exit_code(self, timeout_s: float) -> int | None:
        """Negative for a signal. None if it is still there after the wait."""
        if isinstance(self._process, BaseProcess):
            self._process.join(timeout_s)
            return self._process.exitcode
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        return self._process.returncode

    def kill(self) -> None:
        """A rank has nothing to save, and an orderly NCCL shutdown can hang."""
        self._lifeline.close()
        self._process.kill()


class LocalRank(RankProcess):
    """A child of the API server. See `Rank`."""

    def __init__(
        self, placement: RankPlacement, start_method: str, peers: list[Connection], close_in_child: list[Connection]
    ) -> None:
        parent_end, rank_end = Pipe()
        _parent_ends.add(parent_end)
        with rank_end:
            super().__init__(placement.local_rank, start_method, [rank_end, *peers], close_in_child)
        self.channel, self.placement, self.name = Channel(parent_end), placement, f"Rank {self.rank} (pid {self.pid})"


def module_command(module: str, *arguments: str) -> list[str]:
    ignore_cwd = ["-P"] if sys.version_info >= (3, 11) else []
    return [sys.executable, *ignore_cwd, "-m", module, *arguments]


def launch_ranks(num_ranks: int, start_method: str) -> list[LocalRank]:
    """Rank 0 gets a connection to each other rank, for its step plans."""
    pairs = [Pipe() for _ in range(1, num_ranks)]
    peers_by_rank = [[leader_end for leader_end, _ in pairs], *([own_end] for _, own_end in pairs)]
    all_ends = [end for pair in pairs for end in pair]
    try:
        return [
            LocalRank(
                RankPlacement(rank, num_ranks), start_method, peers, [end for end in all_ends if end not in peers]
            )
            for rank, peers in enumerate(peers_by_rank)
        ]
    finally:
        for end in all_ends:
            end.close()


def _start(
    rank: int, method: str, connections: list[Connection], close_in_child: list[Connection]
) -> subprocess.Popen[bytes] | BaseProcess:
    if method == "spawn":
        # Unlike multiprocessing's spawn, this doesn't run the user's script again: no main guard is needed.
        fds = [connection.fileno() for connection in connections]
        command = module_command(main.__name__, "--rank", str(rank), "--fds", *map(str, fds))
        return subprocess.Popen(command, pass_fds=fds, stdin=subprocess.DEVNULL)
    inherited = close_in_child if method == "fork" else []
    process: BaseProcess = multiprocessing.get_context(method).Process(  # type: ignore[attr-defined]
        target=main.run, args=(rank, connections, inherited), name=f"rank-{rank}", daemon=True
    )
    process.start()
    return process


def _kill_on_hangup(lifeline: Connection, pid: int) -> None:
    """Have the kernel send SIGKILL when the pipe's other end closes, as it does when the API server dies.

    That also ends a rank which is stopped or holds the GIL. PR_SET_PDEATHSIG wouldn't do: it follows the
    parent *thread*, and under forkserver the parent isn't the API server.
    """
    fd = lifeline.fileno()
    with contextlib.suppress(OSError):  # a sandbox may refuse; the rank then ends when it finds its link closed
        fcntl.fcntl(fd, fcntl.F_SETOWN, pid)
        fcntl.fcntl(fd, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)


@contextlib.contextmanager
def _sigint_blocked() -> Iterator[None]:
    """Children inherit the mask, so Ctrl-C reaches only the parent, from their first instruction on."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _close_parent_ends() -> None:
    """Any forked child that kept these would keep the ranks alive after the API server's death."""
    for connection in _parent_ends:
        connection.close()


os.register_at_fork(after_in_child=_close_parent_ends)
