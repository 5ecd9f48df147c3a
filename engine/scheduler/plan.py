"""What goes into the scheduler and what comes out of it. All of it crosses process boundaries."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

PAGE_SIZE = 16
SCRATCH_PAGE = 0
"""Never given to a request: padding and warm-up write here."""
LAST_SAMPLED = -1
"""Stands for a token that the device has sampled and the host hasn't read yet."""

FinishReason = Literal["stop", "length", "abort"]


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class Sampling(Struct, frozen=True, array_like=True):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


class Submit(Struct, frozen=True, tag=True):
    request_id: int
    prompt: list[int]
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()


class Output(Struct, frozen=True, array_like=True):
    """One request's news. Exactly one output of each request has a finish reason, and it is the last."""

    request_id: int
    token_id: int | None
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    num_preemptions: int = 0


class StepPlan(Struct, tag=True):
    """One step, as every rank runs it. A running request owns one row of the ranks' tables.

    `rows`, `starts` and `counts` have an entry for each request in the step, single tokens first.
    """

    rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    token_ids: list[int] = []
    sampled: list[int] = []
    """Indices into `rows` of the requests that get a new token."""
    new_rows: list[tuple[int, Sampling]] = []
    new_pages: list[tuple[int, int, int]] = []
    """Row, place in the row's page list, page."""
