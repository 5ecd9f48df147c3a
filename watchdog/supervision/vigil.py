"""The watch over one life of a job, from its launch until it is over or has to be ended."""

from __future__ import annotations

import math
import signal
import time
from dataclasses import dataclass, replace

from stallwatch.watchdog.bundles.redact import redact_for
from stallwatch.watchdog.progress import Progress
from stallwatch.watchdog.report import Report, report_at_a_glance
from stallwatch.watchdog.supervision.incidents import Incidents
from stallwatch.watchdog.supervision.job import Job
from stallwatch.watchdog.supervision.mishaps import AFTER_A_FAILED_TURN_S
from stallwatch.watchdog.supervision.signals import STOPS, SURVIVED_AFTER_S
from stallwatch.watchdog.supervision.station import Station

EXIT_CRASHED = 1
EXIT_BAD_INPUT = 2
EXIT_ENDED_BY_WATCHDOG = 124
_SAY_IT_IS_IDLE_AFTER_S = 10
_FAILED_TURNS_TO_GIVE_WAY = 3
_UNWATCHED = "The watchdog has failed, and can't tell how the job is. Its output says why."


@dataclass(frozen=True)
class Ending:
    status: int
    is_failure: bool = False
    """It stalled or crashed, so another attempt could do better."""
    by_force: bool = False


class Vigil:
    def __init__(self, job: Job, station: Station) -> None:
        self.incidents = Incidents(station, job.examine)
        self.progress = Progress("starting", "spawn", 0, 0, [], [])
        self.ready_at_s: float | None = None
        self.stop_signal: int | None = None
        self._stop_holds_until = math.inf
        self._failed_at = -math.inf
        self._job = job
        self._station = station
        self._options = station.options

    @property
    def report(self) -> Report:
        return self.incidents.report or report_at_a_glance(self.progress)

    def run(self) -> Ending:
        """Returns once the job is gone."""
        station, contained = self._station, self._station.mishaps.contained
        ending, num_failed_turns = None, 0
        while ending is None:
            with contained("follow the job"):
                self._turn()
                ending, num_failed_turns = self._decide(), 0
                continue
            self._failed_at, num_failed_turns = time.monotonic(), num_failed_turns + 1
            time.sleep(AFTER_A_FAILED_TURN_S)
            if num_failed_turns >= _FAILED_TURNS_TO_GIVE_WAY:
                with contained("tend the job"):
                    ending = self._turn_unwatched()
        with contained("announce the job's end"):
            self._publish(ending=True)
        with contained("clear up after the job"):
            if survivors := self._job.end(ending.by_force, lambda: station.signals.take_fatal() is not None):
                station.observer.error(f"Pids {survivors} outlast SIGKILL: they are stuck in the kernel or a driver.")
            else:
                return ending
        return replace(ending, is_failure=False)  # what is left of it still holds the GPUs

    def _turn_unwatched(self) -> Ending | None:
        """Nothing is judged. Signals, the port, `--then` and the exit status still work."""
        station, job = self._station, self._job
        for number in station.signals.take():
            self.stop_signal = number if number in STOPS else self.stop_signal
            job.pass_on(number)
        if (status := job.exit_status_unwatched()) is not None:
            return self._after_an_exit(status, has_crashed=False)
        if (status := station.then_status()) is not None:
            return Ending(status, by_force=True)
        if not self.incidents.report:
            station.save(Report(verdict="unknown", stage=None, summary=_UNWATCHED, processes=[], timeline=[]))
        if job.tend_unwatched(station.mishaps, station.publish):
            station.begin_then(job.url)
        return None

    def _turn(self) -> None:
        progress = self.progress = self._job.turn()
        gets_ready = self.ready_at_s is None and progress.condition == "ready"
        if gets_ready:
            self._station.note_success(progress)
        if not (progress.failure and progress.failure.is_bad_input):
            self.incidents.update(progress)
        self._publish()
        if self.ready_at_s is None:
            with self._station.mishaps.contained("show the stages"):
                self._station.observer.starting(progress)
        elif progress.condition == "ready" and not progress.has_served:
            idle_s, patience_s = progress.elapsed_s - self.ready_at_s, self._options.patience.default_s
            if self._job.url and idle_s >= min(_SAY_IT_IS_IDLE_AFTER_S, patience_s):
                self._station.mention_idleness(self._job.url)
        if gets_ready:  # last, so that --then finds the port handed over
            self.ready_at_s = progress.elapsed_s
            self._station.welcome(progress, self._job.url)

    def _decide(self) -> Ending | None:
        progress, options, observer = self.progress, self._options, self._station.observer
        if progress.failure and progress.failure.is_bad_input:
            message = redact_for(progress.failure.message)
            self._station.save(self.incidents.refusal(progress, message))
            observer.error(message)
            return Ending(EXIT_BAD_INPUT)
        if time.monotonic() > self._stop_holds_until:
            self.stop_signal, self._stop_holds_until = None, math.inf
            self.incidents.go_on()
        for number in self._station.signals.take():
            self._take_signal(number)
        has_crashed = progress.condition == "dead" and not self.stop_signal
        if has_crashed and not (self.incidents.report and self.incidents.report.verdict == "crashed"):
            return None  # the evidence comes first
        if (status := self._job.exit_status(progress)) is not None:
            return self._after_an_exit(status, has_crashed)
        if (status := self._station.then_status()) is not None:
            return Ending(status, by_force=True)
        if options.on_stall != "report" and self._is_action_due():
            trouble = "It has lost a process" if has_crashed else f"No progress for {progress.quiet_s:.0f} s"
            observer.error(f"{trouble}, so the {self._station.noun} is ended (--on-stall {options.on_stall}).")
            return self._forced(EXIT_CRASHED if has_crashed else EXIT_ENDED_BY_WATCHDOG)
        if options.ready_timeout_s and self.ready_at_s is None and progress.elapsed_s >= options.ready_timeout_s:
            self.incidents.look_now(progress)
            noun = self._station.noun
            observer.error(f"Not ready after {progress.elapsed_s:.0f} s, so the {noun} is ended (--ready-timeout).")
            return self._forced(EXIT_ENDED_BY_WATCHDOG)
        return None

    def _after_an_exit(self, status: int, has_crashed: bool) -> Ending | None:
        options = self._options
        if options.then and self.stop_signal:  # a command that was cut off didn't succeed
            status = status or 128 + self.stop_signal
        elif options.then and status == 0:
            return self._after_a_quiet_exit()
        return Ending(status, is_failure=has_crashed, by_force=has_crashed and options.on_stall != "report")

    def _after_a_quiet_exit(self) -> Ending | None:
        """The status is still that of `--then`, which may itself have told the server to go."""
        station = self._station
        if not station.has_begun_then:
            station.observer.error(f"The {station.noun} has ended without getting ready, so --then has not run.")
            return Ending(EXIT_CRASHED)
        return None if (status := station.then_status()) is None else Ending(status)

    def _forced(self, status: int) -> Ending:
        return Ending(status, is_failure=not self.stop_signal, by_force=True)

    def _take_signal(self, number: int) -> None:
        if number in STOPS and self.stop_signal != signal.SIGTERM:
            self._stop_holds_until = math.inf if number == signal.SIGTERM else time.monotonic() + SURVIVED_AFTER_S
            self.stop_signal, progress = number, self.progress
            # A start that is cut short may have been a hang to whoever cut it.
            if progress.condition in ("silent", "stopped") or self.ready_at_s is None:
                # If the signal went to the whole group, the processes that it ended didn't crash.
                seen = replace(progress, condition="stopping") if progress.condition == "dead" else progress
                with self._station.mishaps.contained("save the evidence"):
                    self.incidents.look_now(seen)
        self._job.pass_on(number)

    def _is_action_due(self) -> bool:
        report = self.incidents.report
        if self.progress.condition == "dead":
            return True
        is_sure = report is not None and report.verdict in ("stalled", "crashed")
        watched_s = time.monotonic() - self._failed_at  # a turn that failed may have missed progress
        return is_sure and min(self.progress.quiet_s, watched_s) >= self._options.act_after_s

    def _publish(self, ending: bool = False) -> None:
        notice = self._station.notice(self.progress, self.report, self._is_action_due(), ending)
        self._station.publish(notice)
        self._job.tell(notice)  # second, since the front takes the port on its first notice
