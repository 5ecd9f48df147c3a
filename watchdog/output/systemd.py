"""The notifications of a `Type=notify` unit. Without systemd it does nothing."""

from __future__ import annotations

import contextlib
import os
import socket
import time

from stallwatch.watchdog.output.status import Notice

_REPEAT_S = 1.0
_EXTENSION_MARGIN_S = 15  # for the evidence to be saved before systemd acts


class Systemd:
    """It takes systemd's variables out of the environment, so that the job doesn't speak for the unit too."""

    def __init__(self, act_after_s: float) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        limit_us, watched_pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._is_watched = limit_us.isdecimal() and watched_pid in ("", str(os.getpid()))
        self._repeat_s = min(_REPEAT_S, int(limit_us) / 4e6) if self._is_watched else _REPEAT_S
        self._extension_us = int((min(act_after_s, 24 * 3600) + _EXTENSION_MARGIN_S) * 1e6)
        self._was_ready = False
        self._sent: tuple[str, float] = "", 0

    def publish(self, notice: Notice) -> None:
        status, now = notice.status, time.monotonic()
        text = "Ready" if status["ready"] else notice.refusal
        if text == self._sent[0] and now - self._sent[1] < self._repeat_s:
            return
        lines, is_newly_ready = [f"STATUS={' '.join(text.split())}"], status["ready"] and not self._was_ready
        if is_newly_ready:
            lines.append("READY=1")
        elif not self._was_ready and (status["verdict"] == "progressing" or "watchdog_failed" in status):
            lines.append(f"EXTEND_TIMEOUT_USEC={self._extension_us}")
        if self._is_watched and not notice.action_due:
            lines.append("WATCHDOG=1")
        if self._send("\n".join(lines)):
            self._sent = text, now
            self._was_ready |= is_newly_ready

    def announce_stop(self) -> None:
        self._send("STOPPING=1")

    def _send(self, message: str) -> bool:
        """Whether it was taken. All units share systemd's queue, and we don't wait while that is full."""
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
                return True
        return False
