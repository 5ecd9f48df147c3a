"""Copies one of a job's outputs from stdin to stdout, and offers the watchdog a copy on a socket.

It is a process of its own, so that output flows on when the watchdog has crashed. It runs as a bare script,
and must stay small. Its arguments are the socket, and a pipe that gets the errno of each write that fails.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import termios
from typing import Any

_CHUNK_BYTES = 64 * 1024
_BACKLOG_BYTES = 256 * 1024
_MAX_DRAIN_BYTES = 2 << 20  # more than a pipe holds
_OUTPUT_MODES = 1  # their place in termios' list


class Tap:
    """Never makes the job wait. When the watchdog lags, it loses the oldest text, and keeps the newest."""

    def __init__(self, fd: int) -> None:
        self.socket: socket.socket | None = socket.socket(fileno=fd)
        self.backlog = bytearray()

    def offer(self, data: bytes = b"", wait: bool = False) -> None:
        if self.socket is None:
            return
        self.backlog += data
        if len(self.backlog) > 2 * _BACKLOG_BYTES:
            self.backlog = bytearray(b"\n" + self.backlog[-_BACKLOG_BYTES:].partition(b"\n")[2])
        with contextlib.suppress(OSError):
            while self.backlog:
                del self.backlog[: self.socket.send(self.backlog, 0 if wait else socket.MSG_DONTWAIT)]

    def close(self) -> None:
        self.offer(wait=True)
        if self.socket:
            self.socket.close()
        self.socket, self.backlog = None, bytearray()


class TerminalModes:
    """Programs such as curses set the terminal's modes through their output, which is our pty."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(0)
        self._seen: list[Any] | None = termios.tcgetattr(0) if self.is_terminal else None

    def pass_on(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            if self._seen and (modes := termios.tcgetattr(0)) != self._seen:
                self._seen = list(modes)
                modes[_OUTPUT_MODES] |= termios.OPOST  # off in the pty alone, or line ends would be doubled
                if os.tcgetpgrp(1) == os.getpgrp():
                    termios.tcsetattr(1, termios.TCSANOW, modes)


def main(tap: Tap) -> None:
    """When the watchdog closes its half of the socket, all that is written by then is passed on before ours closes."""
    modes, poller = TerminalModes(), select.poll()
    poller.register(0, select.POLLIN)
    while True:
        if tap.socket:
            tap_fd = tap.socket.fileno()
            poller.register(tap_fd, select.POLLIN | (select.POLLOUT if tap.backlog else 0))
        events = dict(poller.poll())
        if tap.socket and events.get(tap_fd, 0) & ~select.POLLOUT:
            left = _MAX_DRAIN_BYTES
            while left > 0 and select.select([0], [], [], 0)[0]:
                left -= _copy(tap, modes)
            poller.unregister(tap_fd)
            tap.close()
        elif 0 in events:
            _copy(tap, modes)
        else:
            tap.offer()


def _copy(tap: Tap, modes: TerminalModes) -> int:
    try:
        data = os.read(0, _CHUNK_BYTES)
    except OSError:  # how a pty ends
        data = b""
    modes.pass_on()
    if not data:
        raise EOFError
    tap.offer(data)
    unwritten = memoryview(data)
    while unwritten:
        try:
            unwritten = unwritten[os.write(1, unwritten) :]
        except BlockingIOError:
            select.select([], [1], [])
        except BrokenPipeError:
            raise EOFError from None  # the job gets its SIGPIPE, as it would without us
        except OSError as error:  # a full disk or a lost terminal is no reason to end the job
            with contextlib.suppress(OSError):
                if not modes.is_terminal:
                    os.write(int(sys.argv[2]), bytes([error.errno or 0]))
            break
    return len(data)


if __name__ == "__main__":
    with contextlib.closing(Tap(int(sys.argv[1]))) as watchdogs_tap, contextlib.suppress(EOFError):
        main(watchdogs_tap)
