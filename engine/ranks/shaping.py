"""Changes logits before sampling, in this order: grammar masks, biases, bans, penalties, min-p, top-k."""

from __future__ import annotations

from collections.abc import KeysView
from dataclasses import dataclass

import torch
from torch import Tensor

from stallwatch.engine.ranks.transfer import upload
from stallwatch.engine.scheduler.plan import Shaping, StepPlan


@dataclass
class _Row:
    shaping: Shaping
    biased: Tensor
    biases: Tensor
    banned_early: Tensor
    # Only with penalties, each [vocabulary]. They are kept on the device, which knows the newest token first.
    in_prompt: Tensor | None = None
    times_generated: Tensor | None = None


class Shaper:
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
            if shaping := sampling.shaping:
                biased, banned = upload([list(shaping.logit_bias), shaping.banned_early], torch.int64, self._device)
                (biases,) = upload([list(shaping.logit_bias.values())], torch.float32, self._device)
                self._rows[row] = _Row(shaping, biased, biases, banned)
        for history in plan.histories:
            prompt, generated = upload([history.prompt, history.generated], torch.int64, self._device)
            zeros = torch.zeros(self._vocab_size, device=self._device)
            state = self._rows[history.row]
            state.in_prompt = zeros.bool().index_fill_(0, prompt, True)
            state.times_generated = zeros.index_add_(0, generated, torch.ones_like(generated, dtype=zeros.dtype))

    def shape(self, logits: Tensor, plan: StepPlan, temperatures: Tensor) -> None:
        """In place. logits: [sampled, vocabulary] in float32; temperatures: [sampled]."""
        states = self._sampled(plan)
        for place, state in states.items():
            sequence = plan.sampled[place]
            if state.shaping.logit_bias:
                logits[place].index_add_(0, state.biased, state.biases)
            if plan.starts[sequence] + plan.counts[sequence] < state.shaping.min_length:
                logits[place].index_fill_(0, state.banned_early, -torch.inf)
        if penalised := {place: state for place, state in states.items() if state.shaping.has_penalties}:
            (places,) = upload([list(penalised)], torch.int64, self._device)
            logits[places] = _penalise(logits[places], list(penalised.values()))
        if cut := {place: s.shaping for place, s in states.items() if s.shaping.top_k or s.shaping.min_p}:
            (places,) = upload([list(cut)], torch.int64, self._device)
            logits[places] = _truncate(logits[places], list(cut.values()), temperatures[places])

    def count(self, plan: StepPlan, tokens: Tensor) -> None:
        one = torch.ones(1, device=self._device)
        for place, state in self._sampled(plan).items():
            if state.times_generated is not None:
                state.times_generated.index_add_(0, tokens[place : place + 1], one)

    def _sampled(self, plan: StepPlan) -> dict[int, _Row]:
        """By place among the sampled."""
        rows = (plan.rows[sequence] for sequence in plan.sampled)
        return {place: self._rows[row] for place, row in enumerate(rows) if row in self._rows}


def apply_masks(logits: Tensor, masks: dict[int, bytes]) -> None:
    """In place. A mask has a bit for each token, the lowest bit first. Tokens beyond it are ruled out."""
    if masks:
        device = logits.device
        size = -(-logits.shape[1] // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
        packed = torch.frombuffer(joined, dtype=torch.uint8).view(len(masks), size, 1)
        bits = packed.to(device, non_blocking=True) >> torch.arange(8, dtype=torch.uint8, device=device)
        (places,) = upload([list(masks)], torch.int64, device)
        logits[places] = logits[places].masked_fill_((bits & 1).flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _penalise(logits: Tensor, states: list[_Row]) -> Tensor:
    """The repetition penalty counts the prompt too. The other two count only what was generated."""
    times = torch.stack([each.times_generated for each in states if each.times_generated is not None])
    in_prompt = torch.stack([each.in_prompt for each in states if each.in_prompt is not None])
    settings = [(s.shaping.repetition_penalty, s.shaping.frequency_penalty, s.shaping.presence_penalty) for s in states]
    columns = upload(list(zip(*settings, strict=True)), torch.float32, logits.device)
    repetition, frequency, presence = (column[:, None] for column in columns)
    factor = torch.where(in_prompt | (times > 0), repetition, 1.0)
    return torch.where(logits > 0, logits / factor, logits * factor) - frequency * times - presence * (times > 0)


def _truncate(logits: Tensor, shapings: list[Shaping], temperatures: Tensor) -> Tensor:
    (top_ks,) = upload([[each.top_k for each in shapings]], torch.int64, logits.device)
    (min_ps,) = upload([[each.min_p for each in shapings]], torch.float32, logits.device)
    best = logits.topk(max(1, *(each.top_k for each in shapings))).values
    by_top_k = torch.where(top_ks > 0, best.gather(1, (top_ks - 1).clamp(min=0)[:, None])[:, 0], -torch.inf)
    by_min_p = torch.where(min_ps > 0, best[:, 0] + temperatures * min_ps.log(), -torch.inf)
    return logits.masked_fill_(logits < torch.maximum(by_top_k, by_min_p)[:, None], -torch.inf)
