"""Finds what a new request can take over from earlier ones: pages, a recurrent state, and its prompt's logprobs."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stallwatch.engine.scheduler.pages import PagePool
from stallwatch.engine.scheduler.plan import PAGE_SIZE, Logprobs
from stallwatch.engine.scheduler.request import Request

_MAX_SCORED_PAGES = 2048
_TEMPLATE_TAIL = 8  # tokens at a prompt's end, which a chat template may write differently in the next turn
_LEAST_CHECKPOINT_GAIN = 2  # pages, for all its users together; a checkpoint ends a chunk, and so may cost a step
_MAX_COMPARED_PROMPTS = 16


class _ScoresKey(NamedTuple):
    """Names the logprobs that a page's logits give. The last of them is that of the token after the page."""

    page_hash: bytes
    next_token: int
    num_logprobs: int | None


class Hit(NamedTuple):
    hashes: list[bytes]
    """Of the pages that the request needn't compute."""
    num_kv_pages: int = 0
    """Those whose keys are cached. A recurrent model can use them only up to a cached state."""
    num_scored_pages: int = 0

    @property
    def num_tokens(self) -> int:
        return len(self.hashes) * PAGE_SIZE


class PrefixCache:
    """All three kinds are named by the hash of the page that they end with.

    A recurrent state stands for a whole prefix, and is large. So only a few are kept, at a request's *checkpoints*:
    near its prompt's end, where it branches off from an earlier prompt, and where waiting ones branch off from it.
    """

    def __init__(self, pools: Sequence[PagePool], num_cached_states: int) -> None:
        """`num_cached_states` is 0 for a model without recurrent layers."""
        self._pools = pools
        # As with a window of one token, a hit needs only its last entry.
        self._states = PagePool(1 + num_cached_states, window=1) if num_cached_states else None
        self._scores: OrderedDict[_ScoresKey, list[Logprobs]] = OrderedDict()

    def look_up(self, request: Request, running: Iterable[Request]) -> Hit | None:
        """Return None if the request should wait, because a running one is about to cache more of its prompt."""
        hashes = request.hash_full_pages()
        num_scored_pages = self._count_scored_pages(request) if request.shares_scores else 0
        # Tokens whose logits are needed must be computed, and that always includes the last.
        if num_scored_pages:
            num_reusable = num_scored_pages
        else:
            num_reusable = (request.num_scored if request.num_unscored else request.length - 1) // PAGE_SIZE
        num_kv_pages = _longest_common_hit(self._pools, hashes[:num_reusable])
        num_pages = num_kv_pages
        if self._states:
            num_pages = _longest_common_hit([*self._pools, self._states], hashes[:num_kv_pages])
        hit = Hit(hashes[:num_pages], num_kv_pages, num_scored_pages)
        return None if any(_will_add_to(hit, num_reusable, request, other) for other in running) else hit

    def take(self, request: Request, hit: Hit, waiting: Iterable[Request], state_copies: list[tuple[int, int]]) -> None:
        """Give a request that has just got its row the hit's state and logprobs, and choose its checkpoints."""
        if request.shares_scores:
            for index in reversed(range(hit.num_scored_pages)):
                self._scores.move_to_end(key := _scores_key(request, index))
                request.cached_scores[:0] = self._scores[key]
            request.num_scored = len(request.cached_scores)
            request.num_scored_pages = hit.num_scored_pages
        if not self._states:
            return
        if hit.hashes:
            slots = self._states.find_prefix(hit.hashes[-1:])
            state_copies.append((_as_slot(slots[0]), request.row))
            self._states.share(slots)
            self._states.release(slots)  # now it is the most recently used
        request.checkpoints = _choose_checkpoints(request, hit, waiting)

    def save_state(self, request: Request, state_copies: list[tuple[int, int]]) -> None:
        """Call this once a step that ends at its next checkpoint is planned. The step after that makes the copy."""
        page_hash = request.page_hashes[request.checkpoints.pop(0) // PAGE_SIZE - 1]
        if self._states and not self._states.find_prefix([page_hash]):
            slot = self._states.allocate()
            self._states.remember(slot, page_hash)
            self._states.release([slot])
            state_copies.append((request.row, _as_slot(slot)))

    def save_scores(self, request: Request, logprobs: list[Logprobs]) -> None:
        """Take the next stretch of a prompt's logprobs."""
        if request.num_scored_pages is None:
            return
        unsaved = request.unsaved_scores + logprobs
        while len(unsaved) >= PAGE_SIZE:
            key = _scores_key(request, request.num_scored_pages)
            self._scores[key], unsaved = unsaved[:PAGE_SIZE], unsaved[PAGE_SIZE:]
            request.num_scored_pages += 1
            if len(self._scores) > _MAX_SCORED_PAGES:
                self._scores.popitem(last=False)
        request.unsaved_scores = unsaved

    def _count_scored_pages(self, request: Request) -> int:
        most = _most_scored_pages(request)
        return next((index for index in range(most) if _scores_key(request, index) not in self._scores), most)


def _most_scored_pages(request: Request) -> int:
    return (len(request.inputs.prompt) - 1) // PAGE_SIZE


def _scores_key(request: Request, index: int) -> _ScoresKey:
    next_token = request.inputs.prompt[(index + 1) * PAGE_SIZE]
    return _ScoresKey(request.page_hashes[index], next_token, request.inputs.num_prompt_logprobs)


def _choose_checkpoints(request: Request, hit: Hit, waiting: Iterable[Request]) -> list[int]:
    previous = len(hit.hashes)
    branches = Counter(_count_common_pages(request, own) for own in itertools.islice(waiting, _MAX_COMPARED_PROMPTS))
    best_branch = max(branches, key=lambda num_pages: (num_pages - previous) * branches[num_pages], default=0)
    checkpoints = []
    for num_pages in sorted([hit.num_kv_pages, best_branch, (request.length - _TEMPLATE_TAIL) // PAGE_SIZE]):
        if (num_pages - previous) * max(branches[num_pages], 1) >= _LEAST_CHECKPOINT_GAIN:
            checkpoints.append(num_pages * PAGE_SIZE)
            previous = num_pages
    return checkpoints


def _count_common_pages(request: Request, other: Request) -> int:
    """Neither may end with them, since each must compute its last token."""
    most = (min(len(request.token_ids), len(other.token_ids)) - 1) // PAGE_SIZE
    ours, theirs = request.hash_full_pages(), other.hash_full_pages()
    return next((index for index in range(most) if ours[index] != theirs[index]), most)


def _as_slot(index_in_pool: int) -> int:
    """See `StepPlan.state_copies`."""
    return -index_in_pool


def _longest_common_hit(pools: Sequence[PagePool], hashes: list[bytes]) -> int:
    while (length := min(pool.longest_hit(hashes) for pool in pools)) < len(hashes):
        hashes = hashes[:length]  # a pool with a window may lack what this shorter prefix ends with
    return length


def _will_add_to(hit: Hit, num_reusable: int, request: Request, other: Request) -> bool:
    def shares_page(index: int) -> bool:
        return (
            index < min(len(request.page_hashes), len(other.page_hashes))
            and request.page_hashes[index] == other.page_hashes[index]
        )

    if other.num_computed // PAGE_SIZE <= hit.num_kv_pages < num_reusable and shares_page(hit.num_kv_pages):
        return other.num_uncomputed > 1
    for checkpoint in other.checkpoints:
        if hit.num_tokens < checkpoint <= num_reusable * PAGE_SIZE and shares_page(checkpoint // PAGE_SIZE - 1):
            return True
    return (
        request.shares_scores
        and other.num_scored_pages is not None
        and other.num_scored_pages <= hit.num_scored_pages < min(map(_most_scored_pages, (request, other)))
        and _scores_key(other, hit.num_scored_pages) == _scores_key(request, hit.num_scored_pages)
    )
