"""Runs step plans on one rank's device. On a GPU, launching a step never waits for the device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stallwatch.engine.kernels.backend import Kernels
from stallwatch.engine.kernels.delta_net import Chunk
from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.models.causal_model import CausalModel
from stallwatch.engine.scheduler.plan import LAST_SAMPLED, StepPlan
from stallwatch.engine.worker.adapter_rows import AdapterRows
from stallwatch.engine.worker.cache import Cache
from stallwatch.engine.worker.cpu_graphs import CpuGraphs
from stallwatch.engine.worker.cuda_graphs import Capture, StepGraph, decode_shapes, mixed_shapes
from stallwatch.engine.worker.draft_states import DraftStates
from stallwatch.engine.worker.image_steps import GridPositions, step_images
from stallwatch.engine.worker.results import PendingResult, score_prompts
from stallwatch.engine.worker.sampler import Sampler
from stallwatch.engine.worker.step_context import StepContext
from stallwatch.engine.worker.step_inputs import Columns, StepShape, decode_columns, mixed_columns
from stallwatch.engine.worker.transfer import upload


class ModelRunner:
    """Keeps a row of device tables for each running request, and one more row for padding."""

    def __init__(
        self, model: CausalModel, kernels: Kernels, max_num_seqs: int, max_len: int, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.model, self.max_len = model, max_len
        self.returns_hidden_states = False
        """Set it before any graph is captured."""
        self.padding_row = max_num_seqs
        num_rows, device = max_num_seqs + 1, model.device
        self.cache = Cache(model.cache_specs, num_rows, max_len, model.dtype, kv_dtype or model.dtype, device)
        self._kernels = kernels
        self._sampler = Sampler(kernels, num_rows, model.spec.vocab_size, device)
        self._is_long = torch.zeros(num_rows, dtype=torch.bool, device=device) if model.spec.rope_switch_len else None
        self._adapters = AdapterRows(model.lora, num_rows, device) if model.lora else None
        axes = model.spec.vision.rope_axes if model.spec.vision else ()
        self._grid_positions = GridPositions(axes, num_rows, device) if axes else None
        self._graphs: dict[StepShape, StepGraph] = {}  # decodes alone first, then by size
        self._cpu_graphs: CpuGraphs | None = None

    def graph_shapes(self, token_budget: int, most_verified: int = 0) -> list[StepShape]:
        """`most_verified`: the tokens of the largest step with drafts."""
        max_num_seqs, records_chunks = self.cache.size.max_num_seqs, self._kernels.records_chunks
        decodes = decode_shapes(max_num_seqs if self.cache.states else max(max_num_seqs, most_verified))
        return decodes + (mixed_shapes(max_num_seqs, token_budget) if records_chunks else [])

    def capture_graphs(self, shapes: list[StepShape], capture: Capture, on_graph: Callable[[], None]) -> None:
        """Call this after `cache.allocate`: the graphs hold on to the cache's address."""
        device, most_sampled = self.model.device, max(shape.num_sampled for shape in shapes)
        # All graphs leave their logits here. As their results, each one's would take memory of their own.
        self._logits = torch.empty(most_sampled, self.model.spec.vocab_size, dtype=self.model.dtype, device=device)
        most_tokens = max(shape.num_tokens for shape in shapes) if self.returns_hidden_states else 0
        self._hidden = self._logits.new_empty(most_tokens, self.model.spec.hidden_size)
        graphs = {}
        for shape in sorted(shapes, reverse=True):  # the others then fit into the largest one's memory
            step = functools.partial(self._recordable_step, shape)
            graphs[shape] = StepGraph(step, self._columns(StepPlan(), shape), capture, device)
            on_graph()
        self._graphs = dict(sorted(graphs.items(), key=lambda item: (item[0].num_chunks, item[0])))

    def use_cpu_graphs(self) -> None:
        """Call this after `cache.allocate` too."""
        self._cpu_graphs = CpuGraphs(self._forward_decodes)

    def launch(self, plan: StepPlan, on_layer: Callable[[], None] = lambda: None) -> PendingResult:
        self._update_tables(plan)
        if self._adapters:
            self._adapters.update(plan, on_layer)
        if plan.has_images or (plan.drafts and self.cache.states):
            return self._run_eagerly(plan, on_layer)
        decodes_only = len(plan.token_ids) == len(plan.rows) == len(plan.sampled) and not plan.scorings
        if decodes_only and self._cpu_graphs and self._cpu_graphs.serves(len(plan.rows)):
            hidden = self._cpu_graphs.run([plan.token_ids, plan.rows, plan.starts], on_layer)
            return PendingResult(*self._sampler.choose(plan, self.model.logits(hidden)), (), self._kept(plan, hidden))
        if not (shape := self._graph_for(plan)):
            return self._run_eagerly(plan, on_layer)
        tokens = self._graphs[shape].replay(self._columns(plan, shape))
        tokens, scores = self._sampler.finish(plan, self._logits, tokens[: len(plan.sampled)])
        return PendingResult(tokens, scores, (), self._kept(plan, self._hidden))

    def states(self, plan: StepPlan, on_layer: Callable[[], None]) -> Tensor:
        """Run a step without sampling, and return the last layer's output for each of its tokens."""
        self._update_tables(plan)
        shape = StepShape.of(plan)
        columns = mixed_columns(plan, [], shape, self.padding_row)
        *inputs, _, _, _ = upload(columns, torch.int64, self.model.device)
        return self._forward_mixed(inputs, shape.num_decodes, max(plan.counts), self._chunks_of(plan), on_layer)

    def _kept(self, plan: StepPlan, hidden: Tensor) -> Tensor | None:
        """A copy, because the next replay overwrites a graph's own."""
        return hidden[: len(plan.token_ids)].clone() if self.returns_hidden_states else None

    def _update_tables(self, plan: StepPlan) -> None:
        self._sampler.update(plan)
        self.cache.update(plan)
        if self._grid_positions:
            self._grid_positions.update(plan)
        if self._is_long is not None and (new_rows := [row for row, _ in plan.new_rows]):
            columns = new_rows, [row in plan.long_rows for row in new_rows]
            rows, is_long = upload(columns, torch.int64, self.model.device)
            self._is_long[rows] = is_long.bool()

    def _graph_for(self, plan: StepPlan) -> StepShape | None:
        if plan.scorings or not self._graphs:
            return None
        needed = StepShape.of(plan)
        decodes_only = needed.num_tokens == needed.num_sampled
        return next(
            (shape for shape in self._graphs if shape.holds(needed) and (shape.num_chunks or decodes_only)), None
        )

    def _columns(self, plan: StepPlan, shape: StepShape) -> Columns:
        sampled_rows = self._sampler.rows_to_sample(plan)
        if shape.num_chunks:
            return mixed_columns(plan, sampled_rows, shape, self.padding_row)
        return decode_columns(plan, sampled_rows, shape.num_tokens, self.padding_row)

    def _recordable_step(self, shape: StepShape, columns: Sequence[Tensor]) -> Tensor:
        """From the inputs to the sampled tokens, reading nothing on the host."""
        if shape.num_chunks:
            *inputs, last_tokens, sampled_rows, positions = columns
            hidden = self._forward_mixed(inputs, shape.num_decodes, shape.num_tokens)
            logits = self.model.logits(hidden[last_tokens])
        else:
            token_ids, rows, positions, sampled_rows = columns
            hidden = self._forward_decodes(token_ids, rows, positions)
            logits = self.model.logits(hidden)
        if self.returns_hidden_states:
            self._hidden[: len(hidden)].copy_(hidden)
        self._logits[: len(logits)].copy_(logits)
        return self._sampler.sample(logits, sampled_rows, positions)

    def _run_eagerly(self, plan: StepPlan, on_layer: Callable[[], None]) -> PendingResult:
        shape = StepShape.of(plan)
        columns = mixed_columns(plan, self._sampler.rows_to_sample(plan), shape, self.padding_row)
        *inputs, last_tokens, sampled_rows, positions = upload(columns, torch.int64, self.model.device)
        draft_states = DraftStates(plan, self.model.device) if plan.drafts and self.cache.states else None
        chunks = self._chunks_of(plan)
        hidden = self._forward_mixed(inputs, shape.num_decodes, max(plan.counts), chunks, on_layer, plan, draft_states)
        prompt_scores = score_prompts(
            self._kernels.score, plan.scorings, lambda span: self.model.logits(hidden[span]), on_layer
        )
        if not plan.sampled:
            return PendingResult(last_tokens, None, prompt_scores, self._kept(plan, hidden))
        logits = self.model.logits(hidden[last_tokens])
        tokens, scores = self._sampler.finish(plan, logits, self._sampler.sample(logits, sampled_rows, positions))
        if draft_states:
            draft_states.commit(tokens.tolist())
        return PendingResult(tokens, scores, prompt_scores, self._kept(plan, hidden))

    def _chunks_of(self, plan: StepPlan) -> list[Chunk]:
        sequences = zip(itertools.accumulate(plan.counts), plan.counts, plan.starts, plan.rows, strict=True)
        padding_slot = self.cache.size.max_num_seqs
        return [
            Chunk(end - count, count, start, min(row, padding_slot))
            for end, count, start, row in sequences
            if count > 1
        ]

    def _forward_decodes(
        self, token_ids: Tensor, rows: Tensor, positions: Tensor, on_layer: Callable[[], None] = lambda: None
    ) -> Tensor:
        offsets = torch.arange(len(rows), device=rows.device)
        return self._forward_mixed(
            [token_ids, rows, positions, rows, offsets, positions, torch.ones_like(rows)], len(rows), 1, (), on_layer
        )

    def _forward_mixed(
        self,
        inputs: Sequence[Tensor],
        num_decodes: int,
        max_count: int,
        chunks: Sequence[Chunk] = (),
        on_layer: Callable[[], None] = lambda: None,
        plan: StepPlan | None = None,
        draft_states: DraftStates | None = None,
    ) -> Tensor:
        """`inputs`: the columns by token and by sequence. A step that is recorded has no `plan`."""
        token_ids, token_rows, positions, rows, offsets, starts, counts = inputs
        token_ids = torch.where(token_ids == LAST_SAMPLED, self._sampler.last_tokens[token_rows], token_ids)
        layout = BatchLayout(self.cache.page_tables[0], rows, offsets, starts, counts, num_decodes, max_count)
        is_long = None if self._is_long is None else self._is_long[token_rows]
        if self._adapters:
            self._adapters.begin_pass(token_rows)
        context = StepContext(self.cache, self._kernels, layout, token_rows, positions, is_long, chunks, on_layer)
        context.images = step_images(plan, self.model) if plan else None
        context.draft_states = draft_states
        if self._grid_positions:
            context.grid_positions = self._grid_positions.of(positions, token_rows, plan)
        return self.model.forward(token_ids, context)
