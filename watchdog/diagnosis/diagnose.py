"""From evidence to a report."""

from __future__ import annotations

from dataclasses import dataclass, replace

from stallwatch.watchdog.diagnosis.causes import CATALOGUE, OF_ONE_HOST, vocabulary
from stallwatch.watchdog.diagnosis.causes.cause import DIAGNOSE_LIVE, Cause, Match, sentence
from stallwatch.watchdog.diagnosis.causes.processes import failed_processes
from stallwatch.watchdog.diagnosis.matching import CONFIDENCES, match_cause
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.model.differences import differences_in
from stallwatch.watchdog.model.evidence import Evidence, Process, Site
from stallwatch.watchdog.model.report import Finding, ProcessId, Report, Verdict
from stallwatch.watchdog.wait_graph.processes import IDLE, is_busy, unexplained, wait_of, whereabouts

_MAX_FINDINGS = 6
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


@dataclass(frozen=True)
class _Candidate:
    cause: Cause
    match: Match

    @property
    def order(self) -> tuple[float, ...]:
        """Root causes come before symptoms, and the first failure before those that it caused."""
        match = self.match
        place = match.entry.place if match.entry else -1
        is_secondary = self.cause.is_symptom and not match.is_guess
        is_vague = match.is_guess and not (match.entry and match.entry.has(self.cause.suspect_in))
        strength = CONFIDENCES.index(match.confidence)
        return match.is_guess, match.confidence == "possible", is_secondary, strength, place, is_vague


def diagnose(evidence: Evidence) -> Report:
    log = ParsedLog(evidence.logs, vocabulary())
    candidates, broken_rules = _candidates(evidence, log)
    best = candidates[0] if candidates else None
    verdict = _verdict_of_log(log, best) if evidence.source == "log" else _verdict_of_job(evidence, best)
    culprits = _culprits(evidence, best, verdict)
    summary = _summary(evidence, log, best, verdict, culprits)
    if broken_rules:
        summary += f" (These rules failed, which is a bug in stallwatch: {', '.join(broken_rules)}.)"
    host = (evidence.host and evidence.host.name) or None
    return Report(
        verdict=verdict,
        stage=_stage(evidence, best, culprits),
        summary=summary,
        culprits=[ProcessId.of(culprit.member, host) for culprit in culprits],
        findings=[_finding(candidate, evidence) for candidate in candidates],
        next_step=_next_step(evidence, best, verdict),
        processes=[ProcessId.of(process.member, host) for process in evidence.processes],
        timeline=evidence.timeline,
        differences=differences_in(evidence),
    )


def _candidates(evidence: Evidence, log: ParsedLog) -> tuple[list[_Candidate], list[str]]:
    found, broken_rules, sites = [], [], evidence.by_site()
    for cause in CATALOGUE.values():
        try:
            if match := _on_one_host(cause, sites, log) or match_cause(cause, evidence, log):
                found.append(_Candidate(cause, match))
        except Exception as error:  # one rule's bug must not cost the whole report
            broken_rules.append(f"{cause.id} ({error!r})")
    roots = {each.match.confidence for each in found if not each.cause.is_symptom}
    if "confirmed" in roots:
        found = [each for each in found if each.match.confidence != "possible"]
    elif "likely" in roots:
        found = [each for each in found if not each.match.is_guess]
    return sorted(found, key=lambda each: each.order)[:_MAX_FINDINGS], broken_rules


def _on_one_host(cause: Cause, sites: list[tuple[Site, Evidence]], log: ParsedLog) -> Match | None:
    if cause.id not in OF_ONE_HOST or cause.inspect is None:
        return None
    found = [(site, own, match) for site, own in sites if (match := cause.inspect(own, log)) and not match.entry]
    if not found:
        return None
    site, own, match = min(found, key=lambda each: CONFIDENCES.index(each[2].confidence))
    facts = [f"On {site.name}: {fact}" for fact in (*match.evidence, *cause.circumstances(own))]
    stands_out = len(found) < len(sites) and match.confidence != "possible"
    return replace(match, evidence=facts, culprits=match.culprits or (own.workers if stands_out else []))


def _verdict_of_job(evidence: Evidence, best: _Candidate | None) -> Verdict:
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


def _verdict_of_log(log: ParsedLog, best: _Candidate | None) -> Verdict:
    if log.failure:
        return "crashed"
    if best and (best.match.confidence != "possible" or best.cause.verdict == "ready"):
        verdict = best.match.verdict or best.cause.verdict
        if verdict == "progressing":  # slow is all that it shows; where the log ends, anything may have followed
            return "ready" if log.ready and best.cause.stage != "serving" else "unknown"
        return verdict
    return "ready" if log.ready and best is None else "unknown"


def _culprits(evidence: Evidence, best: _Candidate | None, verdict: Verdict) -> list[Process]:
    if best and best.match.culprits and verdict in ("stalled", "crashed", "unknown"):
        return [each for each in best.match.culprits if each.member.pid or each.member.rank is not None]
    if evidence.condition == "dead":
        return failed_processes(evidence)
    entry = best.match.entry if best and best.cause.blames_speaker and not best.match.is_guess else None
    if entry and (entry.line.rank is not None or entry.line.pid):
        rank, pid = entry.line.rank, entry.line.pid
        return [p for p in evidence.workers if (p.member.pid == pid if rank is None else p.member.rank == rank)]
    return unexplained(evidence) if evidence.condition == "silent" and best is None else []


def _stage(evidence: Evidence, best: _Candidate | None, culprits: list[Process]) -> str | None:
    own = next((culprit.member.stage for culprit in culprits if culprit.member.stage), None)
    if evidence.source == "watch":  # heartbeats are exact
        return own or evidence.stage or (best.match.stage if best else None)
    if best is None or best.match.is_guess or evidence.stage == "serving":
        return evidence.stage
    typical = best.cause.stage if best.match.confidence != "possible" and best.match.entry else None
    in_nccl = "comm_init" if best.match.entry and b" nccl " in best.match.entry.words else None
    return best.match.stage or typical or evidence.stage or own or in_nccl or best.cause.stage


def _summary(
    evidence: Evidence, log: ParsedLog, best: _Candidate | None, verdict: Verdict, suspects: list[Process]
) -> str:
    if evidence.source == "host":
        found = f" One thing stands out: {best.match.evidence[0]}" if best else ""
        return f"No inference job of this user is running, so this describes the host.{found}"
    if best and not (best.match.is_guess and verdict != "ready"):
        is_unsure = best.match.confidence == "possible" and verdict != "ready"
        summary = best.match.summary or f"{'Possibly: ' * is_unsure}{best.cause.summary}"
    elif evidence.failure:
        summary = evidence.failure.message
    elif evidence.source == "log":
        summary = _summary_of_log(log, verdict)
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


def _summary_of_log(log: ParsedLog, verdict: Verdict) -> str:
    if verdict == "ready":
        return "The server got ready, and " + (
            "was shut down in good order." if log.was_shut_down else "no fault follows."
        )
    if log.stage is None:
        return "The log shows no stage and no fault that stallwatch knows."
    return f"The log ends in {log.stage} with no fault in sight, and can't show whether that is stuck or slow."


def _next_step(evidence: Evidence, best: _Candidate | None, verdict: Verdict) -> str | None:
    if verdict in ("ready", "progressing") and (best is None or evidence.source != "log"):
        return None
    if best and best.match.confidence == "confirmed":
        return None
    if evidence.source == "host":
        return "Name the job with `--pid`, or its output with `--log`."
    step = best.cause.next_step if best else DIAGNOSE_LIVE
    if evidence.source == "log" or "--pid" not in step:
        return step
    if any(name.startswith("stacks") for name in evidence.gaps):
        return "Look again with ptrace allowed, so that there are stacks."
    if evidence.source == "watch":
        return "Read the stacks in the bundle. If this is slow work, raise `--stall-after`."
    return "Watch it for longer: `stallwatch diagnose --pid PID --duration 60`."


def _finding(candidate: _Candidate, evidence: Evidence) -> Finding:
    cause, match = candidate.cause, candidate.match
    fixes = (remedy.for_job(evidence) for remedy in (cause.remedies if match.remedies is None else match.remedies))
    facts = list(map(sentence, match.evidence))
    return Finding(
        cause.id, match.confidence, match.summary or cause.summary, cause.action, facts, [fix for fix in fixes if fix]
    )
