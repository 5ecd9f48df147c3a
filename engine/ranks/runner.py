"""Runs step plans on one rank's device. On a GPU, launching a step never waits for the device."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stallwatch.engine.kernels.backend import Kernels
from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.models.decoder import Decoder
from stallwatch.engine.ranks.graphs import Capture, DecodeGraphs
from stallwatch.engine.scheduler.plan import LAST_SAMPLED, PAGE_SIZE, StepPlan, pages_for


@dataclass(frozen=True)
class PendingTokens:
    tokens: Tensor
    arrived: torch.cuda.Event | None

    def wait(self) -> list[int]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.tokens.tolist()


class Runner:
    """Keeps a row of device tables for each running request, and one more row for padding."""

    def __init__(self, model: Decoder, kernels: Kernels, max_num_seqs: int, max_len: int) -> None:
        self.model = model
        self.padding_row = max_num_seqs
        self._graphs: DecodeGraphs | None = None
        self._kernels = kernels
        with model.device:
            self._page_table = torch.zeros(max_num_seqs + 1, pages_for(max_len), dtype=torch.int64)
            self._last_tokens, self._seeds = torch.zeros(2, max_num_seqs + 1, dtype=torch.int64)
            self._temperatures, self._top_ps = torch.zeros(2, max_num_seqs + 1, dtype=torch.float32)
        self._page_shape = (PAGE_SIZE, len(model.shard.kv_heads), model.spec.head_dim)
        self.page_bytes = 2 * model.spec.num_layers * math.prod(self._page_shape) * model.dtype.itemsize
        self.allocate_cache(1)

    def allocate_cache(self, num_pages: int) -> None:
        shape = (self.model.spec.num_layers, 2, num_pages, *self._page_shape)
        if self.model.device.type == "cpu":  # zeros that take up memory only once they are written
            memory = mmap.mmap(-1, num_pages * self.page_bytes, flags=mmap.MAP_PRIVATE)
            cache = torch.frombuffer(memory, dtype=self.model.dtype).view(shape)
        else:
            cache = torch.zeros(shape, dtype=self.model.dtype, device=self.model.device)
        self._cache = [(layer[0], layer[1]) for layer in cache]

    def capture_graphs(self, sizes: list[int], capture: Capture, on_graph: Callable[[], None]) -> None:
        """Call this after `allocate_cache`: the graphs hold on to the cache's address."""
        padding = torch.tensor([0, self.padding_row, 0], device=self.model.device)
        self._graphs = DecodeGraphs(self._decode, capture, padding)
        for size in sorted(sizes, reverse=True):
            self._graphs.add(size)
            on_graph()

    def launch(self, plan: StepPlan, on_layer: Callable[[], None] = lambda: None) -> PendingTokens:
        self._update_tables(plan)
        num_sequences = len(plan.rows)
        decodes_only = len(plan.token_ids) == len(plan.sampled) == num_sequences
        if self._graphs and decodes_only and num_sequences <= self._graphs.max_size:
            padding = self._graphs.size_for(num_sequences) - num_sequences
            columns = (plan.token_ids, 0), (plan.rows, self.padding_row), (plan.starts, 0)
            inputs = self._to_host([column + [filler] * padding for column, filler in columns], torch.int64)
            tokens = self._graphs.replay(inputs)[:num_sequences]
        else:
            tokens = self._run_eagerly(plan, on_layer)
        if not tokens.is_cuda:
            return PendingTokens(tokens.clone(), None)
        on_host = tokens.to("cpu", non_blocking=True)
        return PendingTokens(on_host, torch.cuda.current_stream().record_event())

    def _decode(self, inputs: Tensor) -> Tensor:
        """A whole decode step that reads nothing from the host. inputs: [token ids, rows, positions]."""
        token_ids, rows, positions = inputs
        each = torch.arange(len(rows), device=rows.device)
        layout = BatchLayout(self._page_table, rows, each, positions, torch.ones_like(rows), len(rows), 1)
        return self._step(layout, token_ids, rows, positions, each, lambda: None)

    def _run_eagerly(self, plan: StepPlan, on_layer: Callable[[], None]) -> Tensor:
        offsets = [0, *itertools.accumulate(plan.counts)]
        last_of_sampled = [offsets[sequence + 1] - 1 for sequence in plan.sampled]
        rows, first_tokens, starts, counts, token_ids, sampled = self._upload(
            [plan.rows, offsets[:-1], plan.starts, plan.counts, plan.token_ids, last_of_sampled], torch.int64
        )
        owners = torch.repeat_interleave(counts, output_size=len(token_ids))
        positions = torch.arange(len(token_ids), device=rows.device) + (starts - first_tokens)[owners]
        layout = BatchLayout(
            self._page_table, rows, first_tokens, starts, counts, plan.counts.count(1), max(plan.counts)
        )
        return self._step(layout, token_ids, rows[owners], positions, sampled, on_layer)

    def _step(
        self,
        layout: BatchLayout,
        token_ids: Tensor,
        rows: Tensor,
        positions: Tensor,
        sampled: Tensor,
        on_layer: Callable[[], None],
    ) -> Tensor:
        """token_ids, rows, positions: [tokens]. sampled: the tokens whose successor is wanted."""
        token_ids = torch.where(token_ids == LAST_SAMPLED, self._last_tokens[rows], token_ids)
        slots = self._page_table[rows, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        attention = self._kernels.attention(layout)

        def attend(layer: int, queries: Tensor, new_keys: Tensor, new_values: Tensor) -> Tensor:
            on_layer()
            keys, values = self._cache[layer]
            keys.flatten(0, 1).index_copy_(0, slots, new_keys)
            values.flatten(0, 1).index_copy_(0, slots, new_values)
            return attention(queries, keys, values, self.model.spec.windows[layer])

        hidden = self.model.forward(token_ids, positions, attend)
        if len(sampled) == 0:
            return sampled
        rows = rows[sampled]
        settings = self._temperatures[rows], self._top_ps[rows], self._seeds[rows]
        tokens = self._kernels.sample(self.model.logits(hidden[sampled]), *settings, positions[sampled])
        self._last_tokens.index_copy_(0, rows, tokens)
        return tokens

    def _update_tables(self, plan: StepPlan) -> None:
        if plan.new_pages:
            rows, places, pages = self._upload(list(zip(*plan.new_pages, strict=True)), torch.int64)
            self._page_table[rows, places] = pages
        if plan.new_rows:
            new_rows, settings = zip(*plan.new_rows, strict=True)
            rows, seeds = self._upload([new_rows, [each.seed for each in settings]], torch.int64)
            self._seeds[rows] = seeds
            self._temperatures[rows], self._top_ps[rows] = self._upload(
                [[each.temperature for each in settings], [each.top_p for each in settings]], torch.float32
            )

    def _upload(self, columns: Sequence[Sequence[float]], dtype: torch.dtype) -> Sequence[Tensor]:
        """Several lists in one copy."""
        flat = self._to_host(list(itertools.chain.from_iterable(columns)), dtype)
        return flat.to(self.model.device, non_blocking=True).split_with_sizes([len(column) for column in columns])

    def _to_host(self, values: Sequence[object], dtype: torch.dtype) -> Tensor:
        # torch's pinned allocator reuses a buffer only after the copies that read it have finished.
        return torch.tensor(values, dtype=dtype, pin_memory=self.model.device.type == "cuda")
