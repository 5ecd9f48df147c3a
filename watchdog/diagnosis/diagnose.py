"""From evidence to a report."""

from __future__ import annotations

from stallwatch.watchdog.diagnosis.causes import vocabulary
from stallwatch.watchdog.diagnosis.causes.cause import DIAGNOSE_LIVE, sentence
from stallwatch.watchdog.diagnosis.causes.processes import failed_processes
from stallwatch.watchdog.diagnosis.log_verdict import diagnose_log
from stallwatch.watchdog.diagnosis.matching import Candidate, find_candidates, finding_of, root_error
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.model.differences import differences_in
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.model.report import ProcessId, Report, Verdict
from stallwatch.watchdog.wait_graph.processes import IDLE, is_busy, unexplained, wait_of, whereabouts

_MOVEMENTS = {
    "download": "a download is moving",
    "reads": "it is reading files",
    "writes": "it is writing",
    "memory": "its memory is growing",
    "compile": "a compiler is at work",
    "peers": "its ranks exchange data",
    "stacks": "its stacks move on",
    "gpu": "its GPU moves memory",
}


def diagnose(evidence: Evidence) -> Report:
    if evidence.source == "log":
        return diagnose_log(evidence)
    log = ParsedLog(evidence.logs, vocabulary())
    candidates, broken_rules = find_candidates(evidence, log)
    best = candidates[0] if candidates else None
    verdict = _verdict_of_job(evidence, best)
    culprits = _culprits(evidence, best, verdict)
    summary = _summary(evidence, best, verdict, culprits)
    if broken_rules:
        summary += f" (These rules failed, which is a bug in stallwatch: {', '.join(broken_rules)}.)"
    host = (evidence.host and evidence.host.name) or None
    return Report(
        verdict=verdict,
        stage=_stage(evidence, best, culprits),
        summary=summary,
        culprits=[ProcessId.of(culprit.member, host) for culprit in culprits],
        findings=[finding_of(candidate, evidence) for candidate in candidates],
        next_step=_next_step(evidence, best, verdict),
        processes=[ProcessId.of(process.member, host) for process in evidence.processes],
        timeline=evidence.timeline,
        differences=differences_in(evidence),
        root_error=error.report if (error := root_error(evidence, log)) else None,
    )


def _verdict_of_job(evidence: Evidence, best: Candidate | None) -> Verdict:
    by_condition: dict[str, Verdict] = {"dead": "crashed", "stopped": "stalled", "ready": "ready", "unseen": "unknown"}
    if evidence.condition != "silent":
        return by_condition.get(evidence.condition, "progressing")
    if any(site.silent_s is not None for site in evidence.sites):
        return "stalled"
    suspects = unexplained(evidence)
    if any(is_busy(process) or process.state is None for process in suspects):
        return "unknown"
    if evidence.source == "watch" or (best and best.match.confidence != "possible"):
        return "stalled"
    # A few seconds of sleep prove nothing by themselves. A wait on a peer, a lock or the network does.
    waits = {wait_of(process, evidence) for process in evidence.processes}
    on_a_lock = any(each.threads and each.state and "futex" in (each.state.wait_channel or "") for each in suspects)
    return "stalled" if on_a_lock or waits - {None, *IDLE} else "unknown"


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


def _summary(evidence: Evidence, best: Candidate | None, verdict: Verdict, suspects: list[Process]) -> str:
    if evidence.source == "host":
        found = f" One thing stands out: {best.match.evidence[0]}" if best else ""
        return f"No inference job of this user is running, so this describes the host.{found}"
    if best and not (best.match.is_guess and verdict != "ready"):
        is_unsure = best.match.confidence == "possible" and verdict != "ready"
        summary = best.match.summary or f"{'Possibly: ' * is_unsure}{best.cause.summary}"
    elif evidence.failure:
        summary = evidence.failure.message
    elif evidence.condition == "silent":
        where = "".join(f" {sentence(process.name)} {whereabouts(process)}." for process in suspects[:3])
        summary = f"Nothing has advanced for {evidence.quiet_s:.0f} s, and no known cause fits.{where}"
    elif evidence.movements:
        moving = ", ".join(dict.fromkeys(_MOVEMENTS[each.kind] for each in evidence.movements))
        summary = f"The job is working: {moving}."
    else:
        summary = f"After {evidence.elapsed_s:.0f} s, work was last seen {evidence.quiet_s:.0f} s ago."
    if verdict == "unknown" and any(map(is_busy, unexplained(evidence))):
        summary += " It may be computing" + (
            ", so nothing will be done about it." if evidence.source == "watch" else "."
        )
    return summary


def _next_step(evidence: Evidence, best: Candidate | None, verdict: Verdict) -> str | None:
    if verdict in ("ready", "progressing"):
        return None
    if best and best.match.confidence == "confirmed":
        return None
    if evidence.source == "host":
        return "Name the job with `--pid`, or its output with `--log`."
    step = best.cause.next_step if best else DIAGNOSE_LIVE
    if "--pid" not in step:
        return step
    if any(name.startswith("stacks") for name in evidence.gaps):
        return "Look again with ptrace allowed, so that there are stacks."
    if evidence.source == "watch":
        return "Read the stacks in the bundle. If this is slow work, raise `--stall-after`."
    return "Watch it for longer: `stallwatch diagnose --pid PID --duration 60`."
