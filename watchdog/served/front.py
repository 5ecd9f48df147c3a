"""Who may speak for our engine, and the least that keeps it on its port when the watchdog has failed."""

from __future__ import annotations

import json
from collections.abc import Callable

from stallwatch.probes import children
from stallwatch.watchdog.outlets.status import Notice, unwatched_notice
from stallwatch.watchdog.served.lookout import Lookout
from stallwatch.watchdog.supervision.mishaps import Mishaps
from stallwatch.watchdog.tracking.beats import Heartbeat
from stallwatch.watchdog.tracking.tracker import UNRESPONSIVE_S


class Front:
    def __init__(self, lookout: Lookout, pid: int) -> None:
        self.serves_unwatched = False
        self._lookout = lookout
        self._pid = pid
        self._ranks: set[int] = set()
        self._serves = False
        self._heard_at = 0.0
        lookout.channel.admits = self._admits
        lookout.expect_front(pid)

    def tend_unwatched(self, mishaps: Mishaps, publish: Callable[[Notice], None]) -> bool:
        """See `Job`. It goes by the front's own word."""
        lookout = self._lookout
        is_mute = False  # a front that we can't hear may be well
        with mishaps.contained("hear the server"):
            heard, now = lookout.channel.receive(0), lookout.clock.now()
            is_mute = now - self._heard_at >= UNRESPONSIVE_S
            for pid, beat in heard:
                lookout.hear(pid, beat, now)
        answers = self.serves_unwatched = self._serves and not is_mute
        publish(notice := unwatched_notice(can_serve=answers, front_answers=answers))
        if answers:
            lookout.channel.tell(self._pid, json.dumps(vars(notice)).encode())
        return answers

    def _admits(self, pid: int, beat: Heartbeat) -> bool:
        """Whoever is heard counts as vital, so the end of a helper that sent heartbeats would pass for a crash."""
        if pid == self._pid:
            self._serves = beat.answers_http and not (beat.stopping or beat.failure)
            self._heard_at = self._lookout.clock.now()
            self._ranks.update([] if beat.outposts else beat.rank_pids)
            return True
        return beat.role == "rank" and (pid in self._ranks or children.is_ours(pid))
