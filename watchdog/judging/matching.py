"""Tries one cause on the evidence."""

from __future__ import annotations

from dataclasses import replace

from stallwatch.watchdog.causes.cause import Cause, Match, Tell
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.logs.phrases import says
from stallwatch.watchdog.logs.story import Entry, Story

CONFIDENCES = ("confirmed", "likely", "possible")


def match_cause(cause: Cause, evidence: Evidence, story: Story) -> Match | None:
    inspected = cause.inspect(evidence, story) if cause.inspect else None
    if inspected and evidence.source == "log":
        inspected = _at_most_likely(inspected)  # a log is one glance, which can't show that anything lasts
    told = _by_tells(cause, story) if evidence.condition not in ("starting", "ready") else None
    if told and evidence.condition in ("silent", "stopped"):
        told = _at_most_likely(told)  # the job lives, and the line may be an earlier run's
    found = [match for match in (inspected, told) if match]
    best = min(found, key=lambda each: CONFIDENCES.index(each.confidence), default=None) or _guess(
        cause, evidence, story
    )
    return replace(best, evidence=[*best.evidence, *cause.circumstances(evidence)]) if best else None


def _at_most_likely(match: Match) -> Match:
    return replace(match, confidence="likely") if match.confidence == "confirmed" else match


def _by_tells(cause: Cause, story: Story) -> Match | None:
    for tell in cause.tells:
        lines = tell.lines(story)
        if lines and not _was_survived(lines[-1], tell, cause, story):
            repeats = f", and {len(lines) - 1} more like it" if len(lines) > 1 else ""
            facts, remedies = [f"The log says {lines[0].quote}{repeats}."], cause.remedies_at(lines[0])
            return Match(tell.confidence, facts, remedies=remedies, verdict=tell.verdict, entry=lines[0])
    return None


def _was_survived(entry: Entry, tell: Tell, cause: Cause, story: Story) -> bool:
    """After a crash, other ranks may still report progress, which is no sign of life."""
    is_fatal = (tell.verdict or cause.verdict) == "crashed" and story.failure is not None
    return not tell.lasting and not is_fatal and story.has_passed(entry, cause.stage)


def _guess(cause: Cause, evidence: Evidence, story: Story) -> Match | None:
    last = story.last_marker
    failure = story.failure
    if evidence.source != "log" or last is None or (failure and story.exception_after(failure)):
        return None
    is_here = last.has(cause.suspect_in) or (last.stage in cause.suspect_in and not story.ready)
    # A bar at its end, or one that has moved in a batch run, says that this part went well.
    if not is_here or "100%" in last.message or (story.ready and not says(last.words, "prompts: 0")):
        return None
    if cause.is_cleared_at(last) or any(entry.has(cause.cleared_by) for entry in story.this_run):
        return None
    return Match("possible", [f"The log's last sign of progress is {last.quote}."], entry=last, is_guess=True)
