"""Runs step plans on one rank's device. On a GPU, launching a step never waits for the device."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from stallwatch.engine.kernels.backend import Kernels
from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.models.decoder import Decoder
from stallwatch.engine.scheduler.plan import LAST_SAMPLED, PAGE_SIZE, StepPlan, pages_for
from stallwatch.engine.worker.cuda_graphs import Capture, DecodeGraphs
from stallwatch.engine.worker.results import PendingResult, score_prompts
from stallwatch.engine.worker.sampler import Sampler
from stallwatch.engine.worker.transfer import staged, upload


class ModelRunner:
    """Keeps a row of device tables for each running request, and one more row for padding."""

    def __init__(self, model: Decoder, kernels: Kernels, max_num_seqs: int, max_len: int) -> None:
        self.model = model
        self.padding_row = max_num_seqs
        self._graphs: DecodeGraphs | None = None
        self._kernels = kernels
        self._sampler = Sampler(kernels.sample, max_num_seqs + 1, model.spec.vocab_size, model.device)
        self._page_table = torch.zeros(max_num_seqs + 1, pages_for(max_len), dtype=torch.int64, device=model.device)
        self._page_shape = (PAGE_SIZE, len(model.shard.kv_heads), model.spec.head_dim)
        self.page_bytes = 2 * model.spec.num_layers * math.prod(self._page_shape) * model.dtype.itemsize
        self.allocate_cache(1)

    def allocate_cache(self, num_pages: int) -> None:
        shape = (self.model.spec.num_layers, 2, num_pages, *self._page_shape)
        if self.model.device.type == "cpu":  # zeros that take up memory only once they are written
            memory = mmap.mmap(-1, num_pages * self.page_bytes, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # in a virtual machine, each small page's first touch is slow
                memory.madvise(mmap.MADV_HUGEPAGE)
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

    def launch(self, plan: StepPlan, on_layer: Callable[[], None] = lambda: None) -> PendingResult:
        self._sampler.update(plan)
        if plan.new_pages:
            rows, indices, pages = upload(list(zip(*plan.new_pages, strict=True)), torch.int64, self.model.device)
            self._page_table[rows, indices] = pages
        decodes_only = len(plan.token_ids) == len(plan.sampled) == len(plan.rows)
        if self._graphs and decodes_only and len(plan.rows) <= self._graphs.max_size:
            return self._replay(self._graphs, plan)
        return self._run_eagerly(plan, on_layer)

    def _replay(self, graphs: DecodeGraphs, plan: StepPlan) -> PendingResult:
        count = len(plan.rows)
        padding = graphs.size_for(count) - count
        columns = (plan.token_ids, 0), (plan.rows, self.padding_row), (plan.starts, 0)
        inputs = staged([column + [filler] * padding for column, filler in columns], torch.int64, self.model.device)
        tokens, hidden = graphs.replay(inputs)
        if self._sampler.is_basic(plan):
            return PendingResult(tokens[:count])
        # The graph's sampler knows only temperature and top-p. Keeping its logits would cost every step memory.
        rows, positions = upload([plan.rows, plan.starts], torch.int64, self.model.device)
        return PendingResult(*self._sampler.choose(plan, self.model.logits(hidden[:count]), rows, positions))

    def _decode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """A whole decode step that reads nothing from the host. inputs: [token ids, rows, positions]."""
        token_ids, rows, positions = inputs
        each = torch.arange(len(rows), device=rows.device)
        layout = BatchLayout(self._page_table, rows, each, positions, torch.ones_like(rows), len(rows), 1)
        hidden = self._forward(layout, token_ids, rows, positions, lambda: None)
        return self._sampler.choose_basic(self.model.logits(hidden), rows, positions), hidden

    def _run_eagerly(self, plan: StepPlan, on_layer: Callable[[], None]) -> PendingResult:
        offsets = [0, *itertools.accumulate(plan.counts)]
        last_of_sampled = [offsets[sequence + 1] - 1 for sequence in plan.sampled]
        columns = [plan.rows, offsets[:-1], plan.starts, plan.counts, plan.token_ids, last_of_sampled]
        rows, first_tokens, starts, counts, token_ids, sampled = upload(columns, torch.int64, self.model.device)
        owners = torch.repeat_interleave(counts, output_size=len(token_ids))
        positions = torch.arange(len(token_ids), device=rows.device) + (starts - first_tokens)[owners]
        layout = BatchLayout(
            self._page_table, rows, first_tokens, starts, counts, plan.counts.count(1), max(plan.counts)
        )
        rows = rows[owners]
        hidden = self._forward(layout, token_ids, rows, positions, on_layer)
        prompt_scores = score_prompts(plan.scorings, lambda span: self.model.logits(hidden[span]), on_layer)
        if not plan.sampled:
            return PendingResult(sampled, None, prompt_scores)
        chosen = self._sampler.choose(plan, self.model.logits(hidden[sampled]), rows[sampled], positions[sampled])
        return PendingResult(*chosen, prompt_scores)

    def _forward(
        self, layout: BatchLayout, token_ids: Tensor, rows: Tensor, positions: Tensor, on_layer: Callable[[], None]
    ) -> Tensor:
        """token_ids, rows, positions: [tokens]."""
        token_ids = torch.where(token_ids == LAST_SAMPLED, self._sampler.last_tokens[rows], token_ids)
        slots = self._page_table[rows, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        attention = self._kernels.attention(layout)
        store, windows = self._kernels.fused.rotate_and_store, self.model.spec.windows

        def attend(layer: int, heads: Tensor, rotation: Tensor | None, sinks: Tensor | None) -> Tensor:
            on_layer()
            keys, values = self._cache[layer]
            return attention(store(heads, rotation, slots, keys, values), keys, values, windows[layer])

        return self.model.forward(token_ids, SimpleNamespace(positions=positions, is_long=None, attend=attend))
