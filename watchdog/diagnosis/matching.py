"""Tries the causes on the evidence, and ranks those that match."""

from __future__ import annotations

from dataclasses import dataclass, replace

from stallwatch.watchdog.diagnosis.causes import CATALOGUE, OF_ONE_HOST
from stallwatch.watchdog.diagnosis.causes.cause import Cause, LogPattern, Match, sentence
from stallwatch.watchdog.logs.parsed_log import Entry, ParsedLog
from stallwatch.watchdog.logs.phrases import says
from stallwatch.watchdog.model.evidence import Evidence, Site
from stallwatch.watchdog.model.report import Finding

CONFIDENCES = ("confirmed", "likely", "possible")
_MAX_FINDINGS = 6


@dataclass(frozen=True)
class Candidate:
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


def find_candidates(evidence: Evidence, log: ParsedLog) -> tuple[list[Candidate], list[str]]:
    found, broken_rules, sites = [], [], evidence.by_site()
    for cause in CATALOGUE.values():
        try:
            if match := _on_one_host(cause, sites, log) or match_cause(cause, evidence, log):
                found.append(Candidate(cause, match))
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


def finding_of(candidate: Candidate, evidence: Evidence) -> Finding:
    cause, match = candidate.cause, candidate.match
    fixes = (remedy.for_job(evidence) for remedy in (cause.remedies if match.remedies is None else match.remedies))
    facts = list(map(sentence, match.evidence))
    return Finding(
        cause.id, match.confidence, match.summary or cause.summary, cause.action, facts, [fix for fix in fixes if fix]
    )


def match_cause(cause: Cause, evidence: Evidence, log: ParsedLog) -> Match | None:
    inspected = cause.inspect(evidence, log) if cause.inspect else None
    if inspected and evidence.source == "log":
        inspected = _at_most_likely(inspected)  # a log is one glance, which can't show that anything lasts
    told = _by_log_patterns(cause, log) if evidence.condition not in ("starting", "ready") else None
    if told and evidence.condition in ("silent", "stopped"):
        told = _at_most_likely(told)  # the job lives, and the line may be an earlier run's
    found = [match for match in (inspected, told) if match]
    best = min(found, key=lambda each: CONFIDENCES.index(each.confidence), default=None) or _guess(cause, evidence, log)
    return replace(best, evidence=[*best.evidence, *cause.circumstances(evidence)]) if best else None


def _at_most_likely(match: Match) -> Match:
    return replace(match, confidence="likely") if match.confidence == "confirmed" else match


def _by_log_patterns(cause: Cause, log: ParsedLog) -> Match | None:
    for pattern in cause.log_patterns:
        lines = pattern.lines(log)
        if lines and not _was_survived(lines[-1], pattern, cause, log):
            repeats = f", and {len(lines) - 1} more like it" if len(lines) > 1 else ""
            facts, remedies = [f"The log says {lines[0].quote}{repeats}."], cause.remedies_at(lines[0])
            return Match(pattern.confidence, facts, remedies=remedies, verdict=pattern.verdict, entry=lines[0])
    return None


def _was_survived(entry: Entry, pattern: LogPattern, cause: Cause, log: ParsedLog) -> bool:
    """After a crash, other ranks may still report progress, which is no sign of life."""
    is_fatal = (pattern.verdict or cause.verdict) == "crashed" and log.failure is not None
    return not pattern.lasting and not is_fatal and log.has_passed(entry, cause.stage)


def _guess(cause: Cause, evidence: Evidence, log: ParsedLog) -> Match | None:
    last = log.last_marker
    failure = log.failure
    if evidence.source != "log" or last is None or (failure and log.exception_after(failure)):
        return None
    is_here = last.has(cause.suspect_in) or (last.stage in cause.suspect_in and not log.ready)
    # A bar at its end, or one that has moved in a batch run, says that this part went well.
    if not is_here or "100%" in last.message or (log.ready and not says(last.words, "prompts: 0")):
        return None
    if cause.is_cleared_at(last) or any(entry.has(cause.cleared_by) for entry in log.this_run):
        return None
    return Match("possible", [f"The log's last sign of progress is {last.quote}."], entry=last, is_guess=True)
