"""`serve` without `--watch`: shows the stages and keeps the probe routes honest, from inside the front."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Iterator

from stallwatch.watchdog.heartbeat import ADDRESS_VARIABLE
from stallwatch.watchdog.options import Patience
from stallwatch.watchdog.outlets.port import StandIn, url_of
from stallwatch.watchdog.outlets.status import notice_for
from stallwatch.watchdog.report import report_at_a_glance
from stallwatch.watchdog.served.lookout import Lookout
from stallwatch.watchdog.supervision.observer import Observer


@contextlib.contextmanager
def narrated(listener: socket.socket, observer: Observer) -> Iterator[None]:
    lookout = Lookout(Patience())
    lookout.expect_front(os.getpid())
    os.environ[ADDRESS_VARIABLE] = lookout.channel.address
    over, stand_in = threading.Event(), StandIn(listener)
    arguments = lookout, stand_in, url_of(listener), observer, over
    thread = threading.Thread(target=_narrate, args=arguments, name="narrator", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        stand_in.close()
        lookout.close()


def _narrate(lookout: Lookout, stand_in: StandIn, url: str, observer: Observer, over: threading.Event) -> None:
    was_ready = was_stuck = False
    while not over.is_set():
        progress = lookout.turn()
        report = report_at_a_glance(progress)
        stand_in.heed(notice := notice_for(progress, report))
        lookout.tell(notice)
        if not was_ready:
            observer.starting(progress)
            if was_ready := progress.condition == "ready":
                observer.ready(progress, url)
        is_stuck = progress.condition in ("silent", "stopped")
        if is_stuck and not was_stuck:
            observer.note(
                f"No progress for {progress.quiet_s:.0f} s in {progress.stage}. {report.summary} "
                "With --watch, stallwatch would name the cause."
            )
        was_stuck = is_stuck
