"""Tries the causes on the evidence, and ranks those that match."""

from __future__ import annotations

from dataclasses import dataclass, replace

from stallwatch.watchdog.diagnosis.causes import CATALOGUE, OF_ONE_HOST, waits
from stallwatch.watchdog.diagnosis.causes.cause import Cause, Match, sentence
from stallwatch.watchdog.engines.profile import WORKERS
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.logs.phrases import says
from stallwatch.watchdog.logs.root_error import RootError
from stallwatch.watchdog.model.evidence import Evidence, Site
from stallwatch.watchdog.model.report import Finding

CONFIDENCES = ("confirmed", "likely", "possible")
_MAX_FINDINGS = 6


@dataclass(frozen=True)
class Candidate:
    cause: Cause
    match: Match

    is_root: bool = False
    """It explains the root error itself."""
    is_aside: bool = False
    """The root error is something else, which it follows or has no known bearing on."""

    @property
    def order(self) -> tuple[float, ...]:
        """Root causes come before symptoms, and the first failure before those that it caused."""
        match = self.match
        is_symptom = self.cause.is_symptom and not match.is_guess
        is_vague = match.is_guess and not (match.entry and match.entry.has(self.cause.suspect_in))
        kind = match.is_guess, self.is_aside, match.confidence == "possible", is_symptom, not self.is_root
        place = match.entry.place if match.entry else -1
        return *kind, match.is_by_form, CONFIDENCES.index(match.confidence), place, is_vague


def root_error(evidence: Evidence, log: ParsedLog) -> RootError | None:
    """Of a job that is still running, only one that a process has died of."""
    if evidence.source == "log" or evidence.condition == "dead":
        return log.error
    return log.failure if evidence.may_be_stuck else None


def _candidate(cause: Cause, match: Match, error: RootError | None) -> Candidate:
    if not (error and match.entry):
        return Candidate(cause, match, is_root=True)
    if error.includes(match.entry):
        return Candidate(cause, match, is_root=True)
    is_aside = error.is_informative and (match.confidence == "possible" or match.entry.place > error.error.entry.place)
    return Candidate(cause, replace(match, confidence="possible") if is_aside else match, is_aside=is_aside)


def find_candidates(evidence: Evidence, log: ParsedLog) -> tuple[list[Candidate], list[str]]:
    found, broken_rules, sites = [], [], evidence.by_site()
    for cause in CATALOGUE.values():
        try:
            if match := _on_one_host(cause, sites, log) or match_cause(cause, evidence, log):
                found.append(_candidate(cause, match, root_error(evidence, log)))
        except Exception as error:  # one rule's bug must not cost the whole report
            broken_rules.append(f"{cause.id} ({error!r})")
    roots = {each.match.confidence for each in found if not each.cause.is_symptom}
    if "confirmed" in roots:
        found = [each for each in found if each.match.confidence != "possible"]
    elif "likely" in roots:
        found = [each for each in found if not each.match.is_guess]
    if any(
        each.is_root and each.match.entry and each.match.confidence != "possible"
        for each in found
        if not (each.cause.is_symptom or each.match.is_by_form)
    ):
        found = [each for each in found if not each.match.is_by_form]
    if not roots.isdisjoint(("confirmed", "likely")):
        found = [each for each in found if each.cause.id not in waits.GENERAL]
    specific = [each for each in found if each.cause is not waits.thread_blocked]
    if any(each.match.confidence != "possible" or each.cause.is_symptom for each in specific):
        found = specific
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
    facts, action = list(map(sentence, match.evidence)), match.action or cause.action
    return Finding(cause.id, match.confidence, match.summary or cause.summary, action, facts, list(filter(None, fixes)))


def match_cause(cause: Cause, evidence: Evidence, log: ParsedLog) -> Match | None:
    inspected = cause.inspect(evidence, log) if cause.inspect else None
    if inspected and evidence.source == "log":
        inspected = _at_most_likely(inspected)  # a log is a snapshot, which can't show that anything lasts
    logged, error = None, root_error(evidence, log)
    if evidence.condition not in ("starting", "ready"):
        logged = _by_log_patterns(cause, log, error) or _by_frames(cause, error)
    if logged and evidence.condition in ("silent", "stopped"):
        logged = _at_most_likely(logged)  # the job is alive, and the line may be an earlier run's
    found = [match for match in (inspected, logged) if match]
    best = min(found, key=lambda each: CONFIDENCES.index(each.confidence), default=None) or _guess(cause, evidence, log)
    if best is None:
        return None
    support = [f"The log also says {each.quote}." for each in log.find(*cause.supporting_phrases)[:1]]
    if error and best.entry and error.includes(best.entry) and error.advice:
        support.append(f'The error\'s own advice: "{error.advice}"')
    return replace(best, evidence=[*best.evidence, *support, *cause.circumstances(evidence)])


def _at_most_likely(match: Match) -> Match:
    return replace(match, confidence="likely") if match.confidence == "confirmed" else match


def _by_log_patterns(cause: Cause, log: ParsedLog, error: RootError | None) -> Match | None:
    for pattern in cause.log_patterns:
        lines = pattern.lines(log, error)
        if lines and (
            pattern.lasting or (error and error.includes(lines[0])) or not log.has_passed(lines[-1], cause.stage)
        ):
            repeats = f", and {len(lines) - 1} more like it" if len(lines) > 1 else ""
            facts, remedies = [f"The log says {lines[0].quote}{repeats}."], cause.remedies_at(lines[0])
            return Match(pattern.confidence, facts, remedies=remedies, verdict=pattern.verdict, entry=lines[0])
    return None


def _by_frames(cause: Cause, error: RootError | None) -> Match | None:
    if error is None or not cause.error_frames or error.is_consequence:
        return None
    frame = next((frame for frame in error.frames if any(each.matches([frame]) for each in cause.error_frames)), None)
    if frame is None:
        return None
    facts = [f"The log says {error.error.entry.quote}.", f"It was raised under {frame.function} in {frame.file}."]
    return Match("likely", facts, entry=error.error.entry, is_by_form=True)


def _guess(cause: Cause, evidence: Evidence, log: ParsedLog) -> Match | None:
    """From the last line of a log that just stops. An error, or a wait for something else, is better evidence."""
    last = log.last_marker
    has_error = log.error and (log.error.is_fatal or not log.error.is_consequence)
    if evidence.source != "log" or last is None or has_error or (log.wait and log.wait.awaited != WORKERS):
        return None
    is_here = last.has(cause.suspect_in) or (last.stage in cause.suspect_in and not log.ready)
    # A bar at its end, or one that has moved in a batch run, says that this part went well.
    if not is_here or "100%" in last.message or (log.ready and not says(last.words, "prompts: 0")):
        return None
    if cause.is_cleared_in(log) or any(entry.has(cause.cleared_by) for entry in log.this_run):
        return None
    return Match("possible", [f"The log's last sign of progress is {last.quote}."], entry=last, is_guess=True)
