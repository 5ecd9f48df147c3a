"""A job's stdout or stderr where that is a terminal, a pipe or a socket: one of the same kind, and a relay."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import socket
import stat
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator

from stallwatch.probes import children
from stallwatch.probes.deadline import run_in_daemon_thread
from stallwatch.watchdog.supervisor.signals import blocked
from stallwatch.watchdog.supervisor.watch import relay
from stallwatch.watchdog.supervisor.watch.signal_forwarding import FORWARDED

_MAX_BYTES_PER_READ = 128 * 1024


class RelayedStream:
    """See `Output`."""

    def __init__(self, destination: int, closes_destination: bool) -> None:
        """With `closes_destination`, the reader gets its end of file as soon as the job closes the stream."""
        self.is_drained = False
        self._has_ended_mid_line = False
        self._destination = destination
        self._closes_destination = closes_destination
        self._lock = threading.Lock()
        self._source: int | None
        """Held only to hand it to another relay, if this one is killed."""
        self._source, self.jobs_end = _open_like(destination)
        self._terminal = _describe_terminal(self.jobs_end)
        self._tap, self._relays_tap = socket.socketpair()
        self._turns, self._relays_turns = socket.socketpair()
        self._turns.setblocking(False)
        self.follow_window()
        self._relay = self._start_relay()
        run_in_daemon_thread(self._keep_relaying)

    def read(self) -> bytes:
        try:
            data = self._tap.recv(_MAX_BYTES_PER_READ, socket.MSG_DONTWAIT)
        except OSError:
            return b""
        self.is_drained = not data
        return data

    @contextlib.contextmanager
    def turn(self, patience_s: float) -> Iterator[bool]:
        answer, deadline = b"", time.monotonic() + patience_s
        self._take_late_answers()
        with contextlib.suppress(OSError, ValueError):
            self._turns.send(relay.WANTS_A_TURN)
            while answer != relay.HAS_THE_TURN and _is_readable_by(self._turns, deadline):
                if not (answer := self._turns.recv(1)):
                    break
                self._has_ended_mid_line |= answer == relay.HAS_ENDED_MID_LINE
        has_ended_mid_line, self._has_ended_mid_line = self._has_ended_mid_line, False
        try:
            yield has_ended_mid_line or answer == relay.IS_MID_LINE
        finally:
            with contextlib.suppress(OSError):
                self._turns.send(relay.IS_DONE)

    def follow_window(self) -> bool:
        with self._lock, contextlib.suppress(OSError):
            if self._source is not None:
                size = fcntl.ioctl(self._destination, termios.TIOCGWINSZ, bytes(8))
                before = fcntl.ioctl(self._source, termios.TIOCGWINSZ, bytes(8))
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
        self._take_late_answers()
        self._tap.close()
        self._turns.close()

    def _take_late_answers(self) -> None:
        with contextlib.suppress(OSError):
            self._has_ended_mid_line |= relay.HAS_ENDED_MID_LINE in self._turns.recv(_MAX_BYTES_PER_READ)

    def _keep_relaying(self) -> None:
        """Replaces a relay that is killed. Once one ends by itself, the job's writes have to fail at once."""
        try:
            while self._relay.wait() < 0:
                with self._lock:
                    if self._source is None:
                        return
                    self._relay = self._start_relay()
        finally:
            self._release_source()
        if self._closes_destination:
            close_our_copy(self._destination)

    def _start_relay(self) -> subprocess.Popen[bytes]:
        sockets = [self._relays_tap.fileno(), self._relays_turns.fileno()]
        with blocked(*FORWARDED, signal.SIGTTIN, signal.SIGTTOU):  # it must pass on the job's last output
            return children.start(
                [sys.executable, "-I", "-S", relay.__file__, *map(str, sockets), *self._terminal],
                stdin=self._source,
                stdout=self._destination,
                stderr=subprocess.DEVNULL,
                pass_fds=sockets,
            )

    def _release_source(self) -> None:
        with self._lock:
            if self._source is not None:
                os.close(self._source)
                self._relays_tap.close()
                self._relays_turns.close()
                self._source = None


def close_our_copy(fd: int) -> None:
    """Lets the other end of a standard descriptor notice when the job closes it. The number stays taken."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, fd)
    os.close(nowhere)


def _is_readable_by(connection: socket.socket, deadline: float) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(max(deadline - time.monotonic(), 0) * 1000))


def _describe_terminal(jobs_end: int) -> list[str]:
    """The arguments of `relay.Terminal`, or none for another kind of stream."""
    if not os.isatty(jobs_end):
        return []
    return [os.ttyname(jobs_end), repr(termios.tcgetattr(jobs_end))]


def _open_like(destination: int) -> tuple[int, int]:
    """Returns the relay's end and the job's."""
    if os.isatty(destination):
        source, jobs_end = os.openpty()
        modes = termios.tcgetattr(destination)
        modes[relay.OUTPUT_MODES] &= ~termios.OPOST
        termios.tcsetattr(jobs_end, termios.TCSANOW, modes)
        return source, jobs_end
    if stat.S_ISSOCK(os.fstat(destination).st_mode):
        ours, theirs = socket.socketpair()
        return ours.detach(), theirs.detach()
    source, jobs_end = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(jobs_end, fcntl.F_SETPIPE_SZ, fcntl.fcntl(destination, fcntl.F_GETPIPE_SZ))
    return source, jobs_end
