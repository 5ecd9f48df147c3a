"""Finds the smallest set of remedies with which a failing trial passes. It runs nothing itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stallwatch.watchdog.model.report import Fix
from stallwatch.watchdog.trials.candidates import changed_by, cost
from stallwatch.watchdog.trials.trial import Outcome

MAX_SINGLE_TRIES = 12
Run = Callable[[Sequence[Fix]], Outcome]
Suggest = Callable[[Outcome], Sequence[Fix]]


@dataclass
class Search:
    runs: list[tuple[list[Fix], Outcome]] = field(default_factory=list)
    """In order. The first is without any remedy."""
    solution: list[Fix] = field(default_factory=list)
    """Set only if the trial failed before and after without it."""

    @property
    def first(self) -> Outcome:
        return self.runs[0][1]

    @property
    def baseline(self) -> Outcome:
        """The better of the runs without a remedy."""
        return next((outcome for fixes, outcome in self.runs if outcome.passed and not fixes), self.first)

    @property
    def is_flaky(self) -> bool:
        return self.baseline is not self.first

    @property
    def fails_again(self) -> bool:
        return sum(outcome.passed is False for fixes, outcome in self.runs if not fixes) > 1

    def outcome_with(self, fixes: Sequence[Fix]) -> Outcome | None:
        wanted = {fix.setting for fix in fixes}
        return next((outcome for tried, outcome in self.runs if {fix.setting for fix in tried} == wanted), None)

    def verdict_on(self, fix: Fix) -> bool | None:
        """Whether it alone fixes the trial. Where the failure comes and goes, nothing is proved."""
        outcome = self.outcome_with([fix])
        if outcome is None or self.is_flaky or (outcome.passed and not self.fails_again):
            return None
        is_partial_fix = outcome.reached > self.first.reached or fix in self.solution
        return None if outcome.passed is False and is_partial_fix else outcome.passed


def search(run: Run, suggest: Suggest, also_try: Sequence[Fix] = ()) -> Search:
    """`also_try` get a run each even after a solution has been found."""
    found = Search([([], run([]))])
    if found.first.passed is not False or found.first.is_bad_input:
        return found

    def attempt(fixes: list[Fix]) -> Outcome:
        if (known := found.outcome_with(fixes)) is not None:
            return known
        found.runs.append((fixes, outcome := run(fixes)))
        return outcome

    try:
        solution = _minimized(_add_remedies(found.first, attempt, suggest), attempt)
        for fix in also_try:
            _passes(attempt([fix]))
    except _OutOfTime:
        return found
    found.runs.append(([], run([])))  # else a failure that has gone by itself would be put down to the remedy
    found.solution = solution if found.fails_again else []
    return found


class _OutOfTime(Exception):
    """A run was cut short, and later ones would be too."""


def _passes(outcome: Outcome) -> bool:
    if outcome.passed is None:
        raise _OutOfTime
    return outcome.passed


def _add_remedies(failure: Outcome, attempt: Callable[[list[Fix]], Outcome], suggest: Suggest) -> list[Fix]:
    """One at a time, keeping those that get the trial further. At last, all together."""
    kept: list[Fix] = []
    useless: list[Fix] = []
    queue = list(suggest(failure))
    for _ in range(MAX_SINGLE_TRIES):
        queue = [fix for fix in queue if _fits(fix, kept)]
        if not queue:
            break
        fix = queue.pop(0)
        outcome = attempt([*kept, fix])
        if _passes(outcome):
            return [*kept, fix]
        if outcome.reached > failure.reached:
            kept, useless, failure, queue = [*kept, fix], [], outcome, list(suggest(outcome))
        else:
            useless.append(fix)
    for fix in useless:
        kept += [fix] * _fits(fix, kept)
    return kept if kept and _passes(attempt(kept)) else []


def _minimized(solution: list[Fix], attempt: Callable[[list[Fix]], Outcome]) -> list[Fix]:
    for fix in sorted(solution, key=cost, reverse=True):
        rest = [each for each in solution if each is not fix]
        if rest and _passes(attempt(rest)):
            solution = rest
    return solution


def _fits(fix: Fix, others: Sequence[Fix]) -> bool:
    """It is new, and gives no variable a second value."""
    taken = {name for other in others for name in other.env}
    is_new = not set(changed_by(fix)) <= {name for other in others for name in changed_by(other)} or not others
    return is_new and taken.isdisjoint(fix.env)
