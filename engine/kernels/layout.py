"""Where a step's sequences lie, among its tokens and in the KV cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class BatchLayout:
    """The first `num_decodes` sequences have one new token each; the others have a chunk of them."""

    page_table: Tensor
    """[rows, pages]"""
    rows: Tensor
    """[sequences]: each one's row of the page table."""
    offsets: Tensor
    """[sequences]: where its new tokens begin among the step's."""
    starts: Tensor
    """[sequences]: the position of its first new token."""
    counts: Tensor
    """[sequences]: how many new tokens it has."""
    num_decodes: int
    max_count: int

    def chunks(self) -> BatchLayout:
        """Of the tokens after the decodes."""
        rows, offsets, starts, counts = (
            column[self.num_decodes :] for column in (self.rows, self.offsets, self.starts, self.counts)
        )
        return BatchLayout(self.page_table, rows, offsets - self.num_decodes, starts, counts, 0, self.max_count)


PagedAttention = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
"""Causal attention for one layout: (queries, keys, values, window) to a tensor shaped like the queries.

queries: [tokens, heads, head_dim], contiguous. keys, values: [pages, PAGE_SIZE, kv_heads, head_dim],
with the new tokens already written.
"""
