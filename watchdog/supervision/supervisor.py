"""Runs a job under the watchdog, and again for as long as a restart is wanted and could help."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterable
from dataclasses import replace

from stallwatch.probes import children
from stallwatch.watchdog.options import WatchOptions
from stallwatch.watchdog.supervision.job import Launcher
from stallwatch.watchdog.supervision.observer import Observer
from stallwatch.watchdog.supervision.recovery import Failed, GiveUp, Recovery
from stallwatch.watchdog.supervision.signals import Signals
from stallwatch.watchdog.supervision.station import Station
from stallwatch.watchdog.supervision.vigil import EXIT_ENDED_BY_WATCHDOG, Ending, Vigil

_PAUSE_STEP_S = 0.1


class Supervisor:
    """Use it on the main thread. `listener` is the port on which the watchdog answers when the job doesn't."""

    def __init__(
        self,
        launcher: Launcher,
        options: WatchOptions,
        observer: Observer,
        listener: socket.socket | None,
        signals: Iterable[int],
        noun: str,
    ) -> None:
        self._launcher = launcher
        self._recovery = Recovery(options, launcher)
        self._station = Station(options, observer, listener, Signals(signals), self._recovery, noun)

    def run(self, title: str) -> int:
        """Returns the exit status."""
        station = self._station
        children.adopt_orphans()
        station.introduce(title)
        try:
            status = None
            while status is None:
                status = self._try_once()
            return status
        finally:
            station.close()

    def _try_once(self) -> int | None:
        vigil = Vigil(self._launcher.launch(self._recovery.fixes), self._station)
        ending = vigil.run()
        with self._station.mishaps.contained("decide what follows the job's end"):
            return self._after(vigil, ending)
        return ending.status

    def _after(self, vigil: Vigil, ending: Ending) -> int | None:
        """None for another attempt."""
        station = self._station
        report, evidence = vigil.incidents.report, vigil.incidents.evidence
        if not (ending.is_failure and report and evidence):
            if ending.status == 0 and not (vigil.stop_signal or report):
                station.note_success(vigil.progress)
                station.save(replace(vigil.report, summary=f"The {station.noun} has ended with status 0."))
            return ending.status
        if not station.options.restarts:
            return ending.status
        served_s = None if vigil.ready_at_s is None else vigil.progress.elapsed_s - vigil.ready_at_s
        plan = self._recovery.after(Failed(report, evidence, served_s))
        if isinstance(plan, GiveUp):
            station.give_up(report, plan.reason)
            return EXIT_ENDED_BY_WATCHDOG
        station.observer.note(plan.announcement)
        station.alerts.finish()  # the next attempt replaces the report that they read
        return self._pause(vigil, plan.delay_s)

    def _pause(self, vigil: Vigil, seconds: float) -> int | None:
        """Action has been taken, so /livez holds. Returns an exit status if we are asked to stop."""
        station, until = self._station, time.monotonic() + seconds
        while time.monotonic() < until:
            station.publish(station.notice(vigil.progress, vigil.report, action_due=False, ending=True))
            if number := station.signals.take_fatal():
                return 128 + number
            time.sleep(_PAUSE_STEP_S)
        return None
