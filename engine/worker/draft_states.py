"""Recurrent states in a step with drafts. A state can't be rewound, so it takes in only the accepted tokens."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stallwatch.engine.kernels.delta_net import Chunk, Recurrence, RecurrentBatch
from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.scheduler.plan import StepPlan
from stallwatch.engine.worker.transfer import upload


class DraftStates:
    """The forward pass runs each layer's kernel on a passing copy of its states, and `commit` runs it on the real ones.

    That repeats no matrix product, and needs no memory for a state after each draft token.
    """

    def __init__(self, plan: StepPlan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        rows = plan.rows
        self._firsts = [index for index, row in enumerate(rows) if index == 0 or row != rows[index - 1]]
        self._slots = [rows[first] for first in self._firsts]
        (self._copied_slots,) = upload([self._slots], torch.int64, device)
        num_drafted = [plan.drafts.get(first, 0) for first in self._firsts]
        self._whole_drafts = self._batch(num_drafted, range(len(self._slots)))
        self._layers: list[tuple[Recurrence, Tensor, Tensor]] = []

    def run_on_copies(self, recurrence: Recurrence, conv: Tensor, state: Tensor) -> Tensor:
        self._layers.append((recurrence, conv, state))
        return recurrence(self._whole_drafts, conv[self._copied_slots], state[self._copied_slots])

    def commit(self, sampled_ids: Sequence[int]) -> None:
        accepted = self._batch([self._plan.count_accepted(first, sampled_ids) for first in self._firsts], self._slots)
        for recurrence, conv, state in self._layers:
            recurrence(accepted, conv, state)

    def _batch(self, num_draft_tokens: Sequence[int], slots: Sequence[int]) -> RecurrentBatch:
        """Each request is one chunk: its decode, and so many tokens of its draft."""
        chunks = [
            Chunk(first, 1 + count, self._plan.starts[first], slot)
            for first, count, slot in zip(self._firsts, num_draft_tokens, slots, strict=True)
        ]
        offsets, counts, starts, rows = upload(list(zip(*chunks, strict=True)), torch.int64, self._device)
        no_pages = rows.new_empty((0, 0))
        layout = BatchLayout(no_pages, rows, offsets, starts, counts, 0, 1 + max(num_draft_tokens))
        return RecurrentBatch(layout, rows, chunks, by_token=True)
