"""What the sampling kernels know of each row, in device memory, so that a CUDA graph serves any settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Settings(NamedTuple):
    """They apply from the last to the first. The defaults take the likeliest token."""

    temperature: float = 0
    top_p: float = 1
    top_k: float = 0
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1


@dataclass(frozen=True)
class SamplingState:
    settings: Tensor
    """[rows, the fields of `Settings`] in float32."""
    seeds: Tensor
    last_tokens: Tensor
    occurrences: Tensor
    """[rows, vocabulary] in int32: 2 for each time that a token was generated, and 1 if it is in the prompt.
    Only rows with penalties are written or read.
    """

    @classmethod
    def allocate(cls, num_rows: int, vocab_size: int, device: torch.device) -> SamplingState:
        settings = torch.tensor([Settings()] * num_rows, dtype=torch.float32, device=device)
        seeds, last_tokens = (torch.zeros(num_rows, dtype=torch.int64, device=device) for _ in range(2))
        return cls(settings, seeds, last_tokens, torch.empty(num_rows, vocab_size, dtype=torch.int32, device=device))


Sample = Callable[[Tensor, SamplingState, Tensor, Tensor], Tensor]
"""Logits [sampled, vocabulary], the state, rows and positions [sampled] to tokens, which it also notes in the state.

Chance depends on the seed and position alone, so ranks agree, and batching and preemption don't matter.
"""


class Scored(NamedTuple):
    chosen: Tensor
    """[rows]: the logprobs of the given tokens."""
    top_ids: Tensor
    """[rows, num_top], the likeliest first."""
    top: Tensor
    ranks: Tensor
    """[rows]: of the given tokens. The likeliest has 1."""


Score = Callable[[Tensor, Tensor, int], Scored]
"""Takes logits [rows, vocabulary], tokens [rows] and `num_top`."""
