"""Tries one cause on the evidence."""

from __future__ import annotations

from dataclasses import replace

from stallwatch.watchdog.diagnosis.causes.cause import Cause, LogPattern, Match
from stallwatch.watchdog.logs.parsed_log import Entry, ParsedLog
from stallwatch.watchdog.logs.phrases import says
from stallwatch.watchdog.model.evidence import Evidence

CONFIDENCES = ("confirmed", "likely", "possible")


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
