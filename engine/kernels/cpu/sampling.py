"""Calls `sampling.c` and `logprobs.c`."""

from __future__ import annotations

import torch
from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import launch
from stallwatch.engine.kernels.cpu.threads import threads
from stallwatch.engine.kernels.sampling_state import SamplingState, Scored

_BLOCK = 256  # `launch` checks that vocabulary.h has the same


def sample(logits: Tensor, state: SamplingState, rows: Tensor, positions: Tensor) -> Tensor:
    count, vocab_size = logits.shape
    tokens = torch.empty(count, dtype=torch.int64)
    scratch = _scratch_for(logits, rows_per_thread=2)
    tables = state.settings, state.seeds, state.last_tokens, state.occurrences
    sizes = count, vocab_size, len(state.seeds), len(scratch)
    launch("sample", logits.float().contiguous(), rows, positions, tokens, *tables, scratch, *sizes)
    return tokens


def score(logits: Tensor, tokens: Tensor, num_top: int) -> Scored:
    count, vocab_size = logits.shape
    top_ids, ranks = tokens.new_empty((count, num_top)), tokens.new_empty(count)
    scored = Scored(torch.empty(count), top_ids, torch.empty(count, num_top), ranks)
    scratch = _scratch_for(logits, rows_per_thread=1)
    launch("score", logits.float().contiguous(), tokens, *scored, scratch, count, vocab_size, num_top, len(scratch))
    return scored


def _scratch_for(logits: Tensor, rows_per_thread: int) -> Tensor:
    """Return rows of whole blocks, for each thread that can get a row of logits."""
    count, vocab_size = logits.shape
    return torch.empty(min(threads.most, count), rows_per_thread, vocab_size + -vocab_size % _BLOCK)
