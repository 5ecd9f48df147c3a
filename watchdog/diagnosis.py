"""From evidence to a report."""

from __future__ import annotations

from stallwatch.watchdog.causes import CATALOGUE
from stallwatch.watchdog.causes.cause import Cause, Match, sentence
from stallwatch.watchdog.evidence import Evidence, Process
from stallwatch.watchdog.report import Finding, ProcessId, Report, Verdict
from stallwatch.watchdog.waits import is_busy, unexplained, whereabouts

_CONFIDENCES = ("confirmed", "likely", "possible")


def diagnose(evidence: Evidence) -> Report:
    matches, broken_rules = _match_all(evidence)
    verdict = _verdict(evidence)
    suspects = unexplained(evidence) if evidence.condition == "silent" else []
    culprits = list(matches[0][1].culprits) if matches else suspects
    summary = matches[0][1].summary if matches else _summary_without_cause(evidence, suspects)
    if verdict == "unknown":
        summary += " It may be computing, so nothing will be done about it."
    if broken_rules:
        summary += f" (These rules failed, which is a bug in stallwatch: {', '.join(broken_rules)}.)"
    host = evidence.host.name if evidence.host else "unknown"
    return Report(
        verdict=verdict,
        stage=next((culprit.member.stage for culprit in culprits if culprit.member.stage), evidence.stage),
        summary=summary,
        culprits=[ProcessId.of(culprit.member, host) for culprit in culprits],
        findings=[_finding(cause, match) for cause, match in matches],
        processes=[ProcessId.of(process.member, host) for process in evidence.processes],
        timeline=evidence.timeline,
    )


def _match_all(evidence: Evidence) -> tuple[list[tuple[Cause, Match]], list[str]]:
    matches, broken_rules = [], []
    for cause in CATALOGUE.values():
        try:
            if match := cause.match(evidence):
                matches.append((cause, match))
        except Exception as error:  # one rule's bug must not cost the whole report
            broken_rules.append(f"{cause.id} ({error!r})")
    return sorted(matches, key=lambda pair: _rank_of(*pair)), broken_rules


def _rank_of(cause: Cause, match: Match) -> tuple[bool, bool, int]:
    return match.confidence == "possible", cause.is_symptom, _CONFIDENCES.index(match.confidence)


def _verdict(evidence: Evidence) -> Verdict:
    if evidence.condition == "dead":
        return "crashed"
    if evidence.condition == "silent":
        may_compute = any(is_busy(process) or process.state is None for process in unexplained(evidence))
        return "unknown" if may_compute else "stalled"
    if evidence.condition == "stopped":
        return "stalled"
    return "ready" if evidence.condition == "ready" else "progressing"


def _summary_without_cause(evidence: Evidence, suspects: list[Process]) -> str:
    if evidence.failure:
        return evidence.failure.message
    if evidence.condition != "silent":
        return f"After {evidence.elapsed_s:.0f} s, work was last seen {evidence.quiet_s:.0f} s ago."
    where = "".join(f" {sentence(process.name)} {whereabouts(process)}." for process in suspects[:3])
    return f"Nothing has advanced for {evidence.quiet_s:.0f} s, and no known cause fits.{where}"


def _finding(cause: Cause, match: Match) -> Finding:
    fixes = list(cause.fixes if match.fixes is None else match.fixes)
    return Finding(cause.id, match.confidence, match.summary, cause.action, list(map(sentence, match.evidence)), fixes)
