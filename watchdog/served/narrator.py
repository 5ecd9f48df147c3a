"""`serve` without `--watch`: shows the stages and keeps the probe routes honest, from inside the front."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Iterator

from stallwatch.watchdog.heartbeat import ADDRESS_VARIABLE, OUTER_ADDRESS_VARIABLE
from stallwatch.watchdog.options import Patience
from stallwatch.watchdog.outlets.port import StandIn, url_of
from stallwatch.watchdog.outlets.status import notice_for
from stallwatch.watchdog.report import report_at_a_glance
from stallwatch.watchdog.served.front import Front
from stallwatch.watchdog.served.lookout import Lookout
from stallwatch.watchdog.supervision.mishaps import AFTER_A_FAILED_TURN_S, Mishaps
from stallwatch.watchdog.supervision.observer import Observer


@contextlib.contextmanager
def narrated(listener: socket.socket, observer: Observer) -> Iterator[None]:
    narrator = _Narrator(listener, observer)
    if outer := os.environ.get(ADDRESS_VARIABLE):
        os.environ[OUTER_ADDRESS_VARIABLE] = outer
    os.environ[ADDRESS_VARIABLE] = narrator.lookout.channel.address
    thread = threading.Thread(target=narrator.run, name="narrator", daemon=True)
    thread.start()
    try:
        yield
    finally:
        narrator.over.set()
        thread.join()
        narrator.stand_in.close()
        narrator.lookout.close()


class _Narrator:
    def __init__(self, listener: socket.socket, observer: Observer) -> None:
        self.lookout = Lookout(Patience())
        self.stand_in = StandIn(listener)
        self.over = threading.Event()
        self._front = Front(self.lookout, os.getpid())
        self._url = url_of(listener)
        self._observer = observer
        self._mishaps = Mishaps(observer.error)
        self._was_ready = self._was_stuck = False
        self._is_guarded = ADDRESS_VARIABLE in os.environ  # by `watch`, which tells the stages and stalls itself

    def run(self) -> None:
        while not self.over.is_set():
            with self._mishaps.contained("follow the job"):
                self._turn()
                continue
            self.over.wait(AFTER_A_FAILED_TURN_S)
            self._front.tend_unwatched(self._mishaps, self.stand_in.heed)

    def _turn(self) -> None:
        progress = self.lookout.turn()
        report = report_at_a_glance(progress)
        self.stand_in.heed(notice := notice_for(progress, report))
        self.lookout.tell(notice)
        if not self._was_ready:
            self._was_ready = progress.condition == "ready"
            with self._mishaps.contained("show the stages"):
                if not self._is_guarded:
                    self._observer.starting(progress)
                if self._was_ready:
                    self._observer.ready(progress, self._url)
        is_stuck = progress.condition in ("silent", "stopped")
        if is_stuck and not (self._was_stuck or self._is_guarded):
            self._observer.note(
                f"No progress for {progress.quiet_s:.0f} s in {progress.stage}. {report.summary} "
                "With --watch, stallwatch would name the cause."
            )
        self._was_stuck = is_stuck
