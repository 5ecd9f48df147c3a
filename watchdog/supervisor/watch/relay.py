"""Copies one of a job's outputs from stdin to stdout, and offers the watchdog a copy on a socket.

It is a process of its own, so that output flows on when the watchdog has crashed. It ends as soon as stdout takes no
more, so that the job's next write fails as it would without us. It runs as a bare script, and must stay small. Its
arguments are the socket and another for `Turns`. If stdin is a pty, those of `Terminal` follow.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import socket
import stat
import sys
import termios

OUTPUT_MODES, _LOCAL_MODES = 1, 3  # their places in termios' list
_EXTPROC = 0o200000  # the pty takes its input as it is, without echo or editing
_CHUNK_BYTES = 64 * 1024
_BACKLOG_BYTES = 256 * 1024
_MAX_DRAIN_BYTES = 2 << 20  # more than a pipe holds
_TERMINAL_POLL_MS = 50
WANTS_A_TURN, IS_DONE = b"?", b"."  # from the watchdog
IS_MID_LINE, HAS_THE_TURN, HAS_ENDED_MID_LINE = b"-", b"!", b"$"  # to it
_MAX_TURN_S = 0.5


class Tap:
    """Never makes the job wait. When the watchdog lags, it loses the oldest text, and keeps the newest."""

    def __init__(self, fd: int) -> None:
        self.socket: socket.socket | None = socket.socket(fileno=fd)
        self.backlog = bytearray()

    def keep(self, data: bytes) -> None:
        if self.socket:
            self.backlog += data
        if len(self.backlog) > 2 * _BACKLOG_BYTES:
            self.backlog = bytearray(b"\n" + self.backlog[-_BACKLOG_BYTES:].partition(b"\n")[2])

    def send(self, wait: bool = False) -> None:
        with contextlib.suppress(OSError):
            while self.socket and self.backlog:
                del self.backlog[: self.socket.send(self.backlog, 0 if wait else socket.MSG_DONTWAIT)]

    def close(self) -> None:
        self.send(wait=True)
        if self.socket:
            self.socket.close()
        self.socket, self.backlog = None, bytearray()


class Turns:
    """Lets the watchdog write to our destination between two of the job's lines. It never holds the job up for long."""

    def __init__(self, fd: int) -> None:
        self.socket: socket.socket | None = socket.socket(fileno=fd)
        self._is_wanted = False
        self._is_mid_line = False

    def listen(self) -> None:
        """Take the watchdog's news, and give it its turn at once if a line has just ended."""
        self._receive(timeout_s=0)
        self._give_turns()

    def write(self, data: bytes) -> None:
        """Pass on the job's output, with the watchdog's turn after its first line end."""
        cut = data.find(b"\n") + 1 if self._is_wanted else 0
        for part in filter(None, (data[:cut], data[cut:])):
            _write_all(part)
            self._is_mid_line = not part.endswith(b"\n")
            self._give_turns()

    def close(self) -> None:
        """A job that dies leaves its progress bar open, and nobody is left to ask when the verdict comes."""
        if self._is_mid_line:
            self._send(HAS_ENDED_MID_LINE)

    def _give_turns(self) -> None:
        while self._is_wanted and not self._is_mid_line:
            self._is_wanted = False
            self._send(HAS_THE_TURN)
            self._receive(_MAX_TURN_S)

    def _receive(self, timeout_s: float) -> None:
        if not (self.socket and select.select([self.socket], [], [], timeout_s)[0]):
            return
        news = b""
        with contextlib.suppress(OSError):
            news = self.socket.recv(_CHUNK_BYTES)
        self._is_wanted = news.endswith(WANTS_A_TURN)
        self._is_mid_line &= IS_DONE not in news  # the watchdog ends its own lines
        if not news:
            self.socket = None
        elif self._is_wanted and self._is_mid_line:
            self._send(IS_MID_LINE)

    def _send(self, answer: bytes) -> None:
        with contextlib.suppress(OSError):
            if self.socket:
                self.socket.send(answer, socket.MSG_DONTWAIT)


class Source:
    """The job's stream. `read` returns what to pass on in one write, or nothing at its end."""

    poll_ms: int | None = None

    def read(self) -> bytes:
        return os.read(0, _CHUNK_BYTES)

    def keep_up(self) -> None:
        """Passes on whatever else the job has done to the stream."""


class Pipe(Source):
    """Keeps the job's writes whole, since others may write to the same destination.

    The kernel never splits a write of up to PIPE_BUF between two pages of a pipe. So the pages are taken one by one,
    through a pipe that holds only one, and joined only while a line goes on.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._page_bytes = fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, 1)

    def read(self) -> bytes:
        data = b""
        while True:
            count = os.splice(0, self._writer, self._page_bytes)
            data += os.read(self._reader, count)
            goes_on = count == self._page_bytes and not data.endswith(b"\n")
            if not (goes_on and len(data) < _CHUNK_BYTES and _is_readable(0)):
                return data


class Terminal(Source):
    """Through their output, programs also set the terminal's modes, as curses does, and read keys, as less does."""

    poll_ms = _TERMINAL_POLL_MS

    def __init__(self, name: str, first_modes: str) -> None:
        """`first_modes` is their `repr` from before the job's start. The job may have changed them by now."""
        self._name = name
        self._modes = first_modes

    def read(self) -> bytes:
        try:
            return super().read()
        finally:
            self.keep_up()  # the text may rely on the new modes

    def keep_up(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            self._pass_on_modes()
            if _is_readable(1) and self._is_being_read():
                self._pass_on_keys()

    def _pass_on_modes(self) -> None:
        modes = termios.tcgetattr(0)
        modes[_LOCAL_MODES] &= ~_EXTPROC
        if repr(modes) != self._modes:
            self._modes = repr(modes)
            modes[OUTPUT_MODES] |= termios.OPOST  # off in the pty alone, or line ends would be doubled
            if os.tcgetpgrp(1) == os.getpgrp():
                termios.tcsetattr(1, termios.TCSANOW, modes)

    def _is_being_read(self) -> bool:
        """Even a read of no bytes is refused while another waits."""
        jobs_end = os.open(self._name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            os.read(jobs_end, 0)
        except BlockingIOError:
            return True
        finally:
            os.close(jobs_end)
        return False

    def _pass_on_keys(self) -> None:
        keys, modes = os.read(1, _CHUNK_BYTES), termios.tcgetattr(0)
        modes[_LOCAL_MODES] |= _EXTPROC
        termios.tcsetattr(0, termios.TCSANOW, modes)
        os.write(0, keys)


def main(source: Source, tap: Tap, turns: Turns) -> None:
    """When the watchdog closes its half of the socket, all that is written by then is passed on before ours closes."""
    while True:
        poller = select.poll()
        poller.register(0, select.POLLIN)
        poller.register(1, 0)  # only for the news that its reader has gone
        if turns.socket:
            poller.register(turns.socket, select.POLLIN)
        if tap.socket:
            tap_fd = tap.socket.fileno()
            poller.register(tap_fd, select.POLLIN | (select.POLLOUT if tap.backlog else 0))
        events = dict(poller.poll(source.poll_ms))
        if 1 in events:
            return
        if tap.socket and events.get(tap_fd, 0) & ~select.POLLOUT:
            _copy(source, tap, turns, _MAX_DRAIN_BYTES)
            tap.close()
        else:
            _copy(source, tap, turns, _CHUNK_BYTES)
            turns.listen()
            source.keep_up()
            tap.send()


def _copy(source: Source, tap: Tap, turns: Turns, max_bytes: int) -> None:
    """Copies what is there. Raises `EOFError` or `OSError` once either side has ended."""
    while max_bytes > 0 and _is_readable(0):
        if not (data := source.read()):
            raise EOFError
        max_bytes -= len(data)
        tap.keep(data)
        turns.write(data)


def _write_all(data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        try:
            unwritten = unwritten[os.write(1, unwritten) :]
        except BlockingIOError:
            select.select([], [1], [])


def _is_readable(fd: int) -> bool:
    return bool(select.select([fd], [], [], 0)[0])


def _open_source(terminal: list[str]) -> Source:
    if terminal:
        return Terminal(*terminal)
    with contextlib.suppress(OSError):  # a sandbox may refuse to resize a pipe
        if stat.S_ISFIFO(os.fstat(0).st_mode) and hasattr(os, "splice"):  # Pythons built for an old libc lack it
            return Pipe()
    return Source()


if __name__ == "__main__":
    with (
        contextlib.closing(Tap(int(sys.argv[1]))) as watchdogs_tap,
        contextlib.closing(Turns(int(sys.argv[2]))) as watchdogs_turns,
        contextlib.suppress(EOFError, OSError),
    ):
        main(_open_source(sys.argv[3:]), watchdogs_tap, watchdogs_turns)
