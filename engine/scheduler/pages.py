"""Who uses which page of the KV cache, and which prefixes the pages still hold."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch.engine.scheduler.plan import PAGE_SIZE, SCRATCH_PAGE, pages_for


def chain_hash(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before them. A collision would leak another user's text."""
    return hashlib.blake2b(previous + array("q", token_ids).tobytes(), digest_size=20).digest()


def most_window_pages(window: int, token_budget: int) -> int:
    """That one request holds at a time: for its chunk, and for what the chunk's first token sees."""
    return pages_for(window - 1 + token_budget) + 1


class PagePool:
    """A freed page keeps its content, and can be found by its hash, until it is handed out again."""

    def __init__(self, num_pages: int, window: int | None = None) -> None:
        self.window = window
        self._users = [0] * num_pages
        self._free = OrderedDict.fromkeys(page for page in range(num_pages) if page != SCRATCH_PAGE)
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self.capacity = len(self._free)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find_prefix(self, hashes: Sequence[bytes]) -> list[int]:
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_by_hash:
                break
            pages.append(self._page_by_hash[page_hash])
        return pages

    def first_visible(self, position: int) -> int:
        """The index, in a sequence, of the oldest page that the token at `position` attends to."""
        return max(position + 1 - self.window, 0) // PAGE_SIZE if self.window else 0

    def longest_hit(self, hashes: Sequence[bytes]) -> int:
        """After how many of these pages a sequence can go on: all that its next token sees must be cached."""
        longest = run_start = 0
        for length, page_hash in enumerate(hashes, 1):
            if page_hash not in self._page_by_hash:
                if not self.window:
                    break
                run_start = length
            elif run_start <= self.first_visible(length * PAGE_SIZE):
                longest = length
        return longest

    def count_in_use(self, pages: Sequence[int]) -> int:
        return sum(self._users[page] > 0 for page in pages)

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._free.pop(page, None)
            self._users[page] += 1

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._hash_by_page:
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self._users[page] = 1
        return page

    def remember(self, page: int, page_hash: bytes) -> None:
        if page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def release(self, pages: Sequence[int]) -> None:
        # Tail first, so that the head, which more prompts share, is evicted last.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_by_page)


@dataclass(slots=True)
class PageList:
    """A request's pages in one pool. Indices count from the sequence's start, and `pages` begins at `first`."""

    pool: PagePool
    first: int
    pages: list[int]
    num_remembered: int

    @classmethod
    def cached(cls, pool: PagePool, hashes: Sequence[bytes]) -> PageList:
        """The pages of a hit, not shared yet."""
        first = pool.first_visible(len(hashes) * PAGE_SIZE)
        return cls(pool, first, pool.find_prefix(hashes[first:]), len(hashes))

    @property
    def room(self) -> int:
        """How long the sequence can get with all of the pool's free pages."""
        return (self.first + len(self.pages) + self.pool.num_free) * PAGE_SIZE

    def num_missing(self, length: int) -> int:
        return pages_for(length) - self.first - len(self.pages)

    def extend(self, length: int, row: int, updates: list[tuple[int, int, int]]) -> None:
        for _ in range(self.num_missing(length)):
            updates.append((row, self.first + len(self.pages), page := self.pool.allocate()))
            self.pages.append(page)

    def release_before(self, position: int) -> None:
        if count := self.pool.first_visible(position) - self.first:
            self.pool.release(self.pages[:count])
            del self.pages[:count]
            self.first += count

    def remember(self, hashes: Sequence[bytes], num_full: int) -> None:
        for index in range(max(self.num_remembered, self.first), num_full):
            self.pool.remember(self.pages[index - self.first], hashes[index])
        self.num_remembered = num_full
