"""Follows one trouble from its first sign to its end: looks into it, reports it once, says if it passes."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from stallwatch.probes.deadline import abandonable
from stallwatch.watchdog.diagnosis import diagnose
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.gather import gather_watched
from stallwatch.watchdog.observer import Observer
from stallwatch.watchdog.progress import TROUBLES, Condition, Progress
from stallwatch.watchdog.report import Report
from stallwatch.watchdog.store import ReportStore

_LOOK_AGAIN_S = 10  # a process that was computing may be stuck by now, or the other way round


class Incidents:
    def __init__(self, store: ReportStore, observer: Observer, output_tail: Callable[[], list[str]]) -> None:
        self.report: Report | None = None
        """The diagnosis of the present trouble, once there is one."""
        self._store = store
        self._observer = observer
        self._output_tail = output_tail
        self._look: Future[Evidence] | None = None
        self._looked_at: tuple[Condition, float] | None = None
        self._quiet_s = 0.0

    def update(self, progress: Progress) -> None:
        if progress.condition not in TROUBLES:
            if self.report and progress.condition != "stopping":
                self._observer.note(f"Recovered after {self._quiet_s:.0f} s: work is advancing again.")
            self.report = self._look = self._looked_at = None
            return
        self._quiet_s = progress.quiet_s
        is_new = self._looked_at is None or self._looked_at[0] != progress.condition
        is_stale = self._looked_at is not None and progress.elapsed_s - self._looked_at[1] >= _LOOK_AGAIN_S
        if is_new or (is_stale and self._look is None):
            self._looked_at = progress.condition, progress.elapsed_s
            self._look = abandonable(lambda: gather_watched(progress, self._output_tail()))
        elif self._look and self._look.done():
            look, self._look = self._look, None
            self._record(look.result())

    def look_now(self, progress: Progress) -> None:
        """Before the job is ended with its state unexamined."""
        if self.report is None:
            self._record(gather_watched(progress, self._output_tail()))

    def _record(self, evidence: Evidence) -> None:
        report, earlier = diagnose(evidence), self.report
        if earlier and _gist(earlier) == _gist(report):
            return
        # A crash gets a bundle of its own, so that the stacks of the stall before it are kept.
        bundle = earlier.bundle if earlier and report.verdict != "crashed" else None
        self.report = replace(report, bundle=bundle or self._store.new_bundle_name())
        path = self._store.folder / str(self.report.bundle)
        problem = self._store.save_incident(self.report, evidence)
        self._observer.incident(
            self.report, evidence, f"not yet written to {path}: {problem}" if problem else str(path)
        )


def _gist(report: Report) -> object:
    return report.verdict, report.stage, report.culprits, [finding.cause for finding in report.findings]
