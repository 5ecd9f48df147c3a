"""The job's stdout and stderr: a pty where the user has a terminal, else a pipe, and a relay behind each."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import stat
import subprocess
import sys
import termios
from collections.abc import Iterator

from stallwatch.probes import children
from stallwatch.watchdog.supervisor.signals import blocked
from stallwatch.watchdog.supervisor.watch import relay
from stallwatch.watchdog.supervisor.watch.signal_forwarding import FORWARDED

_MAX_BYTES_PER_READ = 128 * 1024
_OUTPUT_MODES = 1
_DEV_FULL = os.makedev(1, 7)


class Stream:
    def __init__(self, *destinations: int) -> None:
        self.destinations = destinations
        self.destination = destination = destinations[0]
        self.is_drained = False
        self._errors, self._relays_errors = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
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
            data = self._tap.recv(_MAX_BYTES_PER_READ, socket.MSG_DONTWAIT)
        except OSError:
            return b""
        self.is_drained = not data
        return data

    def take_write_error(self) -> str | None:
        """Why the relay has had to drop output, if it has."""
        try:
            return os.strerror(os.read(self._errors, 16)[0])
        except BlockingIOError:
            return None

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
        os.close(self._errors)
        os.close(self._relays_errors)

    def _start_relay(self) -> None:
        self._tap, theirs = socket.socketpair()
        with theirs, blocked(*FORWARDED, signal.SIGTTOU):  # it must pass on the job's last output
            fds = [theirs.fileno(), self._relays_errors]
            self._relay = children.start(
                [sys.executable, "-I", "-S", relay.__file__, *map(str, fds)],
                stdin=self._source,
                stdout=self.destination,
                stderr=subprocess.DEVNULL,
                pass_fds=fds,
            )

    def _release_source(self) -> None:
        if self._source is not None:
            os.close(self._source)
            self._source = None


def open_streams() -> Iterator[Stream]:
    """One for both where they go to the same place, which keeps their lines in order.

    A destination that can take no output gets none: the job inherits it, and sees the error for itself.
    """
    for destinations in [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]:
        if not _refuses_output(destinations[0]):
            yield Stream(*destinations)


def _refuses_output(fd: int) -> bool:
    is_full_device = stat.S_ISCHR((status := os.fstat(fd)).st_mode) and status.st_rdev == _DEV_FULL
    return is_full_device or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
