"""Follows one trouble from its first sign to its end: looks into it, reports it once, says if it passes."""

from __future__ import annotations

import socket
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace

from stallwatch.probes.deadline import Unavailable, run_in_daemon_thread, settle
from stallwatch.watchdog.collect.logs import read_text
from stallwatch.watchdog.diagnosis.diagnose import diagnose
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.model.progress import UNHEALTHY, Condition, Failure, Progress
from stallwatch.watchdog.model.report import ProcessId, Report, report_from_progress
from stallwatch.watchdog.supervisor.context import SupervisorContext

_LOOK_AGAIN_S = 10  # a process that was computing may be stuck by now, or the other way round
_LOOK_AGAIN_AT_LEAST_EVERY_S = 60
_LOOK_LIMIT_S = 15  # each probe has a shorter deadline, but reading /proc around them can block too


class Incidents:
    def __init__(self, context: SupervisorContext, examine: Callable[[Progress], Callable[[], Evidence]]) -> None:
        self.report: Report | None = None
        """The diagnosis of the present trouble, once there is one."""
        self.evidence: Evidence | None = None
        self._context = context
        self._examine = examine
        self._look: Future[Evidence] | None = None
        self._looked_at: tuple[Condition, float] | None = None
        self._quiet_s = 0.0
        self._is_last_word = False
        self._is_aloud = True
        self._bundle_of_doubt: str | None = None
        """Of an `unknown` that passed. A job that computes in long stretches is remarked on only once."""

    def update(self, progress: Progress) -> None:
        if progress.condition not in UNHEALTHY:
            if not self._is_last_word and progress.condition != "stopping":
                self._note_calm(progress)
            return
        self._quiet_s = progress.quiet_s
        pause_s = min(max(_LOOK_AGAIN_S, progress.quiet_s / 4), _LOOK_AGAIN_AT_LEAST_EVERY_S)
        is_new = self._looked_at is None or self._looked_at[0] != progress.condition
        age_s = progress.elapsed_s - self._looked_at[1] if self._looked_at else 0
        if is_new or (age_s >= pause_s and self._look is None and progress.condition != "dead"):
            self._looked_at = progress.condition, progress.elapsed_s
            self._look = self._examination(progress)
        elif self._look and (self._look.done() or age_s >= _LOOK_LIMIT_S):
            look, self._look = self._look, None
            self._record(look, progress)

    def look_now(self, progress: Progress) -> None:
        """Before the job is ended with its state unexamined."""
        if self.report is None:
            wait([look := self._examination(progress)], _LOOK_LIMIT_S)
            self._record(look, progress)
        self._is_last_word = True

    def refusal(self, progress: Progress, message: str) -> Report:
        """Our engine has turned its input down. The message says all, and no probe is needed."""
        evidence = replace(
            _bare(progress, "not needed"),
            engine="stallwatch",
            timeline=progress.timeline,
            failure=Failure(message, is_bad_input=True),
            logs={"the engine's report": read_text(message)},
        )
        return replace(self._diagnosis(evidence, progress), summary=message, culprits=[], next_step=None)

    def go_on(self) -> None:
        """The job wasn't ended after all."""
        self._is_last_word = False
        if self.report and self.report.verdict in ("ready", "progressing"):
            self.report = self.evidence = None

    def _note_calm(self, progress: Progress) -> None:
        if self.report:
            self._context.note_recovery(self._quiet_s, self._is_aloud)
            if self.report.verdict == "unknown":
                self._bundle_of_doubt = self.report.bundle
        self.report = self.evidence = self._look = self._looked_at = None
        self._context.save(report_from_progress(progress))

    def _examination(self, progress: Progress) -> Future[Evidence]:
        with self._context.errors.contained("run the probes"):
            look = run_in_daemon_thread(examine := self._examine(progress))
            if look.done() and isinstance(look.exception(), Unavailable):  # the job has used up the threads
                settle(look := Future(), examine)
            return look
        return run_in_daemon_thread(lambda: _bare(progress, "they could not be started"))

    def _evidence_from(self, look: Future[Evidence], progress: Progress) -> Evidence:
        if not look.done():
            return _bare(progress, f"no answer within {_LOOK_LIMIT_S} s")
        with self._context.errors.contained("run the probes"):
            return look.result()
        return _bare(progress, f"they raised {type(look.exception()).__name__}")

    def _diagnosis(self, evidence: Evidence, progress: Progress) -> Report:
        with self._context.errors.contained("name the cause"):
            return diagnose(evidence)
        report, host = report_from_progress(progress), socket.gethostname()
        return replace(
            report,
            summary=f"{report.summary} The rules failed, which is a bug in stallwatch.",
            culprits=[ProcessId.of(each, host) for each in progress.members if each.is_dead or each.stopped_s],
        )

    def _record(self, look: Future[Evidence], progress: Progress) -> None:
        evidence = self._evidence_from(look, progress)
        report, earlier = self._diagnosis(evidence, progress), self.report
        if earlier and _gist(earlier) == _gist(report):
            return
        is_old_doubt = report.verdict == "unknown" and self._bundle_of_doubt is not None and earlier is None
        # A crash gets a bundle of its own, so that the stacks of the stall before it are kept.
        is_same_incident = earlier and (earlier.verdict == "crashed") == (report.verdict == "crashed")
        bundle = earlier.bundle if earlier and is_same_incident else self._bundle_of_doubt if is_old_doubt else None
        self.report = replace(report, bundle=bundle or self._context.store.new_bundle_name())
        self.evidence, self._is_aloud = evidence, not is_old_doubt
        if self._is_aloud and bundle == self._bundle_of_doubt:
            self._bundle_of_doubt = None  # it holds a real stall now
        self._context.announce(self.report, evidence, self._is_aloud)


def _bare(progress: Progress, reason: str) -> Evidence:
    """Without the facts, which may hold secrets."""
    processes = [Process(replace(member, facts={})) for member in progress.members]
    return Evidence(
        progress.condition, progress.stage, processes, quiet_s=progress.quiet_s, gaps={"all probes": reason}
    )


def _gist(report: Report) -> object:
    return report.verdict, report.stage, report.culprits, [finding.cause for finding in report.findings]
