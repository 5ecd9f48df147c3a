"""The report on a log, where there is no live job to inspect."""

from __future__ import annotations

from stallwatch.watchdog.diagnosis.causes import vocabulary
from stallwatch.watchdog.diagnosis.causes.cause import DIAGNOSE_LIVE
from stallwatch.watchdog.diagnosis.causes.processes import failed_processes
from stallwatch.watchdog.diagnosis.matching import Candidate, find_candidates, finding_of
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.model.report import ProcessId, Report, Verdict
from stallwatch.watchdog.wait_graph.processes import unexplained


def diagnose_log(evidence: Evidence) -> Report:
    log = ParsedLog(evidence.logs, vocabulary())
    candidates, broken_rules = find_candidates(evidence, log)
    best = candidates[0] if candidates else None
    verdict = _verdict_of_log(log, best)
    culprits = _culprits(evidence, best, verdict)
    summary = _summary_of_log(log, verdict)
    if best and not (best.match.is_guess and verdict != "ready"):
        is_unsure = best.match.confidence == "possible" and verdict != "ready"
        summary = best.match.summary or f"{'Possibly: ' * is_unsure}{best.cause.summary}"
    if broken_rules:
        summary += f" (These rules failed, which is a bug in stallwatch: {', '.join(broken_rules)}.)"
    host = (evidence.host and evidence.host.name) or None
    is_decided = best.match.confidence == "confirmed" if best else verdict == "ready"
    return Report(
        verdict=verdict,
        stage=_stage(evidence, best, culprits),
        summary=summary,
        culprits=[ProcessId.of(culprit.member, host) for culprit in culprits],
        findings=[finding_of(candidate, evidence) for candidate in candidates],
        next_step=None if is_decided else best.cause.next_step if best else DIAGNOSE_LIVE,
        processes=[ProcessId.of(process.member, host) for process in evidence.processes],
        timeline=evidence.timeline,
    )


def _verdict_of_log(log: ParsedLog, best: Candidate | None) -> Verdict:
    if log.failure:
        return "crashed"
    if best and (best.match.confidence != "possible" or best.cause.verdict == "ready"):
        verdict = best.match.verdict or best.cause.verdict
        if verdict == "progressing":  # slow is all that it shows; where the log ends, anything may have followed
            return "ready" if log.ready and best.cause.stage != "serving" else "unknown"
        return verdict
    return "ready" if log.ready and best is None else "unknown"


def _culprits(evidence: Evidence, best: Candidate | None, verdict: Verdict) -> list[Process]:
    if best and best.match.culprits and verdict in ("stalled", "crashed", "unknown"):
        return [each for each in best.match.culprits if each.member.pid or each.member.rank is not None]
    if evidence.condition == "dead":
        return failed_processes(evidence)
    entry = best.match.entry if best and best.cause.blames_speaker and not best.match.is_guess else None
    if entry and (entry.line.rank is not None or entry.line.pid):
        rank, pid = entry.line.rank, entry.line.pid
        return [p for p in evidence.workers if (p.member.pid == pid if rank is None else p.member.rank == rank)]
    return unexplained(evidence) if evidence.condition == "silent" and best is None else []


def _stage(evidence: Evidence, best: Candidate | None, culprits: list[Process]) -> str | None:
    own = next((culprit.member.stage for culprit in culprits if culprit.member.stage), None)
    if evidence.source == "watch":  # heartbeats are exact
        return own or evidence.stage or (best.match.stage if best else None)
    if best is None or best.match.is_guess or evidence.stage == "serving":
        return evidence.stage
    typical = best.cause.stage if best.match.confidence != "possible" and best.match.entry else None
    in_nccl = "comm_init" if best.match.entry and b" nccl " in best.match.entry.words else None
    return best.match.stage or typical or evidence.stage or own or in_nccl or best.cause.stage


def _summary_of_log(log: ParsedLog, verdict: Verdict) -> str:
    if verdict == "ready":
        return "The server got ready, and " + (
            "was shut down in good order." if log.was_shut_down else "no fault follows."
        )
    if log.stage is None:
        return "The log shows no stage and no fault that stallwatch knows."
    return f"The log ends in {log.stage} with no fault in sight, and can't show whether that is stuck or slow."
