"""Decides how many tokens to draft for each request, so that the next step yields the most tokens for its time."""

from __future__ import annotations

import itertools
import operator
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol

from stallwatch.engine.scheduler.plan import StepPlan, StepResult
from stallwatch.engine.scheduler.request import Request
from stallwatch.engine.scheduler.step_costs import StepCosts

_LEAST_GAIN = 1.03
_LEAST_CHANCE = 0.05
_FIRST_PROBE_INTERVAL, _LAST_PROBE_INTERVAL = 4, 64
"""Only a step without drafts shows what they cost, so there is one after so many steps that all had some."""


class Drafter(Protocol):
    """A source of draft tokens."""

    @property
    def pass_cost(self) -> float:
        """About the time to draft one token for each request, against a step of the model."""

    def observe(self, plan: StepPlan, result: StepResult, running: Collection[Request]) -> None:
        """See a step whose tokens the requests now have."""

    def acceptance_rates(self, request: Request) -> Iterable[float]:
        """For each token that it could draft, the chance that it is right if those before it are."""

    def propose(self, lengths: Mapping[Request, int]) -> Mapping[Request, list[int]]:
        """Return drafts of at most these lengths."""

    def release(self, request: Request) -> None:
        """Free what it holds for a request that has ended or was preempted."""


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        max_draft_len: int,
        max_step_tokens: int,
        is_batch_invariant: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`max_step_tokens` bounds a step with drafts, and counts its decodes too.

        Unless the kernels are batch invariant, drafts change the logits' last digits, and so a seed wouldn't repeat.
        """
        self._drafter = drafter
        self._is_batch_invariant = is_batch_invariant
        self._max_draft_len, self._max_step_tokens = max_draft_len, max_step_tokens
        self._costs = StepCosts(drafter.pass_cost)
        self._clock = clock
        self._last_step_at = clock()
        self._num_steps_with_drafts = 0  # in a row
        self._probe_interval = _FIRST_PROBE_INTERVAL

    def observe(self, plan: StepPlan, result: StepResult, running: Collection[Request]) -> None:
        """Call this as soon as a step's result has come."""
        began_at, self._last_step_at = self._last_step_at, self._clock()
        if not self._has_room(running):
            self._costs.skip()
            return
        num_drafted = sum(plan.drafts.values())
        if len(plan.token_ids) == len(plan.sampled) and not plan.new_rows:
            self._costs.record(len(plan.rows) - num_drafted, num_drafted, self._last_step_at - began_at)
        else:
            self._costs.skip()
        self._num_steps_with_drafts = self._num_steps_with_drafts + 1 if num_drafted else 0
        self._drafter.observe(plan, result, running)

    def draft(self, requests: Iterable[Request], running: Collection[Request]) -> list[Request]:
        """Give a draft to those of `requests` for which it pays, and return them."""
        if not (self._has_room(running) and all(request.is_decoding for request in running)):
            return []
        if self._num_steps_with_drafts >= self._probe_interval:
            self._probe_interval = min(2 * self._probe_interval, _LAST_PROBE_INTERVAL)
            return []
        if not self._is_batch_invariant:
            requests = (request for request in requests if not request.inputs.has_own_seed)
        drafts = self._drafter.propose(lengths) if (lengths := self._best_lengths(requests, len(running))) else {}
        for request, draft in drafts.items():
            request.draft = draft
        return list(drafts)

    def release(self, request: Request) -> None:
        self._drafter.release(request)

    def _has_room(self, running: Collection[Request]) -> bool:
        """With more requests, a step's tokens are far from free, and the host has no time to spare."""
        return 2 * len(running) <= self._max_step_tokens

    def _best_lengths(self, requests: Iterable[Request], num_running: int) -> dict[Request, int]:
        """Take the likeliest draft tokens of all requests, up to where the tokens per second are highest."""
        candidates = [(chance, request) for request in requests for chance in self._chances(request)]
        candidates.sort(key=operator.itemgetter(0), reverse=True)
        best_count, best_gain, expected_tokens = 0, _LEAST_GAIN, float(num_running)
        for count, (chance, _) in enumerate(candidates[: self._max_step_tokens - num_running], 1):
            expected_tokens += chance
            gain = expected_tokens / num_running / self._costs.relative(num_running, count)
            if gain > best_gain:
                best_count, best_gain = count, gain
        counts = Counter(request for _, request in candidates[:best_count])
        return {request: request.num_pending + count for request, count in counts.items()}

    def _chances(self, request: Request) -> Iterable[float]:
        """That each token to be verified is accepted. A draft also guesses the pending token, which isn't verified."""
        max_len = min(self._max_draft_len, request.max_length - request.length - 1)
        chances = itertools.accumulate(self._drafter.acceptance_rates(request), operator.mul)
        verified = itertools.islice(chances, request.num_pending, request.num_pending + max(max_len, 0))
        return itertools.takewhile(lambda chance: chance >= _LEAST_CHANCE, verified)
