"""Changes logits before sampling, in this order: grammar masks, biases, bans, penalties, min-p, top-k."""

from __future__ import annotations

from collections.abc import KeysView
from dataclasses import dataclass

import torch
from torch import Tensor

from stallwatch.engine.scheduler.plan import LogitsParams, StepPlan
from stallwatch.engine.worker.transfer import upload


@dataclass
class _Row:
    logits_params: LogitsParams
    biased: Tensor
    biases: Tensor
    banned_early: Tensor
    # Only with penalties, each [vocabulary]. They are kept on the device, which knows the newest token first.
    in_prompt: Tensor | None = None
    times_generated: Tensor | None = None


class LogitsProcessor:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._rows: dict[int, _Row] = {}

    @property
    def rows(self) -> KeysView[int]:
        return self._rows.keys()

    def update(self, plan: StepPlan) -> None:
        for row in plan.freed_rows:
            self._rows.pop(row, None)
        for row, sampling in plan.new_rows:
            if logits_params := sampling.logits_params:
                biased, banned = upload(
                    [list(logits_params.logit_bias), logits_params.banned_early], torch.int64, self._device
                )
                (biases,) = upload([list(logits_params.logit_bias.values())], torch.float32, self._device)
                self._rows[row] = _Row(logits_params, biased, biases, banned)
        for history in plan.histories:
            prompt, generated = upload([history.prompt, history.generated], torch.int64, self._device)
            zeros = torch.zeros(self._vocab_size, device=self._device)
            state = self._rows[history.row]
            state.in_prompt = zeros.bool().index_fill_(0, prompt, True)
            state.times_generated = zeros.index_add_(0, generated, torch.ones_like(generated, dtype=zeros.dtype))

    def apply(self, logits: Tensor, plan: StepPlan, temperatures: Tensor) -> None:
        """In place. logits: [sampled, vocabulary] in float32; temperatures: [sampled]."""
        states = self._sampled(plan)
        for index, state in states.items():
            sequence = plan.sampled[index]
            if state.logits_params.logit_bias:
                logits[index].index_add_(0, state.biased, state.biases)
            if plan.starts[sequence] + plan.counts[sequence] < state.logits_params.min_length:
                logits[index].index_fill_(0, state.banned_early, -torch.inf)
        if penalised := {index: state for index, state in states.items() if state.logits_params.has_penalties}:
            (indices,) = upload([list(penalised)], torch.int64, self._device)
            logits[indices] = _penalise(logits[indices], list(penalised.values()))
        if cut := {
            index: s.logits_params for index, s in states.items() if s.logits_params.top_k or s.logits_params.min_p
        }:
            (indices,) = upload([list(cut)], torch.int64, self._device)
            logits[indices] = _truncate(logits[indices], list(cut.values()), temperatures[indices])

    def count(self, plan: StepPlan, tokens: Tensor) -> None:
        one = torch.ones(1, device=self._device)
        for index, state in self._sampled(plan).items():
            if state.times_generated is not None:
                state.times_generated.index_add_(0, tokens[index : index + 1], one)

    def _sampled(self, plan: StepPlan) -> dict[int, _Row]:
        """By index among the sampled rows."""
        rows = (plan.rows[sequence] for sequence in plan.sampled)
        return {index: self._rows[row] for index, row in enumerate(rows) if row in self._rows}


def apply_masks(logits: Tensor, masks: dict[int, bytes]) -> None:
    """In place. A mask has a bit for each token, the lowest bit first. Tokens beyond it are ruled out."""
    if masks:
        device = logits.device
        size = -(-logits.shape[1] // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
        packed = torch.frombuffer(joined, dtype=torch.uint8).view(len(masks), size, 1)
        bits = packed.to(device, non_blocking=True) >> torch.arange(8, dtype=torch.uint8, device=device)
        (indices,) = upload([list(masks)], torch.int64, device)
        logits[indices] = logits[indices].masked_fill_((bits & 1).flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _penalise(logits: Tensor, states: list[_Row]) -> Tensor:
    """The repetition penalty counts the prompt too. The other two count only what was generated."""
    times = torch.stack([each.times_generated for each in states if each.times_generated is not None])
    in_prompt = torch.stack([each.in_prompt for each in states if each.in_prompt is not None])
    settings = [
        (s.logits_params.repetition_penalty, s.logits_params.frequency_penalty, s.logits_params.presence_penalty)
        for s in states
    ]
    columns = upload(list(zip(*settings, strict=True)), torch.float32, logits.device)
    repetition, frequency, presence = (column[:, None] for column in columns)
    factor = torch.where(in_prompt | (times > 0), repetition, 1.0)
    return torch.where(logits > 0, logits / factor, logits * factor) - frequency * times - presence * (times > 0)


def _truncate(logits: Tensor, params: list[LogitsParams], temperatures: Tensor) -> Tensor:
    (top_ks,) = upload([[each.top_k for each in params]], torch.int64, logits.device)
    (min_ps,) = upload([[each.min_p for each in params]], torch.float32, logits.device)
    best = logits.topk(max(1, *(each.top_k for each in params))).values
    by_top_k = torch.where(top_ks > 0, best.gather(1, (top_ks - 1).clamp(min=0)[:, None])[:, 0], -torch.inf)
    by_min_p = torch.where(min_ps > 0, best[:, 0] + temperatures * min_ps.log(), -torch.inf)
    return logits.masked_fill_(logits < torch.maximum(by_top_k, by_min_p)[:, None], -torch.inf)
