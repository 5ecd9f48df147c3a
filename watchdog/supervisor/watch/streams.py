"""The job's stdout and stderr: a pty where the user has a terminal, else a pipe, and a relay behind each."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import termios
from collections.abc import Iterator

from stallwatch.probes import children
from stallwatch.watchdog.supervisor.signals import blocked
from stallwatch.watchdog.supervisor.watch import relay
from stallwatch.watchdog.supervisor.watch.signal_forwarding import FORWARDED

_MAX_BYTES_A_TURN = 128 * 1024
_OUTPUT_MODES = 1


class Stream:
    def __init__(self, destination: int) -> None:
        self.destination = destination
        self.is_drained = False
        self._source: int | None
        if os.isatty(destination):
            self._source, self.jobs_end = os.openpty()
            modes = termios.tcgetattr(destination)
            modes[_OUTPUT_MODES] &= ~termios.OPOST
            termios.tcsetattr(self.jobs_end, termios.TCSANOW, modes)
            self.follow_window()
        else:
            self._source, self.jobs_end = os.pipe()
        self._start_relay()

    def read(self) -> bytes:
        """Some of what has come since the last call. Under a flood the rest is skipped."""
        if self._source is not None and (code := self._relay.poll()) is not None:
            if code < 0:  # killed, and the job must not notice
                self._tap.close()
                self._start_relay()
            else:
                self._release_source()
        try:
            data = self._tap.recv(_MAX_BYTES_A_TURN, socket.MSG_DONTWAIT)
        except OSError:
            return b""
        self.is_drained = not data
        return data

    def follow_window(self) -> bool:
        """Returns whether the size has changed."""
        with contextlib.suppress(OSError):
            if self._source is not None:
                size, before = (
                    fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)) for fd in (self.destination, self._source)
                )
                fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)
                return size != before
        return False

    def ask_to_drain(self) -> None:
        self._release_source()
        with contextlib.suppress(OSError):
            self._tap.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """The relay goes on for as long as anything of the job has the stream open."""
        self._release_source()
        self._tap.close()

    def _start_relay(self) -> None:
        self._tap, theirs = socket.socketpair()
        with theirs, blocked(*FORWARDED, signal.SIGTTOU):  # it has to outlast the job's last words
            self._relay = children.start(
                [sys.executable, "-I", "-S", relay.__file__, str(theirs.fileno())],
                stdin=self._source,
                stdout=self.destination,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def _release_source(self) -> None:
        if self._source is not None:
            os.close(self._source)
            self._source = None


def open_streams() -> Iterator[Stream]:
    """One for both where they go to the same place, which keeps their lines in order."""
    yield Stream(1)
    if not os.path.sameopenfile(1, 2):
        yield Stream(2)
