"""Edits that a few sequences' logits get before sampling, in this order: grammar masks, biases, bans."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stallwatch.engine.scheduler.plan import LogitsParams, StepPlan
from stallwatch.engine.worker.transfer import upload

_NO_TOKEN = -1


class _BadWords:
    """Follows the reply's last tokens on the device, since the host learns each a step late."""

    def __init__(self, words: list[list[int]], generated: Sequence[int], device: torch.device) -> None:
        width = max(map(len, words))
        padded = [token for word in words for token in _last(word, width)]
        table, self._recent = upload([padded, _last(generated, width - 1)], torch.int64, device)
        self._prefixes, self._endings = table.view(-1, width)[:, :-1], table[width - 1 :: width]

    def ban(self, logits: Tensor) -> None:
        would_complete = ((self._prefixes == self._recent) | (self._prefixes == _NO_TOKEN)).all(1)
        logits.index_add_(0, self._endings, torch.where(would_complete, -torch.inf, 0.0))

    def follow(self, token: Tensor) -> None:
        self._recent = torch.cat([self._recent, token.view(1)])[1:]


def _last(tokens: Sequence[int], count: int) -> list[int]:
    return [*[_NO_TOKEN] * count, *tokens][len(tokens) :]


class _Row:
    def __init__(self, params: LogitsParams, generated: Sequence[int], device: torch.device) -> None:
        columns = [list(params.logit_bias), params.banned_early, params.allowed]
        self._biased, self._banned_early, self._allowed = upload(columns, torch.int64, device)
        (self._biases,) = upload([list(params.logit_bias.values())], torch.float32, device)
        self._min_length = params.min_length
        self._is_always_edited = bool(params.logit_bias or params.allowed or params.bad_words)
        self.bad_words = _BadWords(params.bad_words, generated, device) if params.bad_words else None

    def is_edited(self, length: int) -> bool:
        return self._is_always_edited or length < self._min_length

    def edit(self, logits: Tensor, length: int) -> None:
        logits.index_add_(0, self._biased, self._biases)
        if len(self._allowed):
            kept = logits[self._allowed]
            logits.fill_(-torch.inf).index_copy_(0, self._allowed, kept)
        if self.bad_words:
            self.bad_words.ban(logits)
        if length < self._min_length:
            logits.index_fill_(0, self._banned_early, -torch.inf)


class LogitsProcessor:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rows: dict[int, _Row] = {}

    def update(self, plan: StepPlan) -> None:
        for row in plan.freed_rows:
            self._rows.pop(row, None)
        for row, sampling in plan.new_rows:
            params = sampling.logits_params
            if params and (params.logit_bias or params.min_length or params.allowed or params.bad_words):
                generated = next((history.generated for history in plan.histories if history.row == row), [])
                self._rows[row] = _Row(params, generated, self._device)

    def edited(self, plan: StepPlan) -> list[int]:
        """Indices into `plan.sampled`, those with a mask first."""
        others = (
            index
            for index, sequence in enumerate(plan.sampled if self._rows else ())
            if (row := self._rows.get(plan.rows[sequence])) and row.is_edited(plan.last_position(sequence) + 1)
        )
        return list(dict.fromkeys([*plan.masks, *others]))

    def apply(self, logits: Tensor, plan: StepPlan, edited: list[int]) -> None:
        """In place. logits: [edited, vocabulary] in float32, those with a mask first."""
        if masks := [plan.masks[index] for index in edited if index in plan.masks]:
            _apply_masks(logits[: len(masks)], masks)
        for own_logits, index in zip(logits, edited, strict=True):
            sequence = plan.sampled[index]
            if row := self._rows.get(plan.rows[sequence]):
                row.edit(own_logits, plan.last_position(sequence) + 1)

    def follow(self, tokens: Tensor, plan: StepPlan, edited: list[int]) -> None:
        """tokens: [sampled]."""
        for index in edited:
            if (row := self._rows.get(plan.rows[plan.sampled[index]])) and row.bad_words:
                row.bad_words.follow(tokens[index])


def _apply_masks(logits: Tensor, masks: list[bytes]) -> None:
    """A mask has a bit for each token, the lowest bit first. Tokens beyond it are ruled out."""
    device, size = logits.device, -(-logits.shape[1] // 8)
    joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks)
    packed = torch.frombuffer(joined, dtype=torch.uint8).view(len(masks), size, 1)
    bits = packed.to(device, non_blocking=True) >> torch.arange(8, dtype=torch.uint8, device=device)
    logits.masked_fill_((bits & 1).flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
