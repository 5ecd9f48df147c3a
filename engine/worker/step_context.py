"""The `ForwardContext` of one step on one rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from stallwatch.engine.kernels.backend import Kernels
from stallwatch.engine.kernels.delta_net import Chunk, Recurrence, RecurrentBatch
from stallwatch.engine.kernels.fused import HeadNorm
from stallwatch.engine.kernels.layout import BatchLayout, PagedAttention
from stallwatch.engine.kernels.torch_attention import attend_both_ways
from stallwatch.engine.models.image_inputs import StepImages
from stallwatch.engine.scheduler.plan import PAGE_SIZE
from stallwatch.engine.worker.cache import Cache
from stallwatch.engine.worker.draft_states import DraftStates


@dataclass
class StepContext:
    cache: Cache
    kernels: Kernels
    layout: BatchLayout
    token_rows: Tensor
    positions: Tensor
    is_long: Tensor | None
    chunks: Sequence[Chunk]
    on_layer: Callable[[], None]
    images: StepImages | None = None
    grid_positions: Tensor | None = None
    draft_states: DraftStates | None = None
    _by_table: dict[int, tuple[Tensor, PagedAttention]] = field(default_factory=dict, init=False)

    @cached_property
    def _recurrent_batch(self) -> RecurrentBatch:
        """Padding sequences all share one slot."""
        return RecurrentBatch(self.layout, self.layout.rows.clamp(max=self.cache.size.max_num_seqs), self.chunks)

    def attend(
        self,
        layer: int,
        heads: Tensor,
        rotation: Tensor | None,
        sinks: Tensor | None = None,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        self.on_layer()
        paged = self.cache.paged[layer]
        slots, attention = self._by_table.get(paged.table) or self._prepare(paged.table)
        if not paged.is_shared:
            heads = self.kernels.fused.rotate_and_store(heads, rotation, slots, paged.keys, paged.values, norm)
        if not (self.images and (runs := self.images.two_way_runs(paged.window))):
            return attention(heads.contiguous(), paged.keys, paged.values, paged.window, sinks)
        # The kernels are causal, so the images' tokens are done again. A kernel may overwrite its queries.
        result = attention(heads.contiguous().clone(), paged.keys, paged.values, paged.window, sinks)
        for run in runs:
            own, pages = slice(run.offset, run.offset + run.num_tokens), self.cache.page_tables[paged.table][run.row]
            result[own] = attend_both_ways(heads[own], run.start, pages, paged.keys, paged.values, paged.window)
        return result

    def recur(self, layer: int, recurrence: Recurrence) -> Tensor:
        self.on_layer()
        if self.draft_states:
            return self.draft_states.run_on_copies(recurrence, *self.cache.states[layer])
        return recurrence(self._recurrent_batch, *self.cache.states[layer])

    def _prepare(self, table: int) -> tuple[Tensor, PagedAttention]:
        """Each token's slot in the cache, and the attention, for all layers that use this page table."""
        page_table = self.cache.page_tables[table]
        pages = page_table[self.token_rows, self.positions // PAGE_SIZE]
        slots = (self.positions % PAGE_SIZE).add(pages, alpha=PAGE_SIZE)
        self._by_table[table] = slots, self.kernels.attention(replace(self.layout, page_table=page_table))
        return self._by_table[table]
