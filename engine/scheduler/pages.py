"""Who uses which page of the KV cache, and which prefixes the pages still hold."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from stallwatch.engine.scheduler.plan import SCRATCH_PAGE


def chain_hash(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before them. A collision would leak another user's text."""
    return hashlib.blake2b(previous + array("q", token_ids).tobytes(), digest_size=20).digest()


class PagePool:
    """A freed page keeps its content, and can be found by its hash, until it is handed out again."""

    def __init__(self, num_pages: int) -> None:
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
