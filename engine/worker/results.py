"""A step's tokens and logprobs on their way from the device to the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stallwatch.engine.scheduler.plan import Logprobs, Scoring, StepResult
from stallwatch.engine.worker.transfer import upload

NOT_FINITE = (
    "The model's logits are NaN or infinite, so every answer would be empty or nonsense. If it runs in float16, use "
    "--dtype bfloat16 or float32. Otherwise its weights hold such values: download it again, or use another checkpoint."
)
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_BLOCK = 256
_SCORED_AT_ONCE = 64  # the logits of a whole chunk could be gigabytes


def has_finite_logits(logprobs: Logprobs) -> bool:
    """Even the likeliest token has the lowest logprob only if that stands for NaN."""
    return logprobs.top[0] > _LOWEST_LOGPROB


class Scores:
    """The logprobs of `tokens`, and of the `counts` likeliest tokens at each position."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: Sequence[int]) -> None:
        logprobs = logits.float().log_softmax(-1)
        top, top_ids = _largest(logprobs, min(max(counts), logprobs.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None])
        ranks = logprobs.gt_(chosen).sum(1).long() + 1  # in place and in floats, which is several times as fast
        columns = _finite(chosen[:, 0]), top_ids, _finite(top), ranks
        self._columns = [column.to("cpu", non_blocking=True) for column in columns]
        self._counts = counts

    def read(self) -> list[Logprobs]:
        rows = zip(*(column.tolist() for column in self._columns), self._counts, strict=True)
        return [Logprobs(chosen, ids[:count], top[:count], rank) for chosen, ids, top, rank, count in rows]


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, which is slow on a whole vocabulary. They all lie in the blocks that have the largest maxima."""
    size = math.gcd(values.shape[1], _BLOCK)
    blocks = values.view(len(values), -1, size)
    best = blocks.amax(-1).topk(min(count, blocks.shape[1])).indices
    top = blocks.take_along_dim(best[..., None], 1).flatten(1).topk(count)
    return top.values, best.gather(1, top.indices // size) * size + top.indices % size


def _finite(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)


SampledScores = tuple[list[int], Scores]
"""The indices, among the sampled tokens, of those that have scores."""


def score_prompts(
    scorings: list[Scoring], logits_of: Callable[[slice], Tensor], on_progress: Callable[[], None]
) -> list[list[Scores]]:
    """`logits_of` takes a span of the step's tokens."""

    def score(scoring: Scoring, first: int) -> Scores:
        on_progress()
        targets = scoring.targets[first : first + _SCORED_AT_ONCE]
        logits = logits_of(slice(scoring.offset + first, scoring.offset + first + len(targets)))
        return Scores(logits, upload([targets], torch.int64, logits.device)[0], [scoring.num_logprobs] * len(targets))

    return [[score(each, first) for first in range(0, len(each.targets), _SCORED_AT_ONCE)] for each in scorings]


class PendingResult:
    def __init__(
        self,
        tokens: Tensor,
        scores: SampledScores | None = None,
        prompt_scores: Sequence[list[Scores]] = (),
        hidden_states: Tensor | None = None,
    ) -> None:
        self._tokens = tokens.to("cpu", non_blocking=True, copy=True)
        self._scores = scores
        self._prompt_scores = prompt_scores
        self._hidden_states = hidden_states
        self.arrived = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def wait(self) -> StepResult:
        if self.arrived is not None:
            self.arrived.synchronize()
        return StepResult(
            self._tokens.tolist(),
            dict(zip(self._scores[0], self._scores[1].read(), strict=True)) if self._scores else {},
            [[each for block in blocks for each in block.read()] for blocks in self._prompt_scores],
            hidden_states=self._hidden_states,
        )
