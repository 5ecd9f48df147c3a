"""The watched child process: its output, and its end."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import IO

import psutil

from stallwatch.probes.deadline import abandonable

_PR_SET_CHILD_SUBREAPER = 36
_TAIL_LINES = 200
_MAX_LINE_BYTES = 64 * 1024
_KILL_WAIT_S = 5


class Job:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        pass_fds: Sequence[int],
        on_output: Callable[[int, bytes], None],
    ) -> None:
        # Orphans come to us, so that we can wait until their GPU memory is free and leave no zombies.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        # The child inherits this mask: on Ctrl-C it has to stay until we have taken the evidence.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                pass_fds=pass_fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._process.pid
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        streams = {1: self._process.stdout, 2: self._process.stderr}
        self._relays = [abandonable(partial(self._relay, s, fd, on_output)) for fd, s in streams.items() if s]

    def exit_code(self) -> int | None:
        return self._process.poll()

    def output_tail(self) -> list[str]:
        return list(self._tail.copy())

    def end(self, grace_s: float) -> list[int]:
        """Asks the job to stop, then kills all that descends from us. Returns the pids that would not die."""
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        deadline = time.monotonic() + _KILL_WAIT_S
        while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(left, timeout=0.5)
        wait(self._relays, timeout=1)
        return [process.pid for process in left]

    def _relay(self, stream: IO[bytes], fd: int, on_output: Callable[[int, bytes], None]) -> None:
        with stream:
            while line := stream.readline(_MAX_LINE_BYTES):
                self._tail.append(line[:4000].decode(errors="replace").rstrip())
                with contextlib.suppress(OSError):  # the job goes on though our own output is gone
                    on_output(fd, line)
