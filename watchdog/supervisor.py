"""`serve --watch`: starts the front, watches it, and acts only when action is due."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import replace

from stallwatch.watchdog.heartbeat import ADDRESS_VARIABLE
from stallwatch.watchdog.incidents import Incidents
from stallwatch.watchdog.job import Job
from stallwatch.watchdog.monitor import Monitor
from stallwatch.watchdog.observer import Observer
from stallwatch.watchdog.options import WatchOptions
from stallwatch.watchdog.port import url_of
from stallwatch.watchdog.progress import TROUBLES, Progress
from stallwatch.watchdog.redact import redact_for
from stallwatch.watchdog.report import Report, report_at_a_glance
from stallwatch.watchdog.status import notice_for
from stallwatch.watchdog.store import ReportStore

EXIT_CRASHED = 1
EXIT_BAD_INPUT = 2
EXIT_ENDED_BY_WATCHDOG = 124
_DRAIN_GRACE_S = 6
_SHORT_GRACE_S = 2


class Supervisor:
    """Use it on the main thread, of a process that has no other children."""

    def __init__(
        self, command: Sequence[str], listener: socket.socket, options: WatchOptions, observer: Observer
    ) -> None:
        self._options = options
        self._observer = observer
        self._url = url_of(listener)
        self._store = ReportStore(options.report_dir)
        self._monitor = Monitor(listener, options.patience)
        self._stop_signal: int | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._request_stop)
        observer.note(f"Watching {self._url}. Reports go to {self._store.folder}")
        environment = {**os.environ, ADDRESS_VARIABLE: self._monitor.address}
        self._job = Job(command, environment, [listener.fileno()], observer.job_output)
        self._monitor.expect_front(self._job.pid)
        self._incidents = Incidents(self._store, observer, self._job.output_tail)
        self._saved: Report | None = None
        self._was_ready = False
        self._then: subprocess.Popen[bytes] | None = None

    def run(self) -> int:
        """Returns the exit status, once nothing of the job is left."""
        grace_s = _SHORT_GRACE_S
        try:
            status = None
            while status is None:
                progress = self._turn()
                status = self._decide(progress)
            if progress.condition == "ready":
                grace_s = _DRAIN_GRACE_S
            self._publish(progress, ending=True)
            return status
        finally:
            if survivors := self._job.end(grace_s):
                self._observer.error(f"Pids {survivors} outlast SIGKILL: they are stuck in the kernel or a driver.")
            self._monitor.close()
            self._store.close()

    def _turn(self) -> Progress:
        if (code := self._job.exit_code()) is not None:
            self._monitor.note_exit(self._job.pid, code)
        progress = self._monitor.turn()
        if not (progress.failure and progress.failure.is_bad_input):
            self._incidents.update(progress)
        self._publish(progress)
        if progress.condition not in TROUBLES and (report := report_at_a_glance(progress)) != self._saved:
            self._store.save(report)
            self._saved = report
        elif self._incidents.report:
            self._saved = None
        if not self._was_ready:
            self._follow_start(progress)
        return progress

    def _follow_start(self, progress: Progress) -> None:
        self._observer.starting(progress)
        if progress.condition == "ready":
            self._was_ready = True
            self._observer.ready(progress)
            if self._options.then:
                environment = {**os.environ, "OPENAI_BASE_URL": f"{self._url}/v1"}
                self._then = subprocess.Popen(self._options.then, shell=True, env=environment)

    def _decide(self, progress: Progress) -> int | None:
        """The exit status, if it is time to end."""
        options, report = self._options, self._incidents.report
        if progress.failure and progress.failure.is_bad_input:
            message = redact_for(progress.failure.message)
            self._store.save(replace(report_at_a_glance(progress), summary=message))
            self._observer.error(message)
            return EXIT_BAD_INPUT
        if report and report.verdict == "crashed":
            return EXIT_CRASHED
        if self._stop_signal:
            if progress.condition != "ready":
                self._look_before_stopping(progress)
            return 128 + self._stop_signal if options.then else 0  # a command that was cut off didn't succeed
        if progress.condition == "dead":
            return None  # the evidence comes first
        if progress.condition == "stopping" and self._job.exit_code() is not None:
            return 0
        if self._then and (code := self._then.poll()) is not None:
            return code if code >= 0 else 128 - code
        if options.on_stall == "exit" and self._is_action_due(progress):
            self._observer.error(f"No progress for {progress.quiet_s:.0f} s, so the server is ended (--on-stall exit).")
            return EXIT_ENDED_BY_WATCHDOG
        if options.ready_timeout_s and not self._was_ready and progress.elapsed_s >= options.ready_timeout_s:
            self._incidents.look_now(progress)
            self._observer.error(
                f"Not ready after {progress.elapsed_s:.0f} s, so the server is ended (--ready-timeout)."
            )
            return EXIT_ENDED_BY_WATCHDOG
        return None

    def _look_before_stopping(self, progress: Progress) -> None:
        """A start that is cut short may have been a hang to whoever cut it."""
        if progress.condition in ("silent", "stopped") or not self._was_ready:
            # If the signal went to the whole group, the processes that it ended didn't crash.
            self._incidents.look_now(
                replace(progress, condition="stopping") if progress.condition == "dead" else progress
            )

    def _is_action_due(self, progress: Progress) -> bool:
        report = self._incidents.report
        if progress.condition == "dead":
            return True
        return report is not None and report.verdict == "stalled" and progress.quiet_s >= self._options.act_after_s

    def _publish(self, progress: Progress, ending: bool = False) -> None:
        report = self._incidents.report or report_at_a_glance(progress)
        self._monitor.publish(notice_for(progress, report, self._is_action_due(progress), ending))

    def _request_stop(self, number: int, _frame: object) -> None:
        self._stop_signal = number
