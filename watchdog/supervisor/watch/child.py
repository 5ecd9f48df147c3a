"""The wrapped command as a process, started so that it can hardly tell that we are there."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from stallwatch.probes import children
from stallwatch.watchdog.heartbeat import ADDRESS_VARIABLE
from stallwatch.watchdog.supervisor.watch.signal_forwarding import GroupSignalDetector
from stallwatch.watchdog.supervisor.watch.streams import open_streams

_SAME_SIGNAL_S = 0.5  # `timeout` signals its child and then the group


class CannotRun(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Child:
    """It shares our stdin, session and process group, so prompts, Ctrl-Z and a kill of the group work as ever."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.streams = list(open_streams())
        self._group_signals = GroupSignalDetector()
        self._seen_by_group: dict[int, float] = {}
        options = {"env": environment, "stdout": self.streams[0].jobs_end, "stderr": self.streams[-1].jobs_end}
        try:
            try:
                self.process = children.start(command, close_fds=False, **options)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # A shell would run a script that has no #! line.
                self.process = children.start(["/bin/sh", "-c", '"$@"', "sh", *command], close_fds=False, **options)
        except OSError as error:
            self.close()
            if error.errno == errno.ENOENT:
                remedy = (
                    "Put `sh -c` before a whole shell line." if " " in command[0] else "Check its spelling, and PATH."
                )
                raise CannotRun(f"{command[0]}: command not found. {remedy}", 127) from None
            raise CannotRun(f"{command[0]} can't be run ({error.strerror}). Name an executable file.", 126) from None
        finally:
            for stream in self.streams:
                os.close(stream.jobs_end)

    def read(self) -> list[bytes]:
        """From each stream."""
        if sum(stream.follow_window() for stream in self.streams):
            self.process.send_signal(signal.SIGWINCH)  # the terminal's own came before our pty had the new size
        return [stream.read() for stream in self.streams]

    def forward(self, number: int) -> None:
        if self._group_signals.saw(number):
            self._seen_by_group[number] = time.monotonic()
        has_it = time.monotonic() - self._seen_by_group.get(number, -_SAME_SIGNAL_S) < _SAME_SIGNAL_S
        if self.process.poll() is None and not (has_it and os.getpgid(self.process.pid) == os.getpgrp()):
            self.process.send_signal(number)

    def processes(self) -> list[psutil.Process]:
        return children.processes_of(self.process, ADDRESS_VARIABLE)

    def drain(self, should_go_on: Callable[[], bool]) -> list[bytes]:
        """Waits until all that was written has been passed on, as the job itself would have had to."""
        for stream in self.streams:
            stream.ask_to_drain()
        rest = [b""] * len(self.streams)
        while not all(stream.is_drained for stream in self.streams) and should_go_on():
            chunks = [stream.read() for stream in self.streams]
            rest = [(old + new)[-(1 << 20) :] for old, new in zip(rest, chunks, strict=True)]
            time.sleep(0 if any(chunks) else 0.005)
        return rest

    def close(self) -> None:
        self._group_signals.close()
        for stream in self.streams:
            stream.close()
