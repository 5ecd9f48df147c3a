"""Turns logits into tokens by each row's settings. Every rank does the same, and none waits for its device."""

from __future__ import annotations

import torch
from torch import Tensor

from stallwatch.engine.kernels.backend import Sample
from stallwatch.engine.scheduler.plan import StepPlan
from stallwatch.engine.worker.logits_processor import LogitsProcessor, apply_masks
from stallwatch.engine.worker.results import SampledScores, Scores
from stallwatch.engine.worker.transfer import upload


class Sampler:
    def __init__(self, sample: Sample, num_rows: int, vocab_size: int, device: torch.device) -> None:
        self._sample = sample
        self._device = device
        self.last_tokens, self._seeds = torch.zeros(2, num_rows, dtype=torch.int64, device=device)
        self._temperatures, self._top_ps = torch.zeros(2, num_rows, dtype=torch.float32, device=device)
        self._logits_processor = LogitsProcessor(vocab_size, device)
        self._num_logprobs: dict[int, int] = {}

    def update(self, plan: StepPlan) -> None:
        for row in plan.freed_rows:
            self._num_logprobs.pop(row, None)
        self._logits_processor.update(plan)
        if plan.new_rows:
            new_rows, settings = zip(*plan.new_rows, strict=True)
            rows, seeds = upload([new_rows, [each.seed for each in settings]], torch.int64, self._device)
            self._seeds[rows] = seeds
            self._temperatures[rows], self._top_ps[rows] = upload(
                [[each.temperature for each in settings], [each.top_p for each in settings]],
                torch.float32,
                self._device,
            )
            self._num_logprobs |= {
                row: each.num_logprobs for row, each in plan.new_rows if each.num_logprobs is not None
            }

    def is_basic(self, plan: StepPlan) -> bool:
        """Whether temperature and top-p are all that the step's requests ask for."""
        special_rows = self._logits_processor.rows | self._num_logprobs.keys()
        return not plan.masks and special_rows.isdisjoint(plan.rows)

    def choose_basic(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """logits: [sampled, vocabulary]; rows, positions: [sampled]. A CUDA graph can record this."""
        tokens = self._sample(logits, self._temperatures[rows], self._top_ps[rows], self._seeds[rows], positions)
        self.last_tokens.index_copy_(0, rows, tokens)
        return tokens

    def choose(
        self, plan: StepPlan, logits: Tensor, rows: Tensor, positions: Tensor
    ) -> tuple[Tensor, SampledScores | None]:
        if self.is_basic(plan):
            return self.choose_basic(logits, rows, positions), None
        processed = logits.to(torch.float32, copy=True)
        apply_masks(processed, plan.masks)
        self._logits_processor.apply(processed, plan, self._temperatures[rows])
        tokens = self.choose_basic(processed, rows, positions)
        self._logits_processor.count(plan, tokens)
        counts = {
            index: self._num_logprobs[plan.rows[sequence]]
            for index, sequence in enumerate(plan.sampled)
            if plan.rows[sequence] in self._num_logprobs
        }
        if not counts:
            return tokens, None
        (indices,) = upload([list(counts)], torch.int64, self._device)
        return tokens, (list(counts), Scores(logits[indices], tokens[indices], list(counts.values())))
