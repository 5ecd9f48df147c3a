"""`--on-stall restart` and `fix`: whether another attempt could do better, and with which remedies."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.options import WatchOptions
from stallwatch.watchdog.model.progress import STAGES
from stallwatch.watchdog.model.report import Attempt, Finding, Fix, Report
from stallwatch.watchdog.supervisor.job import Launcher
from stallwatch.watchdog.trials.candidates import candidates_for

_MAX_RESTARTS = {"restart": 3, "fix": 8}
_MAX_DELAY_S = 60
_REMEDY_DELAY_S = 1
_STABLE_AFTER_S = 600  # a failure after so much good work is a new one


@dataclass(frozen=True)
class Failed:
    report: Report
    evidence: Evidence
    served_s: float | None
    """None if it never got ready."""

    @property
    def cause(self) -> str | None:
        return self.report.findings[0].cause if self.report.findings else None

    @property
    def at_start_up(self) -> bool:
        """A training job never gets ready, but leaves the stages behind."""
        worked_s = self.evidence.elapsed_s - self.evidence.quiet_s
        return self.served_s is None and (self.report.stage is not None or worked_s < _STABLE_AFTER_S)

    @property
    def description(self) -> str:
        where = f" in {self.report.stage}" if self.report.stage else ""
        verdict = self.report.verdict if self.report.verdict in ("stalled", "crashed") else "not ready in time"
        return f"{verdict}{where} ({self.cause or 'cause unknown'})"


@dataclass(frozen=True)
class Retry:
    delay_s: float
    announcement: str


@dataclass(frozen=True)
class GiveUp:
    reason: str


@dataclass
class _FixAttempt:
    fix: Fix
    against: Failed


class Recovery:
    def __init__(self, options: WatchOptions, launcher: Launcher) -> None:
        self.num_restarts = 0
        self._options = options
        self._launcher = launcher
        self._limit = _MAX_RESTARTS.get(options.on_stall, 0) if options.max_restarts is None else options.max_restarts
        self._failures: list[Failed] = []
        """Those in a row."""
        self._attempts: list[Attempt] = []
        self._tries: list[_FixAttempt] = []
        self._trying: _FixAttempt | None = None
        self._untried: list[_FixAttempt] = []
        self._is_advice_pending = False

    @property
    def fixes(self) -> list[Fix]:
        """Those in effect."""
        return [each.fix for each in self._tries if each.fix.verified is not False]

    def after(self, failed: Failed) -> Retry | GiveUp:
        if (failed.served_s or 0) >= _STABLE_AFTER_S or (failed.served_s is None and not failed.at_start_up):
            self._failures, self._attempts, self._trying = [], [], None
        self._failures.append(failed)
        self._note_attempt(False, failed.description, failed.evidence.elapsed_s)
        withdrawn = self._judge(failed)
        if len(self._failures) > self._limit:
            return self._give_up(f"No restarts are left (--max-restarts {self._limit}).")
        count = f"{len(self._failures)} of at most {self._limit}"
        if self._options.on_stall == "fix" and (chosen := self._choose(failed)):
            self.num_restarts += 1
            return Retry(
                _REMEDY_DELAY_S, f"{withdrawn}Restart {count}, with {chosen.fix.setting}: {chosen.fix.summary}"
            )
        if reason := self._why_a_plain_restart_is_useless(failed):
            return self._give_up(reason)
        self.num_restarts += 1
        delay_s = min(2 ** (len(self._failures) - 1), _MAX_DELAY_S)
        return Retry(delay_s, f"{withdrawn}Restart {count}, in {delay_s} s.")

    def succeed(self, elapsed_s: float) -> str | None:
        """The job is ready, or has exited with 0. Returns a message for the user."""
        if not (self._trying and self._is_advice_pending):
            return None
        self._is_advice_pending, line = False, self._launcher.command_line(self.fixes)
        if not self._trying.against.at_start_up:
            return f"It is up again, but only time can show whether the remedy helps. To keep it, run:\n  {line}"
        self._record_verdict(verified=True)
        self._note_attempt(True, "", elapsed_s)
        return f"Fixed: it failed without the remedy, and works with it. To keep it, run:\n  {line}"

    def annotate(self, report: Report) -> Report:
        """Adds what came of each remedy to the finding that called for it."""
        findings = {finding.cause: finding for finding in report.findings}
        for each in self._tries:
            if each.against.report.findings:
                first = each.against.report.findings[0]
                findings[first.cause] = _with_fix(findings.get(first.cause, first), each.fix)
        return replace(report, findings=list(findings.values()), attempts=list(self._attempts))

    def status(self) -> dict[str, Any]:
        return {
            "restarts": self.num_restarts,
            "may_restart": self._options.restarts and len(self._failures) <= self._limit,
            "remedies": [fix.setting for fix in self.fixes],
        }

    def _note_attempt(self, passed: bool, detail: str, seconds: float) -> None:
        remedy = " ".join(fix.setting for fix in self.fixes)
        self._attempts.append(Attempt("the job", remedy, passed, detail, round(seconds, 1)))

    def _judge(self, failed: Failed) -> str:
        """A remedy stays if the job got past the failure that it was meant for."""
        if self._trying is None:
            return ""
        before, setting = self._trying.against, self._trying.fix.setting
        if before.at_start_up and failed.cause != before.cause and _stage_index(failed) > _stage_index(before):
            self._record_verdict(verified=True)
            return f"{setting} helped, and stays. "
        self._record_verdict(verified=False)
        return f"{setting} didn't help, and is withdrawn. "

    def _record_verdict(self, verified: bool) -> None:
        assert self._trying is not None
        self._trying.fix = replace(self._trying.fix, verified=verified)
        self._trying, self._untried = None, [] if verified else self._untried

    def _choose(self, failed: Failed) -> _FixAttempt | None:
        """A remedy can bring a failure of its own, so those for the earlier failure come first."""
        usable = map(self._launcher.can_apply, candidates_for(failed.report, failed.evidence))
        tried = {each.fix.setting for each in self._tries}
        known = [*self._untried, *(_FixAttempt(fix, failed) for fix in usable if fix)]
        self._untried = [each for each in known if each.fix.setting not in tried]
        if self._untried:
            self._trying, self._is_advice_pending = self._untried.pop(0), True
            self._tries.append(self._trying)
        return self._trying

    def _why_a_plain_restart_is_useless(self, failed: Failed) -> str | None:
        if not failed.at_start_up:
            return None
        if any(fix_try.fix.verified is False for fix_try in self._tries):
            return "No remedy that stallwatch may try is left."
        alike = [each for each in self._failures if each.at_start_up and each.description == failed.description]
        if len(alike) > 1 and failed.report.verdict == "crashed" and self._options.on_stall == "fix":
            return "It has crashed twice in the same way, and stallwatch knows no remedy that it may try."
        if len(alike) > 1 and failed.report.verdict != "crashed":
            return (
                "The same start-up stall has come back, so restarting stops. "
                "If the same command works elsewhere, this host may need replacing."
            )
        return None

    def _give_up(self, reason: str) -> GiveUp:
        attempts = [f"\n  {n}. {each.remedy or 'As given'}: {each.detail}" for n, each in enumerate(self._attempts, 1)]
        return GiveUp(f"{reason} The attempts:{''.join(attempts)}")


def _stage_index(failed: Failed) -> int:
    return STAGES.index(failed.report.stage) if failed.report.stage in STAGES else -1


def _with_fix(finding: Finding, fix: Fix) -> Finding:
    others = [each for each in finding.fixes if each.setting != fix.setting]
    return replace(finding, fixes=[*others, fix] if fix.verified is False else [fix, *others])
