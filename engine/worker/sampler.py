"""Turns logits into tokens by each row's settings. Every rank does the same, and only drafts make it wait.

One kernel serves temperature, top-p, top-k, min-p and penalties, and can be part of a CUDA graph. The few sequences
whose logits are edited first, or reported, are dealt with afterwards, from the same logits. So are draft tokens whose
sampling depends on the tokens before them.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from stallwatch.engine.kernels.backend import Kernels
from stallwatch.engine.kernels.sampling_state import SamplingState, Settings
from stallwatch.engine.scheduler.plan import History, LogitsParams, Sampling, StepPlan
from stallwatch.engine.worker.logits_processor import LogitsProcessor
from stallwatch.engine.worker.results import SampledScores, Scores
from stallwatch.engine.worker.transfer import upload


class Sampler:
    """The last row is for padding."""

    def __init__(self, kernels: Kernels, num_rows: int, vocab_size: int, device: torch.device) -> None:
        self._kernels = kernels
        self._device = device
        self._padding_row = num_rows - 1
        self._state = SamplingState.allocate(num_rows, vocab_size, device)
        self.last_tokens = self._state.last_tokens
        self._logits_processor = LogitsProcessor(device)
        self._num_logprobs: dict[int, int] = {}
        self._rows_with_history: set[int] = set()

    def update(self, plan: StepPlan) -> None:
        for row in plan.freed_rows:
            self._num_logprobs.pop(row, None)
            self._rows_with_history.discard(row)
        self._logits_processor.update(plan)
        if plan.new_rows:
            new_rows, samplings = zip(*plan.new_rows, strict=True)
            rows, seeds = upload([new_rows, [each.seed for each in samplings]], torch.int64, self._device)
            (settings,) = upload([[x for each in samplings for x in _settings_of(each)]], torch.float32, self._device)
            self._state.seeds[rows], self._state.settings[rows] = seeds, settings.view(len(rows), -1)
            self._num_logprobs |= {
                row: each.num_logprobs for row, each in plan.new_rows if each.num_logprobs is not None
            }
        for history in plan.histories:
            self._count(history)
            self._rows_with_history.add(history.row)

    def rows_to_sample(self, plan: StepPlan) -> list[int]:
        """For `sample`. A sequence that is left to `finish` passes for padding there."""
        rows = [plan.rows[sequence] for sequence in plan.sampled]
        for index in itertools.chain(self._logits_processor.edited(plan), *self._in_turn(plan)):
            rows[index] = self._padding_row
        return rows

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """logits: [sampled, vocabulary]; rows, positions: [sampled]. A CUDA graph can record this."""
        return self._kernels.sample(logits, self._state, rows, positions)

    def finish(self, plan: StepPlan, logits: Tensor, tokens: Tensor) -> tuple[Tensor, SampledScores | None]:
        """Takes what `sample` got and gave."""
        turns = self._in_turn(plan)
        later = set(itertools.chain(*turns))
        if edited := [index for index in self._logits_processor.edited(plan) if index not in later]:
            self._sample_again(plan, logits, tokens, edited)
        # Sampling adds to a row's history, so it stops at the first rejection. A step with drafts is awaited anyway.
        rejected_rows: set[int] = set()
        for turn in turns:
            sampled_ids = tokens.tolist()
            rejected_rows |= {plan.rows[index] for index in turn if sampled_ids[index - 1] != plan.token_ids[index]}
            if not (accepted := [index for index in turn if plan.rows[index] not in rejected_rows]):
                break
            self._sample_again(plan, logits, tokens, sorted(accepted, key=lambda index: index not in plan.masks))
        counts = {
            index: self._num_logprobs[plan.rows[sequence]]
            for index, sequence in enumerate(plan.sampled if self._num_logprobs else ())
            if plan.rows[sequence] in self._num_logprobs
        }
        if not counts:
            return tokens, None
        (indices,) = upload([list(counts)], torch.int64, self._device)
        scores = Scores(self._kernels.score, logits[indices], tokens[indices], list(counts.values()))
        return tokens, (list(counts), scores)

    def choose(self, plan: StepPlan, logits: Tensor) -> tuple[Tensor, SampledScores | None]:
        """`sample` and `finish` in one."""
        columns = self.rows_to_sample(plan), [plan.last_position(sequence) for sequence in plan.sampled]
        return self.finish(plan, logits, self.sample(logits, *upload(columns, torch.int64, self._device)))

    def _in_turn(self, plan: StepPlan) -> list[list[int]]:
        """The draft tokens of rows with penalties or bad words: the first of each row, then the second, and so on."""
        drafts = {first: count for first, count in plan.drafts.items() if plan.rows[first] in self._rows_with_history}
        return [
            [first + turn for first, count in drafts.items() if turn <= count]
            for turn in range(1, max(drafts.values(), default=0) + 1)
        ]

    def _sample_again(self, plan: StepPlan, logits: Tensor, tokens: Tensor, chosen: list[int]) -> None:
        """Edit the logits at these indices into `plan.sampled`, and replace their tokens."""
        sequences = [plan.sampled[index] for index in chosen]
        columns = chosen, [plan.rows[i] for i in sequences], [plan.last_position(i) for i in sequences]
        indices, rows, positions = upload(columns, torch.int64, self._device)
        own_logits = logits[indices].float()
        self._logits_processor.apply(own_logits, plan, chosen)
        tokens[indices] = self.sample(own_logits, rows, positions)
        self._logits_processor.follow(tokens, plan, chosen)

    def _count(self, history: History) -> None:
        prompt, generated = upload([history.prompt, history.generated], torch.int64, self._device)
        occurrences = self._state.occurrences[history.row].zero_().index_fill_(0, prompt, 1)
        occurrences.index_add_(0, generated, torch.full_like(generated, 2, dtype=occurrences.dtype))


def _settings_of(sampling: Sampling) -> Settings:
    params = sampling.logits_params or LogitsParams()
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    return Settings(sampling.temperature, sampling.top_p, params.top_k, params.min_p, *penalties)
