"""Where a step's sequences lie, among its tokens and in the KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class BatchLayout:
    """The first `num_decodes` sequences have one new token each; the others have a chunk of them.

    Only kernels that can be recorded in a CUDA graph get padding: sequences of either kind with a count of 0.
    """

    page_table: Tensor
    """[rows, pages]. Entries past a sequence's end, or before its window, name pages that others own."""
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


class PagedAttention(Protocol):
    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, sinks: Tensor | None = None, /
    ) -> Tensor:
        """Causal attention for one layout. The result is shaped like the queries, and may take their place.

        queries: [tokens, heads, head_dim], contiguous. keys, values: [pages, PAGE_SIZE, kv_heads, head_dim], in the
        queries' type or FP8, with the new tokens already written. sinks: [heads] in float32, one more logit in each
        head's softmax, which has no value.
        """
