"""Learns how much longer a step takes for the draft tokens in it, on this device and with this model.

Only consecutive steps with the same number of requests are compared. So neither a context that grows nor a host that
gets busy is taken for the cost of drafts.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

_KNOTS = (0, 1, 2, 4, 8, 16, 32, 64)
"""Numbers of draft tokens. The logarithm of the cost is linear between two of them."""
_USUAL_TOKEN_COST = 0.05  # against reading the weights once; only a starting point
_LEARNING_RATE = 0.15
_LARGEST_ERROR = 0.6  # one step that was held up mustn't count for much
_LEAST_RISE = 0.005
_FORGETTING_RATE = 0.001  # for each step without drafts, so that drafts that once cost too much are tried again


class _Curve:
    def __init__(self, num_requests: int, draft_pass_cost: float) -> None:
        plain = 1 + _USUAL_TOKEN_COST * num_requests
        costs = [1 + (_USUAL_TOKEN_COST / plain + draft_pass_cost / num_requests) * knot for knot in _KNOTS]
        self._first_rises = [math.log(after / before) for before, after in itertools.pairwise(costs)]
        self._rises = self._first_rises

    def log_cost(self, num_drafted: int) -> float:
        return sum(rise * share for rise, share in zip(self._rises, _SHARES[num_drafted], strict=True))

    def learn(self, before: int, after: int, log_ratio: float) -> None:
        """One step of normalised least mean squares."""
        error = log_ratio - (self.log_cost(after) - self.log_cost(before))
        error = max(-_LARGEST_ERROR, min(error, _LARGEST_ERROR))
        gradient = [new - old for old, new in zip(_SHARES[before], _SHARES[after], strict=True)]
        step = _LEARNING_RATE * error / max(sum(slope * slope for slope in gradient), 1)
        self._rises = [max(rise + step * slope, _LEAST_RISE) for rise, slope in zip(self._rises, gradient, strict=True)]

    def forget(self) -> None:
        pairs = zip(self._rises, self._first_rises, strict=True)
        self._rises = [rise - _FORGETTING_RATE * max(rise - first, 0) for rise, first in pairs]


_SHARES = [
    [max(0, min((count - low) / (high - low), 1)) for low, high in itertools.pairwise(_KNOTS)]
    for count in range(_KNOTS[-1] + 1)
]
"""By the number of draft tokens: how much of each stretch between two knots lies below it."""


class _TimedStep(NamedTuple):
    num_requests: int
    num_drafted: int
    seconds: float


class StepCosts:
    def __init__(self, draft_pass_cost: float = 0) -> None:
        """`draft_pass_cost`: a first guess at the time to draft one token for each request, against a plain step."""
        self._draft_pass_cost = draft_pass_cost
        self._curves: dict[int, _Curve] = {}
        self._sizes_seen: set[int] = set()
        self._previous: _TimedStep | None = None

    def relative(self, num_requests: int, num_drafted: int) -> float:
        """The time of a step with so many draft tokens in all, at most 64, over that of a step without."""
        return math.exp(self._curve(num_requests).log_cost(num_drafted))

    def record(self, num_requests: int, num_drafted: int, seconds: float) -> None:
        """Take the time of a step of decodes, which includes the drafting for it."""
        if num_requests + num_drafted not in self._sizes_seen or seconds <= 0:
            self._sizes_seen.add(num_requests + num_drafted)  # the first of a size may have been recorded as a graph
            self.skip()
            return
        previous, self._previous = self._previous, _TimedStep(num_requests, num_drafted, seconds)
        curve = self._curve(num_requests)
        if previous and previous.num_requests == num_requests and previous.num_drafted != num_drafted:
            curve.learn(previous.num_drafted, num_drafted, math.log(seconds / previous.seconds))
        elif not num_drafted:
            curve.forget()

    def skip(self) -> None:
        """Note a step that can't be compared with its neighbours."""
        self._previous = None

    def _curve(self, num_requests: int) -> _Curve:
        """Batches within a factor of two share one."""
        if (size := num_requests.bit_length()) not in self._curves:
            self._curves[size] = _Curve(num_requests, self._draft_pass_cost)
        return self._curves[size]
