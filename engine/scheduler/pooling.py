"""Schedules requests that end with one vector, where others would sample their first token."""

from __future__ import annotations

from stallwatch.engine.scheduler.plan import Output, StepPlan, StepResult
from stallwatch.engine.scheduler.request import Request
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.scheduler.step import Step


class PoolingScheduler(Scheduler):
    """For a decoder, whose prompts are chunked and cached as usual. Each request has a `max_tokens` of 1."""

    def complete(self, step: Step, result: StepResult) -> list[Output]:
        vectors = dict(zip(step.sampled_request_ids, result.pooled, strict=True))
        return [
            Output(ended.request_id, None, "stop", ended.num_cached_tokens, pooled=vectors[ended.request_id])
            for ended in super().complete(step, StepResult([0] * len(vectors)))
        ]


class WholePromptScheduler(PoolingScheduler):
    """For an encoder, which can't chunk. A prompt that is longer than the budget gets a step to itself."""

    def __init__(self, num_pages: int, max_num_seqs: int, token_budget: int, max_len: int) -> None:
        super().__init__(num_pages, max_num_seqs, max(token_budget, max_len), cache_prefixes=False)
        self._usual_budget = token_budget
        self._num_admitted_tokens = 0

    def schedule(self) -> Step | None:
        self._num_admitted_tokens = 0
        return super().schedule()

    def _admit(self, request: Request, plan: StepPlan) -> bool:
        self._num_admitted_tokens += request.length
        is_full = plan.new_rows and self._num_admitted_tokens > self._usual_budget
        return not is_full and super()._admit(request, plan)
