"""A request as the scheduler keeps it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from stallwatch.engine.scheduler.images import RequestImages
from stallwatch.engine.scheduler.pages import PageList, PagePool, chain_hash
from stallwatch.engine.scheduler.plan import PAGE_SIZE, EngineRequest, FinishReason, Logprobs, Output


@dataclass(eq=False)
class Request:
    inputs: EngineRequest
    token_ids: list[int]
    num_pending: int = 0
    num_computed: int = 0  # includes the steps in flight
    num_cached: int | None = None  # at its first admission
    num_preemptions: int = 0
    row: int = 0
    page_lists: list[PageList] = field(default_factory=list)  # one for each pool
    page_hashes: list[bytes] = field(default_factory=list)
    is_long: bool = False
    num_scored: int = 0
    cached_scores: list[Logprobs] = field(default_factory=list)
    """From the prefix cache, until a step passes them on."""
    num_scored_pages: int | None = None
    """Those whose logprobs are in the prefix cache, if it adds its own to that."""
    unsaved_scores: list[Logprobs] = field(default_factory=list)
    """Of the page after those."""
    checkpoints: list[int] = field(default_factory=list)
    """The lengths at which its recurrent state is still to be cached. A chunk ends at each."""
    mask: bytes | None = None
    draft: list[int] = field(default_factory=list)
    """A guess at the tokens after `token_ids`."""
    draft_masks: list[bytes] = field(default_factory=list)
    """Under a grammar, the mask after each token of the draft that it allows."""
    mask_used: tuple[int, float] = (0, 0)  # in which step, and when
    images: RequestImages | None = None
    arrived_at: float = field(default_factory=time.monotonic)

    @property
    def id(self) -> int:
        return self.inputs.request_id

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def num_uncomputed(self) -> int:
        return self.length - self.num_computed

    @property
    def max_length(self) -> int:
        return len(self.inputs.prompt) + self.inputs.max_tokens

    @property
    def is_decoding(self) -> bool:
        """Its prompt is done, and so is any recomputation."""
        return self.length > len(self.inputs.prompt) and self.num_uncomputed <= 1

    @property
    def awaits_mask(self) -> bool:
        return self.mask is None and self.inputs.first_mask is not None

    @property
    def num_unscored(self) -> int:
        """Prompt tokens whose logprobs are wanted and not yet planned."""
        return 0 if self.inputs.num_prompt_logprobs is None else len(self.inputs.prompt) - 1 - self.num_scored

    @property
    def shares_scores(self) -> bool:
        """It wants its prompt's logprobs, and has none yet."""
        return self.num_scored == 0 and self.num_unscored > 0

    def length_to_hold(self, pool: PagePool, budget: int) -> int:
        """The tokens that need a page in `pool` for the next step."""
        return min(self.length, self.num_computed + budget) if pool.window else self.length

    def usable_budget(self, budget: int) -> int:
        if self.checkpoints:
            budget = min(budget, self.checkpoints[0] - self.num_computed)
        return self.images.usable_budget(self.num_computed, budget) if self.images else budget

    def verifiable_draft(self) -> list[int]:
        """The part of the draft that follows any pending token, and that its grammar allows."""
        draft = self.draft[self.num_pending :]
        return draft if self.inputs.first_mask is None else draft[: len(self.draft_masks)]

    def append(self, token_id: int) -> FinishReason | None:
        """Add a sampled token. Return the reason if that ends the request."""
        self.token_ids.append(token_id)
        if token_id in self.inputs.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) == self.max_length else None

    def output(self, token_id: int | None, reason: FinishReason | None, logprobs: Logprobs | None = None) -> Output:
        return Output(self.id, token_id, reason, self.num_cached or 0, self.num_preemptions, logprobs)

    def hash_full_pages(self) -> list[bytes]:
        hashes, salt = self.page_hashes, self.inputs.cache_salt
        if self.inputs.adapter:
            salt += self.inputs.adapter.digest
        for start in range(len(hashes) * PAGE_SIZE, len(self.token_ids) - PAGE_SIZE + 1, PAGE_SIZE):
            previous = hashes[-1] if hashes else chain_hash(salt, [self.is_long])
            if self.images:
                previous += self.images.digests_in_page(start)
            hashes.append(chain_hash(previous, self.token_ids[start : start + PAGE_SIZE]))
        return hashes
