"""Drafts with a small model, or with the served model's MTP layer. Both are a `Drafter`."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from stallwatch.engine.scheduler.plan import StepPlan, StepResult
from stallwatch.engine.scheduler.request import Request
from stallwatch.engine.worker.draft_runner import DraftRunner

_USUAL_RATE = 0.7
_WEIGHT_OF_USUAL_RATE = 4  # in tokens
_FADE = 0.99  # for each draft
_FADE_WITHOUT_DRAFTS = 0.998  # for each step, so that a model that was of no use gets another try
_MAX_LAG = 64  # tokens


class ModelDrafter:
    def __init__(self, runner: DraftRunner, pass_cost: float, max_decodes: int) -> None:
        """`max_decodes`: the tokens of the largest pass that has a graph."""
        self.pass_cost = pass_cost
        self._runner, self._max_decodes = runner, max_decodes
        self._hits = self._tries = 0.0

    def observe(self, plan: StepPlan, result: StepResult, running: Collection[Request]) -> None:
        """Learn from the step's drafts, and follow its prefills, so that no long one is left for the first draft."""
        for first, num_drafted in plan.drafts.items():
            num_accepted = plan.count_accepted(first, result.token_ids)
            self._hits = self._hits * _FADE + num_accepted
            self._tries = self._tries * _FADE + min(num_accepted + 1, num_drafted)
        if not plan.drafts:
            self._hits, self._tries = self._hits * _FADE_WITHOUT_DRAFTS, self._tries * _FADE_WITHOUT_DRAFTS
        ends = {row: plan.last_position(sequence) + 1 for sequence, row in enumerate(plan.rows)}
        for request in running:
            end = min(ends.get(request.row, 0), len(request.token_ids) - 1)
            if end and self._runner.reserve(request, end) and end - self._runner.num_computed(request) > _MAX_LAG:
                self._prefill(request, end)

    def acceptance_rates(self, request: Request) -> Iterable[float]:
        hits = self._hits + _USUAL_RATE * _WEIGHT_OF_USUAL_RATE
        return itertools.repeat(hits / (self._tries + _WEIGHT_OF_USUAL_RATE))

    def propose(self, lengths: Mapping[Request, int]) -> dict[Request, list[int]]:
        """The first pass takes in the tokens that each request has gained. Each later one takes a draft token."""
        runner = self._runner
        drafts: dict[Request, list[int]] = {
            request: []
            for request, length in lengths.items()
            if runner.reserve(request, len(request.token_ids) + length - 1)
        }
        inputs = {}
        for request in drafts:
            if len(request.token_ids) - runner.num_computed(request) > self._max_decodes // len(drafts):
                self._prefill(request, len(request.token_ids) - 1)
            inputs[request] = runner.num_computed(request), request.token_ids[runner.num_computed(request) :]
        self._before_own_tokens(
            {request: range(start, len(request.token_ids)) for request, (start, _) in inputs.items()}
        )
        while inputs:
            result = runner.decode(inputs)
            ends = itertools.accumulate(len(token_ids) for _, token_ids in inputs.values())
            last_indices = {request: end - 1 for request, end in zip(inputs, ends, strict=True)}
            for request, index in last_indices.items():
                drafts[request].append(result.token_ids[index])
            inputs = {
                request: (len(request.token_ids) + len(drafts[request]) - 1, drafts[request][-1:])
                for request in inputs
                if len(drafts[request]) < lengths[request]
            }
            self._before_draft_tokens(result, [last_indices[request] for request in inputs])
        for request in drafts:
            runner.mark_computed(request, len(request.token_ids))
        return drafts

    def release(self, request: Request) -> None:
        self._runner.release(request)

    def _prefill(self, request: Request, end: int) -> None:
        for start in range(self._runner.num_computed(request), end, self._runner.token_budget):
            chunk = range(start, min(start + self._runner.token_budget, end))
            self._before_own_tokens({request: chunk})
            self._runner.prefill(request, chunk.stop)

    def _before_own_tokens(self, positions: Mapping[Request, range]) -> None:
        """Prepare a pass over the requests' tokens at these positions."""

    def _before_draft_tokens(self, previous: StepResult, indices: list[int]) -> None:
        """Prepare a pass over the tokens that the previous one sampled at these indices."""


class MtpDrafter(ModelDrafter):
    """With each token, the MTP layer reads the hidden state that predicted it.

    Zeros stand in for those that it never saw: before the first token, and from steps of too many requests.
    """

    def __init__(self, runner: DraftRunner, pass_cost: float, max_decodes: int, previous_hidden: Tensor) -> None:
        super().__init__(runner, pass_cost, max_decodes)
        self._previous_hidden = previous_hidden
        self._unread: dict[Request, list[tuple[int, Tensor]]] = {}
        """Hidden states from the oldest step on, each stretch with the position of the first token that it predicts."""

    def observe(self, plan: StepPlan, result: StepResult, running: Collection[Request]) -> None:
        by_row = {request.row: request for request in running}
        offset = 0
        for row, group in itertools.groupby(range(len(plan.rows)), plan.rows.__getitem__):
            sequences = list(group)  # several if there is a draft
            count = sum(plan.counts[sequence] for sequence in sequences)
            if request := by_row.get(row):
                stretch = plan.starts[sequences[0]] + 1, result.hidden_states[offset : offset + count]
                self._unread[request] = [*self._unread.get(request, [])[-_MAX_LAG:], stretch]
            offset += count
        super().observe(plan, result, running)

    def release(self, request: Request) -> None:
        super().release(request)
        self._unread.pop(request, None)

    def _before_own_tokens(self, positions: Mapping[Request, range]) -> None:
        sizes = [len(span) for span in positions.values()]
        targets = self._previous_hidden[: sum(sizes)].zero_().split_with_sizes(sizes)
        for (request, span), target in zip(positions.items(), targets, strict=True):
            unread = self._unread.get(request, [])
            for first, hidden in unread:  # in order, so those after a rejected token are overwritten
                if shared := range(max(first, span.start), min(first + len(hidden), span.stop)):
                    own = hidden[shared.start - first : shared.stop - first]
                    target[shared.start - span.start : shared.stop - span.start] = own
            self._unread[request] = [(first, hidden) for first, hidden in unread if first + len(hidden) > span.stop]

    def _before_draft_tokens(self, previous: StepResult, indices: list[int]) -> None:
        if indices:
            self._previous_hidden[: len(indices)] = torch.stack([previous.hidden_states[index] for index in indices])
