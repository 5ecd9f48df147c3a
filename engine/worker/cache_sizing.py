"""Divides the memory that the weights leave among pages, the pages of windowed layers, and recurrent states."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass

from stallwatch.engine.scheduler.pages import most_window_pages
from stallwatch.engine.scheduler.plan import pages_for
from stallwatch.engine.worker.cache import CacheCosts
from stallwatch.engine.worker.messages import CacheSize

_MAX_USEFUL_PAGES = 1 << 19  # a small model on a large card would only bloat the scheduler's tables


@dataclass(frozen=True)
class CacheSizing:
    costs: CacheCosts
    max_num_seqs: int
    token_budget: int

    def bytes_for(self, length: int) -> int:
        """Of the smallest cache that serves one sequence of this length."""
        return self.costs.bytes_of(self._least(length))

    def longest_in(self, room: int, max_len: int) -> int:
        return bisect.bisect_right(range(1, max_len + 1), room, key=self.bytes_for)

    def divide(self, room: int, min_len: int, max_len: int, uses_all: bool) -> CacheSize:
        """`room` holds a sequence of `min_len`. Of the rest, the running requests' recurrent states get at most half,
        and cached ones an eighth.

        If it doesn't hold one of `max_len` too, `num_pages` tells how long a sequence may be.
        """
        costs, max_num_seqs = self.costs, self.max_num_seqs
        num_cached_states = 0
        if costs.state_bytes:
            num_fitting = (room - self.bytes_for(min_len)) // costs.state_bytes
            num_cached_states = min(2 * max_num_seqs, num_fitting // 8) if costs.caches_states else 0
            max_num_seqs = min(max_num_seqs, 1 + num_fitting // 2)
            room -= (max_num_seqs - 1 + num_cached_states) * costs.state_bytes
        length = self.longest_in(room, max_len)
        least = self._least(length)
        if length < max_len:
            return CacheSize(least.num_pages, least.num_window_pages, max_num_seqs, num_cached_states)
        spare, num_window_pages = room - costs.bytes_of(least), least.num_window_pages
        useful = min(2 * max_num_seqs * least.num_pages, _MAX_USEFUL_PAGES)  # twice, for cached prefixes
        if costs.window:
            # The pools run out together if sequences are as many times the window as `max_len` is times them.
            ratio = math.sqrt(costs.window / max_len)
            share = int(spare / (costs.page_bytes / ratio + costs.window_page_bytes))
            more = min(share, 2 * max_num_seqs * most_window_pages(costs.window, 1), useful)
            num_window_pages, spare = num_window_pages + more, spare - more * costs.window_page_bytes
        if not costs.page_bytes:  # these pages are only counted, so they are to be no limit
            num_pages = num_window_pages * pages_for(max_len) // pages_for(costs.window) if costs.window else useful
            return CacheSize(
                max(min(num_pages, useful), least.num_pages), num_window_pages, max_num_seqs, num_cached_states
            )
        num_pages = least.num_pages + spare // costs.page_bytes
        if not uses_all:
            num_pages = min(num_pages, max(useful, least.num_pages))
        return CacheSize(num_pages, num_window_pages, max_num_seqs, num_cached_states)

    def _least(self, length: int) -> CacheSize:
        window, num_pages = self.costs.window, pages_for(length)
        num_window_pages = min(num_pages, most_window_pages(window, self.token_budget)) if window else 0
        return CacheSize(num_pages + 1, num_window_pages + 1, max_num_seqs=1)
