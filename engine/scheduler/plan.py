"""What goes into the scheduler and what comes out of it. All of it crosses process boundaries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from stallwatch.engine.scheduler.adapters import Adapter

PAGE_SIZE = 16
SCRATCH_PAGE = 0
"""Never given to a request: padding and warm-up write here."""
LAST_SAMPLED = -1
"""Stands for a token that the device has sampled and the host hasn't read yet."""

FinishReason = Literal["stop", "length", "abort"]


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class LogitsParams(Struct, frozen=True, array_like=True):
    """Changes to a request's logits before they are sampled. Few requests have any, and only those pay."""

    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    banned_early: list[int] = []
    """These tokens can't be sampled until the sequence is `min_length` long."""
    min_length: int = 0
    allowed: list[int] = []
    """Empty allows all."""
    bad_words: list[list[int]] = []
    """The last token of each can't follow its others."""

    @property
    def needs_history(self) -> bool:
        return self.has_penalties or bool(self.bad_words)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1


class Sampling(Struct, frozen=True, array_like=True):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    logits_params: LogitsParams | None = None
    num_logprobs: int | None = None
    """How many of the likeliest tokens to report beside the sampled one. None reports nothing."""


class Resumption(Struct, frozen=True, array_like=True):
    """How far a request had got on earlier ranks. It goes on from there, as after a preemption."""

    generated: list[int]
    num_scored: int
    """Of the prompt's tokens."""
    mask: bytes | None
    """For the next token, if the request follows a grammar and that mask is known yet."""


class Image(Struct, frozen=True, array_like=True):
    """One of a prompt's images."""

    data: bytes
    """Its file, which is far smaller than the tower's input."""
    digest: bytes
    runs: list[tuple[int, int]]
    """The start and end of each stretch of the prompt that the tower's rows fill."""
    grid: tuple[int, int] | None = None
    """The rows and columns of its tokens, under M-RoPE."""

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def num_tokens(self) -> int:
        return sum(end - start for start, end in self.runs)

    def __repr__(self) -> str:
        return f"Image({self.num_tokens} tokens)"


class EngineRequest(Struct, frozen=True, tag=True):
    request_id: int
    prompt: list[int]
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    num_prompt_logprobs: int | None = None
    first_mask: bytes | None = None
    """One bit for each token that may come first. Such a request waits for a new mask after each token."""
    cache_salt: bytes = b""
    """Only requests with the same salt share cached prefixes."""
    reply_id: str = ""
    """What the client knows it by, for a report on a hang."""
    resumption: Resumption | None = None
    adapter: Adapter | None = None
    images: list[Image] = []
    has_own_seed: bool = False
    """Its client gave one, and so expects the same text each time."""


class Logprobs(Struct, frozen=True, array_like=True):
    """Of one token and the likeliest at its position, by the model's own logits."""

    chosen: float
    top_ids: list[int]
    top: list[float]
    rank: int = 1
    """Of the chosen token. The likeliest has 1."""


class Output(Struct, frozen=True, array_like=True):
    """One token of one request. Exactly one output of each request has a finish reason, and it is the last."""

    request_id: int
    token_id: int | None
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    num_preemptions: int = 0
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """For the next stretch of the prompt, whose first token has none."""
    pooled: bytes = b""
    """An embedding or a classifier's logits, in float32."""
    error: str | None = None
    """Why the ranks gave the request up."""
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    """Of the draft that the step verified. Only the request's first output of the step has these two."""
    draft: list[int] | None = None
    """Under a grammar, a guess at the next tokens. It is verified as far as masks come back for it."""


class SchedulerStats(Struct, frozen=True, array_like=True):
    num_running: int = 0
    num_used_pages: int = 0
    num_preemptions: int = 0


class History(Struct, frozen=True, array_like=True):
    """The tokens that a new row's penalties and bad words start from."""

    row: int
    prompt: list[int]
    generated: list[int]


class Scoring(Struct, frozen=True, array_like=True):
    """Asks for the logprobs of `targets`, which follow the step's tokens from `offset` on."""

    offset: int
    targets: list[int]
    num_logprobs: int


class ImageRun(Struct, frozen=True, array_like=True):
    """The tower's rows for the step's tokens from `offset` on, which begin at `start` in their sequence."""

    offset: int
    row: int
    start: int
    num_tokens: int
    features: bytes


class StepPlan(Struct, tag=True, omit_defaults=True):
    """One step, as every rank runs it. A running request owns one row of the ranks' tables.

    `rows`, `starts` and `counts` have an entry for each request in the step, single tokens first.
    A draft token is one more such entry: a decode in its request's row, at the next position.
    """

    rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    token_ids: list[int] = []
    sampled: list[int] = []
    """Indices into `rows` of the requests that get a new token."""
    drafts: dict[int, int] = {}
    """By index into `rows`: how many draft tokens follow. In such a step, every entry is a sampled decode."""
    freed_rows: list[int] = []
    """Since the last step. Some may be among `new_rows` again."""
    new_rows: list[tuple[int, Sampling]] = []
    new_pages: list[tuple[int, int, int]] = []
    """Row, index in the row's page list, page."""
    new_window_pages: list[tuple[int, int, int]] = []
    """The same for the layers with a window, which have pages and a table of their own."""
    state_copies: list[tuple[int, int]] = []
    """Recurrent states to copy before the step, in order, from slot to slot. A running request's slot is its row.
    Those of the prefix cache are the last ones, and count back from -1.
    """
    long_rows: list[int] = []
    """Those of `new_rows` that use LongRoPE's long factors."""
    new_adapters: list[tuple[int, Adapter]] = []
    """Each with the slot that it is to fill."""
    adapter_slots: dict[int, int] = {}
    """By row, for those of `new_rows` that have an adapter."""
    histories: list[History] = []
    masks: dict[int, bytes] = {}
    """By index in `sampled`."""
    scorings: list[Scoring] = []
    image_runs: list[ImageRun] = []
    grid_positions: list[tuple[int, list[tuple[int, int, int]]]] = []
    """M-RoPE's three positions, for the step's tokens from an offset on."""
    rope_offsets: dict[int, int] = {}
    """For those of `new_rows` with images: what M-RoPE adds to the positions of all other tokens."""

    @property
    def has_images(self) -> bool:
        return bool(self.image_runs or self.grid_positions)

    def last_position(self, sequence: int) -> int:
        return self.starts[sequence] + self.counts[sequence] - 1

    def add_draft(self, token_ids: Sequence[int], masks: Sequence[bytes]) -> None:
        """Let draft tokens follow the last entry."""
        first, count = len(self.rows), len(token_ids)
        self.drafts[first - 1] = count
        self.masks.update(enumerate(masks[:count], first))
        self.sampled += range(first, first + count)
        self.token_ids += token_ids
        self.rows += [self.rows[-1]] * count
        self.starts += range(self.starts[-1] + 1, self.starts[-1] + 1 + count)
        self.counts += [1] * count

    def count_accepted(self, sequence: int, sampled_ids: Sequence[int]) -> int:
        """A draft token is accepted if it is the token that was sampled in its place, and so were those before it.

        The sampler's noise depends only on the seed and the position, so the text is the same as without drafts.
        """
        count = self.drafts.get(sequence, 0)
        rejected = (n for n in range(count) if sampled_ids[sequence + n] != self.token_ids[sequence + n + 1])
        return next(rejected, count)


class StepResult(Struct, frozen=True):
    token_ids: list[int]
    logprobs: dict[int, Logprobs] = {}
    """By index in `token_ids`."""
    prompt_logprobs: list[list[Logprobs]] = []
    """One list for each of the plan's scorings."""
    pooled: list[bytes] = []
    """In place of `token_ids`, from a model that doesn't generate."""
    hidden_states: Any = None
    """A tensor on the device with a row for each of the step's tokens, if an MTP layer is to draft from them."""
