"""Who may speak for our engine, and the least that keeps it on its port when the watchdog has failed."""

from __future__ import annotations

import json
from collections.abc import Callable

from stallwatch.probes import children
from stallwatch.watchdog.monitor.messages import Heartbeat
from stallwatch.watchdog.monitor.tracker import UNRESPONSIVE_S
from stallwatch.watchdog.output.status import Notice, unwatched_notice
from stallwatch.watchdog.supervisor.error_boundary import ErrorBoundary
from stallwatch.watchdog.supervisor.serve.engine_monitor import EngineMonitor


class Front:
    def __init__(self, monitor: EngineMonitor, pid: int) -> None:
        self.serves_unwatched = False
        self._monitor = monitor
        self._pid = pid
        self._ranks: set[int] = set()
        self._serves = False
        self._heard_at = 0.0
        monitor.channel.admits = self._admits
        monitor.expect_front(pid)

    def poll_unwatched(self, errors: ErrorBoundary, publish: Callable[[Notice], None]) -> bool:
        """See `Job`. It goes by the front's own word."""
        monitor = self._monitor
        is_mute = False  # a front that we can't hear may be well
        with errors.contained("hear the server"):
            heard, now = monitor.channel.receive(0), monitor.clock.now()
            is_mute = now - self._heard_at >= UNRESPONSIVE_S
            for pid, beat in heard:
                monitor.on_heartbeat(pid, beat, now)
        answers = self.serves_unwatched = self._serves and not is_mute
        publish(notice := unwatched_notice(can_serve=answers, front_answers=answers))
        if answers:
            monitor.channel.tell(self._pid, json.dumps(vars(notice)).encode())
        return answers

    def _admits(self, pid: int, beat: Heartbeat) -> bool:
        """Whoever is heard counts as vital, so the end of a helper that sent heartbeats would pass for a crash."""
        if pid == self._pid:
            self._serves = beat.answers_http and not (beat.stopping or beat.failure)
            self._heard_at = self._monitor.clock.now()
            self._ranks.update([] if beat.outposts else beat.rank_pids)
            return True
        return beat.role == "rank" and (pid in self._ranks or children.is_ours(pid))
