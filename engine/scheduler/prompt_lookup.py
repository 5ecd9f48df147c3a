"""Drafts from a request's own prompt and output: what followed its last few tokens when they occurred before."""

from __future__ import annotations

import bisect
import itertools
from array import array
from collections.abc import Collection, Iterable, Mapping

from stallwatch.engine.scheduler.plan import StepPlan, StepResult
from stallwatch.engine.scheduler.request import Request

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
_USUAL_RATES = (0.2, 0.35, 0.6, 0.75, 0.85, 0.9, 0.95)
"""How often a match of at least that length goes on for one more token. Each request then learns its own rates."""
_WEIGHT_OF_USUAL_RATES = 8  # in tokens
_FADE = 0.98
_MAX_CANDIDATES = 16
_MAX_FOLLOWED = 64  # tokens; any before those are only indexed
_MAX_EDIT_LEN = 8
_NO_POSITION = 0


class _Lookup:
    """Follows the longest match of one request's last tokens. Each new token costs a bounded amount of work."""

    def __init__(self, token_ids: list[int]) -> None:
        """`token_ids` is the request's own list, which only grows."""
        self._token_ids = token_ids
        self._length = 1  # of what has been taken in
        # Positions are those of the token after an occurrence. `_earlier` chains the occurrences of each pair.
        self._after_token: dict[int, int] = {}
        self._after_pair: dict[int, int] = {}
        self._earlier = array("i", [_NO_POSITION])
        self.match_len = 0
        self._source = _NO_POSITION  # of the token that the match predicts
        self._last_copied = _NO_POSITION  # where the last long match broke off
        self._hits = [0.0] * len(_MATCH_LENGTHS)
        self._tries = [0.0] * len(_MATCH_LENGTHS)

    def catch_up(self, num_prompt_tokens: int) -> None:
        end = len(self._token_ids)
        if (first_followed := max(num_prompt_tokens, end - _MAX_FOLLOWED)) > self._length:
            self._index_until(first_followed)
            self._search()
        while self._length < end:
            self._follow_token()

    def rate(self, match_len: int) -> float:
        kind = bisect.bisect(_MATCH_LENGTHS, match_len) - 1
        hits = self._hits[kind] + _USUAL_RATES[kind] * _WEIGHT_OF_USUAL_RATES
        return hits / (self._tries[kind] + _WEIGHT_OF_USUAL_RATES)

    def draft(self, length: int) -> list[int]:
        """A match that reaches the end of the text goes on into its own draft."""
        following = self._token_ids[self._source : self._source + length]
        return list(itertools.islice(itertools.cycle(following), length))

    def _follow_token(self) -> None:
        """Learn from the next token whether or not it was drafted, which costs the model nothing."""
        is_right = self.match_len > 0 and self._token_ids[self._source] == self._token_ids[self._length]
        if self.match_len:
            kind = bisect.bisect(_MATCH_LENGTHS, self.match_len) - 1
            self._hits[kind] = self._hits[kind] * _FADE + is_right
            self._tries[kind] = self._tries[kind] * _FADE + 1
        self._index_until(self._length + 1)
        if is_right:
            self._source += 1
            self.match_len += 1
            return
        if self.match_len >= 4:
            self._last_copied = self._source
        self._search()

    def _index_until(self, length: int) -> None:
        token_ids = self._token_ids
        for position in range(self._length, length):
            last = token_ids[position - 1]
            pair = token_ids[position - 2] << 32 | last
            self._earlier.append(self._after_pair.get(pair, _NO_POSITION))
            self._after_pair[pair] = self._after_token[last] = position
        self._length = length

    def _search(self) -> None:
        self.match_len = 0
        for position in self._candidates():
            if (length := self._common_length(position)) > self.match_len:
                self._source, self.match_len = position, length

    def _candidates(self) -> Iterable[int]:
        """Of equally long matches the first wins: where a copy would go on after an edit, and then the latest."""
        token_ids, last = self._token_ids, self._token_ids[self._length - 1]
        if self._last_copied:
            after_edit = range(self._last_copied + 1, min(self._last_copied + 1 + _MAX_EDIT_LEN, self._length))
            yield from (position for position in after_edit if token_ids[position - 1] == last)
        position = self._after_pair.get(token_ids[self._length - 2] << 32 | last, _NO_POSITION)
        for _ in range(_MAX_CANDIDATES):
            if not position:
                break
            yield position
            position = self._earlier[position]
        yield self._after_token.get(last, _NO_POSITION)

    def _common_length(self, position: int) -> int:
        """How many tokens before `position` are the same as those before the end."""
        token_ids, limit = self._token_ids, min(position, _MATCH_LENGTHS[-1])
        length = 0
        while length < limit and token_ids[position - 1 - length] == token_ids[self._length - 1 - length]:
            length += 1
        return length


class PromptLookup:
    """A `Drafter`. vLLM calls this method `ngram`."""

    pass_cost = 0.0

    def __init__(self, min_match_len: int = 1) -> None:
        self._min_match_len = min_match_len
        self._lookups: dict[Request, _Lookup] = {}

    def observe(self, plan: StepPlan, result: StepResult, running: Collection[Request]) -> None:
        """It reads a request's tokens only once it is asked for a draft."""

    def acceptance_rates(self, request: Request) -> Iterable[float]:
        if request not in self._lookups:
            self._lookups[request] = _Lookup(request.token_ids)
        lookup = self._lookups[request]
        lookup.catch_up(len(request.inputs.prompt))
        return map(lookup.rate, itertools.count(lookup.match_len)) if lookup.match_len >= self._min_match_len else ()

    def propose(self, lengths: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {request: self._lookups[request].draft(length) for request, length in lengths.items()}

    def release(self, request: Request) -> None:
        self._lookups.pop(request, None)
