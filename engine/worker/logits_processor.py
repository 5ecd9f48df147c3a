"""Edits that a few sequences' logits get before sampling, in this order: grammar masks, biases, bans."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from stallwatch.engine.scheduler.plan import StepPlan
from stallwatch.engine.worker.transfer import upload


@dataclass(frozen=True)
class _Row:
    biased: Tensor
    biases: Tensor
    banned_early: Tensor
    min_length: int


class LogitsProcessor:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rows: dict[int, _Row] = {}

    def update(self, plan: StepPlan) -> None:
        for row in plan.freed_rows:
            self._rows.pop(row, None)
        for row, sampling in plan.new_rows:
            if (params := sampling.logits_params) and (params.logit_bias or params.min_length):
                biased, banned = upload([list(params.logit_bias), params.banned_early], torch.int64, self._device)
                (biases,) = upload([list(params.logit_bias.values())], torch.float32, self._device)
                self._rows[row] = _Row(biased, biases, banned, params.min_length)

    def edited(self, plan: StepPlan) -> list[int]:
        """Indices into `plan.sampled`, those with a mask first."""
        others = (
            index
            for index, sequence in enumerate(plan.sampled if self._rows else ())
            if (row := self._rows.get(plan.rows[sequence]))
            and (len(row.biased) or plan.last_position(sequence) + 1 < row.min_length)
        )
        return list(dict.fromkeys([*plan.masks, *others]))

    def apply(self, logits: Tensor, plan: StepPlan, edited: list[int]) -> None:
        """In place. logits: [edited, vocabulary] in float32."""
        if plan.masks:
            _apply_masks(logits[: len(plan.masks)], list(plan.masks.values()))
        for own_logits, index in zip(logits, edited, strict=True):
            sequence = plan.sampled[index]
            if row := self._rows.get(plan.rows[sequence]):
                own_logits.index_add_(0, row.biased, row.biases)
                if plan.last_position(sequence) + 1 < row.min_length:
                    own_logits.index_fill_(0, row.banned_early, -torch.inf)


def _apply_masks(logits: Tensor, masks: list[bytes]) -> None:
    """A mask has a bit for each token, the lowest bit first. Tokens beyond it are ruled out."""
    device, size = logits.device, -(-logits.shape[1] // 8)
    joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks)
    packed = torch.frombuffer(joined, dtype=torch.uint8).view(len(masks), size, 1)
    bits = packed.to(device, non_blocking=True) >> torch.arange(8, dtype=torch.uint8, device=device)
    logits.masked_fill_((bits & 1).flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
