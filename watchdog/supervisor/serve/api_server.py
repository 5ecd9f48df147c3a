"""Accepts heartbeats only from our engine's processes, and keeps it on its port when the watchdog has failed."""

from __future__ import annotations

import json
from collections.abc import Callable

from stallwatch.probes import children
from stallwatch.watchdog.monitor.messages import Heartbeat
from stallwatch.watchdog.monitor.tracker import UNRESPONSIVE_S
from stallwatch.watchdog.output.status import Notice, unwatched_notice
from stallwatch.watchdog.supervisor.error_boundary import ErrorBoundary
from stallwatch.watchdog.supervisor.serve.engine_monitor import EngineMonitor


class ApiServerLink:
    def __init__(self, monitor: EngineMonitor, pid: int) -> None:
        self.serves_unwatched = False
        self._monitor = monitor
        self._pid = pid
        self._ranks: set[int] = set()
        self._serves = False
        self._last_heartbeat_at = 0.0
        monitor.channel.admits = self._admits
        monitor.expect_api_server(pid)

    def poll_unwatched(self, errors: ErrorBoundary, publish: Callable[[Notice], None]) -> bool:
        """See `Job`. It relies on the API server's heartbeats alone."""
        monitor = self._monitor
        is_silent = False  # if we can't read its heartbeats, it may still be healthy
        with errors.contained("read the server's heartbeats"):
            heard, now = monitor.channel.receive(0), monitor.clock.now()
            is_silent = now - self._last_heartbeat_at >= UNRESPONSIVE_S
            for pid, beat in heard:
                monitor.on_heartbeat(pid, beat, now)
        answers = self.serves_unwatched = self._serves and not is_silent
        publish(notice := unwatched_notice(can_serve=answers, api_server_answers=answers))
        if answers:
            monitor.channel.tell(self._pid, json.dumps(vars(notice)).encode())
        return answers

    def _admits(self, pid: int, beat: Heartbeat) -> bool:
        """Every accepted sender counts as essential, so a helper's exit would look like a crash."""
        if pid == self._pid:
            self._serves = beat.answers_http and not (beat.stopping or beat.failure)
            self._last_heartbeat_at = self._monitor.clock.now()
            self._ranks.update([] if beat.agents else beat.rank_pids)
            return True
        return beat.role == "rank" and (pid in self._ranks or children.is_ours(pid))
