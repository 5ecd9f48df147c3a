"""The one search for a cure: the smallest set of changes with which a failure stays away. It runs nothing itself.

`check`, `diagnose --verify`, `reproduce` and `--on-stall fix` differ only in what a run is, and in their `Effort`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from stallwatch.watchdog.model.report import Fix
from stallwatch.watchdog.trials import proof
from stallwatch.watchdog.trials.candidates import changed_by, cost
from stallwatch.watchdog.trials.minimizing import minimized
from stallwatch.watchdog.trials.proof import Rate
from stallwatch.watchdog.trials.trial import Outcome

MAX_SINGLE_TRIES = 12
Run = Callable[[Sequence[Fix]], Outcome]
Suggest = Callable[[Outcome], Sequence[Fix]]


@dataclass(frozen=True)
class Effort:
    max_single_tries: int = MAX_SINGLE_TRIES
    max_pairs: int = 0
    """To try one by one, if all the changes together are no cure."""
    patience: int = 0
    """How many runs in a row may pass with nothing changed before the failure is taken to have gone."""


@dataclass(frozen=True)
class Proof:
    fixes: list[Fix]
    without: Rate
    num_clean: int
    """Not counting the runs by which the cure was chosen."""

    @property
    def luck(self) -> float:
        return self.without.luck(self.num_clean)


@dataclass
class Search:
    runs: list[tuple[list[Fix], Outcome]] = field(default_factory=list)
    """In order. The first is without any remedy."""
    proofs: list[Proof] = field(default_factory=list)
    kept: list[Fix] = field(default_factory=list)
    """Those that got the trial further, though not to its end."""
    has_gone: bool = False
    """The failure stopped coming by itself, so no more could be proved."""
    outcomes: dict[frozenset[str], list[Outcome]] = field(default_factory=dict)
    """Of the runs that came to an end, by their changes."""

    def add(self, fixes: list[Fix], outcome: Outcome) -> None:
        self.runs.append((fixes, outcome))
        if outcome.passed is not None:
            self.outcomes.setdefault(_identity_of(fixes), []).append(outcome)

    @property
    def solution(self) -> list[Fix]:
        return self.proofs[0].fixes if self.proofs else []

    @property
    def lead(self) -> list[Fix]:
        """The smallest set that has passed and never failed. Only a proof makes it a cure."""
        passing = [fixes for fixes, outcome in self.runs if fixes and outcome.passed and not self.failure_with(fixes)]
        return min(passing, key=len, default=[])

    @property
    def first(self) -> Outcome:
        return self.runs[0][1]

    @property
    def baseline(self) -> Outcome:
        """The better of the runs without a remedy."""
        return next((outcome for outcome in self.outcomes_with([]) if outcome.passed), self.first)

    @property
    def is_flaky(self) -> bool:
        return self.baseline is not self.first

    @property
    def rate(self) -> Rate:
        """Of the failure, with nothing changed."""
        return _rate_of(self.outcomes_with([]))

    @property
    def unbiased_rate(self) -> Rate:
        """Without the runs up to the first failure: there is a search only because that came."""
        outcomes = self.outcomes_with([])
        first = next(place for place, outcome in enumerate(outcomes) if outcome.shows_the_failure)
        return _rate_of(outcomes[first + 1 :])

    def outcomes_with(self, fixes: Sequence[Fix]) -> list[Outcome]:
        return self.outcomes.get(_identity_of(fixes), [])

    def failure_with(self, fixes: Sequence[Fix]) -> Outcome | None:
        """Return the run that refutes them. After clean runs, one that broke in another way is taken for a mishap."""
        outcomes = self.outcomes_with(fixes)
        failures = [outcome for outcome in outcomes if not outcome.passed]
        is_a_mishap = len(failures) == 1 and failures[0].is_broken and outcomes[0].passed
        return failures[-1] if failures and not is_a_mishap else None

    def verdict_on(self, fix: Fix) -> bool | None:
        """Return whether it alone is a cure, or None if that isn't proved either way."""
        if any(_identity_of(each.fixes) == _identity_of([fix]) for each in self.proofs):
            return True
        failure = self.failure_with([fix])
        if failure is None or self.has_gone:
            return None
        is_partial_fix = failure.reached > self.first.reached or fix in self.solution
        return None if is_partial_fix else False


def search(
    run: Run,
    suggest: Suggest,
    also_try: Sequence[Fix] = (),
    effort: Effort | None = None,
    known: Sequence[Outcome] = (),
    last_resorts: Sequence[Fix] = (),
) -> Search:
    """Find a cure and prove it. `also_try` get their turn even after that. `known` are runs with nothing changed.

    `last_resorts` would hide a milder cure, so they wait until the others have failed together.
    """
    found = Search()
    for outcome in known or [run([])]:
        found.add([], outcome)
    failure = next((outcome for outcome in found.outcomes_with([]) if outcome.shows_the_failure), None)
    if failure is None or failure.is_bad_input:
        return found
    searcher = _Searcher(found, run, effort or Effort())
    with contextlib.suppress(_Stop):
        if not any(map(searcher.prove_smallest_part, searcher.leads(failure, suggest, last_resorts))):
            searcher.await_failures(2)  # or one that has gone by itself would be put down to the host
        for fix in also_try:
            if found.verdict_on(fix) is None:
                searcher.prove_smallest_part([fix])
    return found


class _Stop(Exception):
    """A run was cut short, and later ones would be too. Or the failure has gone."""


class _Searcher:
    def __init__(self, found: Search, run: Run, effort: Effort) -> None:
        self._found = found
        self._run = run
        self._effort = effort
        self._num_refuted = 0

    def leads(self, failure: Outcome, suggest: Suggest, last_resorts: Sequence[Fix]) -> Iterator[list[Fix]]:
        """Yield the sets that pass: single changes on top of those that got further, then all together, then pairs."""
        found = self._found
        useless: list[Fix] = []
        queue = list(suggest(failure))
        for _ in range(self._effort.max_single_tries):
            queue = [fix for fix in queue if _fits(fix, found.kept)]
            if not queue:
                break
            fixes = [*found.kept, queue.pop(0)]
            if self._passes(fixes):
                yield fixes
            outcome = found.failure_with(fixes) or failure
            if outcome.reached > failure.reached:
                found.kept, useless, failure, queue = fixes, [], outcome, list(suggest(outcome))
            elif not outcome.is_broken:
                useless.append(fixes[-1])
        together = list(found.kept)
        for fix in useless:
            together += [fix] * _fits(fix, together)
        pairs = ([*found.kept, one, other] for one, other in _pairs_of(useless) if _fits(other, [one]))
        drastic = ([*found.kept, fix] for fix in last_resorts)
        for fixes in (together, *drastic, *itertools.islice(pairs, self._effort.max_pairs)):
            if fixes and self._passes(fixes):
                yield fixes

    def prove_smallest_part(self, fixes: list[Fix]) -> bool:
        """A part that has passed by luck is refuted in its proof, and then another is looked for."""
        while self._passes(fixes):
            needed = minimized(sorted(fixes, key=cost, reverse=True), self._passes)
            if self._prove([fix for fix in fixes if fix in needed]):
                return True
            self._num_refuted += 1
        return False

    def await_failures(self, count: int) -> None:
        """Run with nothing changed until the failure has come so often in all."""
        num_in_a_row = 0
        while self._found.rate.num_failures < count:
            num_in_a_row = 0 if self._attempt([]).shows_the_failure else num_in_a_row + 1
            if num_in_a_row > self._effort.patience:
                self._found.has_gone = True
                raise _Stop

    def _passes(self, fixes: list[Fix]) -> bool:
        """Return whether they pass often enough to be worth a proof."""
        while not self._found.failure_with(fixes):
            if num_clean := self._num_clean(fixes):
                self.await_failures(2)  # the first sign of how often it comes
                if num_clean >= self._pooled_rate().repeats:
                    return True
            self._attempt(fixes)
        return False

    def _prove(self, fixes: list[Fix]) -> bool:
        found, num_when_chosen = self._found, self._num_clean(fixes)

        def stays_clean(without: Rate) -> bool:
            while without.luck(self._num_clean(fixes) - num_when_chosen) >= proof.allowance(self._num_refuted):
                self._attempt(fixes)
                if found.failure_with(fixes):
                    return False
            return True

        self.await_failures(proof.failures_needed(self._num_refuted))  # of which the first doesn't count
        so_far = found.unbiased_rate
        # The last failure comes after the clean runs, so that one which has gone meanwhile isn't taken for cured.
        if not stays_clean(Rate(so_far.num_failures + 1, so_far.num_runs + 1)):
            return False
        self.await_failures(found.rate.num_failures + 1)
        if not stays_clean(found.unbiased_rate):
            return False
        found.proofs.append(Proof(fixes, found.unbiased_rate, self._num_clean(fixes) - num_when_chosen))
        return True

    def _num_clean(self, fixes: list[Fix]) -> int:
        return sum(bool(outcome.passed) for outcome in self._found.outcomes_with(fixes))

    def _pooled_rate(self) -> Rate:
        """Runs with changes that turned out useless tell the rate too, well enough to choose by."""
        useless = [rate for rate in map(_rate_of, self._found.outcomes.values()) if rate.num_failures]
        return Rate(sum(rate.num_failures for rate in useless), sum(rate.num_runs for rate in useless))

    def _attempt(self, fixes: list[Fix]) -> Outcome:
        self._found.add(fixes, outcome := self._run(fixes))
        if outcome.passed is None:
            raise _Stop
        return outcome


def _rate_of(outcomes: Sequence[Outcome]) -> Rate:
    return Rate(sum(outcome.shows_the_failure for outcome in outcomes), len(outcomes))


def _identity_of(fixes: Sequence[Fix]) -> frozenset[str]:
    """A change of code is the same run as the option that it stands for."""
    return frozenset(fix.setting or " ".join(fix.remedy_ids).removesuffix("-in-code") for fix in fixes)


def _pairs_of(fixes: Sequence[Fix]) -> Iterator[tuple[Fix, Fix]]:
    """Yield every pair, those of the likelier changes first."""
    for index, later in enumerate(fixes):
        for earlier in fixes[:index]:
            yield earlier, later


def _fits(fix: Fix, others: Sequence[Fix]) -> bool:
    """It is new, and gives no variable a second value."""
    taken = {name for other in others for name in other.env}
    is_new = not set(changed_by(fix)) <= {name for other in others for name in changed_by(other)} or not others
    return is_new and taken.isdisjoint(fix.env)
