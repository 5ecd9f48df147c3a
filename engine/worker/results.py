"""A step's tokens and logprobs on their way from the device to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stallwatch.engine.kernels.sampling_state import Score
from stallwatch.engine.scheduler.plan import Logprobs, Scoring, StepResult
from stallwatch.engine.worker.transfer import upload

NOT_FINITE = (
    "The model's logits are NaN or infinite, so every answer would be empty or nonsense. If it runs in float16, use "
    "--dtype bfloat16 or float32. Otherwise its weights hold such values: download it again, or use another checkpoint."
)
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_SCORED_AT_ONCE = 64  # the logits of a whole chunk could be gigabytes


def has_finite_logits(logprobs: Logprobs) -> bool:
    """Even the likeliest token has the lowest logprob only if that stands for NaN."""
    return logprobs.top[0] > _LOWEST_LOGPROB


class Scores:
    """The logprobs of `tokens`, and of the `counts` likeliest tokens at each position."""

    def __init__(self, score: Score, logits: Tensor, tokens: Tensor, counts: Sequence[int]) -> None:
        chosen, top_ids, top, ranks = score(logits, tokens, min(max(counts), logits.shape[1]))
        columns = _finite(chosen), top_ids, _finite(top), ranks
        self._columns = [column.to("cpu", non_blocking=True) for column in columns]
        self._counts = counts

    def read(self) -> list[Logprobs]:
        rows = zip(*(column.tolist() for column in self._columns), self._counts, strict=True)
        return [Logprobs(chosen, ids[:count], top[:count], rank) for chosen, ids, top, rank, count in rows]


def _finite(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)


SampledScores = tuple[list[int], Scores]
"""The indices, among the sampled tokens, of those that have scores."""


def score_prompts(
    score: Score, scorings: list[Scoring], logits_of: Callable[[slice], Tensor], on_progress: Callable[[], None]
) -> list[list[Scores]]:
    """`logits_of` takes a span of the step's tokens."""

    def score_block(scoring: Scoring, first: int) -> Scores:
        on_progress()
        targets = scoring.targets[first : first + _SCORED_AT_ONCE]
        logits = logits_of(slice(scoring.offset + first, scoring.offset + first + len(targets)))
        (tokens,) = upload([targets], torch.int64, logits.device)
        return Scores(score, logits, tokens, [scoring.num_logprobs] * len(targets))

    return [[score_block(each, first) for first in range(0, len(each.targets), _SCORED_AT_ONCE)] for each in scorings]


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
