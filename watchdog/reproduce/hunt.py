"""The steps of `reproduce`. They decide only by the attempts' results, so a journal of those can resume them."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stallwatch.watchdog.diagnosis.trial_results import conclude
from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.report import Fix
from stallwatch.watchdog.output.bundle import read_bundle
from stallwatch.watchdog.reproduce.batch import Request, parse_batch
from stallwatch.watchdog.reproduce.bench import ONE_TOKEN, Bench
from stallwatch.watchdog.reproduce.job import Job
from stallwatch.watchdog.reproduce.journal import BUNDLE, Result
from stallwatch.watchdog.reproduce.pacing import one_after_another, paces_of, turns_of
from stallwatch.watchdog.reproduce.server import OutOfTime
from stallwatch.watchdog.reproduce.shrink import Shrinker, Tester
from stallwatch.watchdog.reproduce.suspects import suspects_for, ways_to_serve_one_at_a_time
from stallwatch.watchdog.reproduce.trim import Trimmer
from stallwatch.watchdog.trials.candidates import distinct
from stallwatch.watchdog.trials.proof import Rate
from stallwatch.watchdog.trials.search import Effort, Search, search
from stallwatch.watchdog.trials.trial import Outcome

EFFORT = Effort(max_single_tries=64, max_pairs=120, patience=30)
_MAX_STARTS = 15
"""A start that hangs one time in three is missed in 0.2% of runs."""
_MAX_ROUNDS = 8


@dataclass(frozen=True)
class Case:
    """What the user has given."""

    job: Job
    folder: Path
    bundle: Evidence | None = None
    requests: list[Request] = field(default_factory=list)
    good: Evidence | None = None
    tries: list[Fix] = field(default_factory=list)


@dataclass
class Findings:
    """The best that is known so far."""

    has_come: bool = False
    paces: list[str] = field(default_factory=list)
    """The ways in which the requests were sent. If it has come, the last did it."""
    num_given: int = 0
    fewest: list[Request] = field(default_factory=list)
    is_minimal: bool = False
    smallest: list[Request] = field(default_factory=list)
    """The fewest, trimmed."""
    rate: Rate = field(default_factory=lambda: Rate(0, 0))
    suspects: list[Fix] = field(default_factory=list)
    search: Search | None = None
    is_complete: bool = False


class Hunt:
    def __init__(self, case: Case, bench: Bench, findings: Findings, announce: Callable[[str], None]) -> None:
        self._case = case
        self._bench = bench
        self._found = findings
        self._announce = announce
        self._tester = Tester(bench)

    def run(self) -> None:
        with contextlib.suppress(OutOfTime):
            whole = self._reproduce()
            if whole is None:
                self._bench.journal.num_vain_runs += 1
                self._bench.journal.save(self._case.folder)
            elif self._bench.journal.faults[-1].at_start:
                self._found.is_minimal = True
                self._find_cure(self._start_check(), whole=[])
            else:
                self._shrink_and_cure(whole)
            self._found.is_complete = True

    def _shrink_and_cure(self, whole: list[Request]) -> None:
        found = self._found
        self._announce("It hangs. Looking for the fewest requests that do it.")
        shrinker = Shrinker(self._tester, whole, self._take_fewest)
        sent = found.fewest
        found.is_minimal = shrinker.run()
        self._find_cure(found.fewest, sent)
        # Last, and not for the proof: at the edge of a limit, a change that only moves the limit would seem to cure.
        self._announce("Making the requests smaller.")
        Trimmer(self._tester, found.fewest, lambda requests: setattr(found, "smallest", requests)).run()

    def _reproduce(self) -> list[Request] | None:
        """Return a set that has hung a fresh server, or None if it won't come."""
        faults, factor = self._bench.journal.faults, 1 + self._bench.journal.num_vain_runs
        requests = [] if faults and faults[0].at_start else self._given_requests()
        self._found.num_given = max(len(requests), 1)
        if not requests:
            self._announce("Starting it again and again.")
            check = self._start_check()
            has_come = any(self._tester.attempt(check).has_hung for _ in range(factor * _MAX_STARTS))
            return self._note_that_it_came(check) if has_come else None
        self._announce(f"Replaying {len(requests)} request{'s' * (len(requests) > 1)}.")
        for _ in range(factor * _MAX_ROUNDS):
            for number, (pace, paced) in enumerate(paces_of(requests).items()):
                self._found.paces = [*(each for each in self._found.paces if each != pace), pace]
                result = self._tester.attempt(paced, may_reuse=number > 0)
                if result.has_hung and (hanging := self._without_history(paced, result)):
                    return self._note_that_it_came(hanging)
                if result.kind != "passed" and len(requests) > 1 and (culprit := _culprit_of(paced, result)):
                    requests = [each for each in requests if each.line != culprit.line] or requests
                    break  # another fault has got in the way
        return None

    def _without_history(self, requests: list[Request], result: Result) -> list[Request] | None:
        """Return what it takes to hang a fresh server: these requests, or also those that came before them."""
        if result.is_fresh:
            return requests
        everything = one_after_another(self._bench.history)
        return next(filter(self._tester.confirm, (requests, everything)), None)

    def _note_that_it_came(self, requests: list[Request]) -> list[Request]:
        self._found.has_come, self._found.rate = True, self._tester.rate
        return requests

    def _given_requests(self) -> list[Request]:
        case = self._case
        if case.requests or not (case.bundle and case.bundle.requests):
            return case.requests
        self._announce("Starting it, to make up requests that fit its tokenizer.")
        return parse_batch(self._bench.made_up(case.bundle.requests), "the bundle's record")

    def _start_check(self) -> list[Request]:
        return [] if self._case.job.port is None else [ONE_TOKEN]

    def _take_fewest(self, requests: list[Request]) -> None:
        self._found.fewest = self._found.smallest = requests
        self._found.rate = self._tester.rate

    def _find_cure(self, requests: list[Request], whole: list[Request]) -> None:
        case, found = self._case, self._found
        evidence = read_bundle(case.folder / BUNDLE)
        suspects = suspects_for(case.job, conclude(evidence), evidence, case.good, case.tries)
        do_overlap = any(turn.overlapped for turn in turns_of(requests))
        last_resorts = ways_to_serve_one_at_a_time(case.job) if do_overlap else []
        found.suspects = distinct([*suspects, *last_resorts])
        self._announce(f"Looking for a cure. Changes to try: {len(found.suspects)}.")
        num_passes: Counter[str] = Counter()

        def run(fixes: Sequence[Fix]) -> Outcome:
            try:
                result = self._bench.attempt("cure", requests, fixes)
                num_passes[result.setting] += result.kind == "passed"
                if fixes and result.kind == "passed" and num_passes[result.setting] == 2 and len(whole) > len(requests):
                    # A cure must also do for the requests that shrinking has dropped.
                    wider = self._bench.attempt("cure", whole, fixes, may_reuse=True)
                    if wider.has_hung or (wider.kind == "not served" and "refused" in wider.endings):
                        return Outcome(False, wider.detail)
            except OutOfTime:
                return Outcome(None)
            return _outcome_of(result, is_changed=bool(fixes))

        known = (
            self._tester.fresh_results[tuple(requests)]
            or [each for each in self._bench.journal.results if each.has_hung][:1]
        )
        outcomes = [_outcome_of(each, False) for each in known]
        found.search = search(run, lambda _: suspects, (), EFFORT, outcomes, last_resorts)
        found.rate = found.search.rate
        if found.search.runs[-1][1].passed is None:
            raise OutOfTime


def _outcome_of(result: Result, is_changed: bool) -> Outcome:
    """With a change, a hang in another place may be the next of two faults, and so is a plain failure."""
    is_broken = result.kind == "not served" or (result.kind == "other fault" and not is_changed)
    return Outcome(result.kind == "passed", result.detail, result.seconds, is_broken=is_broken)


def _culprit_of(requests: Sequence[Request], result: Result) -> Request | None:
    """Return the request that was open alone when another fault came."""
    unanswered = [each for each, end in zip(requests, result.endings, strict=True) if end in ("open", "failed")]
    return unanswered[0] if unanswered and not result.has_hung and result.endings.count("open") <= 1 else None
