"""Feeds the tracker from the heartbeat channel and /proc, and keeps the port answered."""

from __future__ import annotations

import json
import socket
import time
from concurrent.futures import Future

from stallwatch.probes.counters import read_counters
from stallwatch.probes.deadline import abandonable
from stallwatch.watchdog.channel import Channel
from stallwatch.watchdog.lookout import Lookout
from stallwatch.watchdog.options import Patience
from stallwatch.watchdog.port import StandIn
from stallwatch.watchdog.progress import Progress
from stallwatch.watchdog.status import Notice
from stallwatch.watchdog.tracker import Tracker

_TURN_S = 0.1
_TURN_WHEN_READY_S = 0.25
_LOOK_EVERY_S = 0.5
_MAX_GAP_S = 1.0


class AttentiveClock:
    """Counts only time that the watchdog witnessed. If it was paused with the job, nothing stalled."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._elapsed = 0.0

    def now(self) -> float:
        before, self._last = self._last, time.monotonic()
        self._elapsed += min(self._last - before, _MAX_GAP_S)
        return self._elapsed


class Monitor:
    def __init__(self, listener: socket.socket, patience: Patience) -> None:
        self._channel = Channel()
        self.address = self._channel.address
        self._clock = AttentiveClock()
        self._tracker = Tracker(patience)
        self._stand_in = StandIn(listener)
        self._lookout = Lookout()
        self._look: Future[bool] | None = None
        self._looked_at = 0.0
        self._progress = self._tracker.progress(0)

    def expect_front(self, pid: int) -> None:
        self._tracker.expect(pid, "front", None, self._clock.now())

    def note_exit(self, pid: int, exit_code: int) -> None:
        self._tracker.note_exit(pid, exit_code, self._clock.now())

    def turn(self) -> Progress:
        """Listens for a fraction of a second."""
        now = self._clock.now()
        until = now + (_TURN_WHEN_READY_S if self._progress.condition == "ready" else _TURN_S)
        while now < until:
            heard = self._channel.receive(until - now)
            now = self._clock.now()
            for pid, beat in heard:
                self._tracker.hear(pid, beat, now)
        if now - self._looked_at >= _LOOK_EVERY_S:
            self._looked_at = now
            self._look_from_outside(now)
        if self._look and self._look.done():
            if not self._look.exception() and self._look.result():
                self._tracker.note_movement(now)
            self._look = None
        self._progress = self._tracker.progress(now)
        return self._progress

    def publish(self, notice: Notice) -> None:
        front = self._progress.front
        front_answers = front is not None and front.is_responsive and not notice.ending
        self._stand_in.answer_with(None if front_answers else notice)
        # A front that is starting or frozen reads nothing, and would later find a queue of stale notices.
        if front and front.pid and (front_answers or notice.ending):
            self._channel.tell(front.pid, json.dumps(vars(notice)).encode())

    def close(self) -> None:
        self._stand_in.close()
        self._channel.close()

    def _look_from_outside(self, now: float) -> None:
        for pid in self._tracker.live_pids():
            self._tracker.observe(pid, read_counters(pid), now)
        progress = self._progress
        if self._look is None and progress.quiet_s >= _LOOK_EVERY_S:  # while heartbeats come, there is no need
            self._look = abandonable(lambda: self._lookout.look(progress))
