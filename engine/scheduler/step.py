"""Writes a step's plan, once the scheduler has chosen its requests."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from stallwatch.engine.scheduler.plan import LAST_SAMPLED, Output, Scoring, StepPlan
from stallwatch.engine.scheduler.request import Request


@dataclass(frozen=True)
class Step:
    plan: StepPlan
    number: int
    sampled_request_ids: list[int] = field(default_factory=list)
    scored_request_ids: list[int] = field(default_factory=list)
    cached_scores: list[Output] = field(default_factory=list)
    """Logprobs of prompts from the prefix cache. They come before those that the step computes."""

    def add(self, request: Request, count: int) -> None:
        """Add the request's last `count` tokens of those that count as computed."""
        plan, start = self.plan, request.num_computed - count
        if request.inputs.num_prompt_logprobs is not None:
            self._add_scoring(request, start)
        if request.images and start < len(request.inputs.prompt):
            request.images.write_chunk(plan, request.row, start, count)
        plan.token_ids += [LAST_SAMPLED] if request.num_pending else request.token_ids[start : start + count]
        if request.num_computed == request.length:
            request.num_pending += 1
            if request.mask is not None:
                plan.masks[len(plan.sampled)], request.mask = request.mask, None
                request.mask_used = self.number, time.monotonic()
            plan.sampled.append(len(plan.rows))
            self.sampled_request_ids.append(request.id)
        plan.rows.append(request.row)
        plan.starts.append(start)
        plan.counts.append(count)

    def _add_scoring(self, request: Request, start: int) -> None:
        """The chunk may begin with tokens that were scored already: in the cache, or before a preemption."""
        if request.cached_scores:
            self.cached_scores.append(Output(request.id, None, prompt_logprobs=request.cached_scores))
            request.cached_scores = []
        if targets := request.inputs.prompt[request.num_scored + 1 : request.num_computed + 1]:
            offset = len(self.plan.token_ids) + request.num_scored - start
            self.plan.scorings.append(Scoring(offset, targets, request.inputs.num_prompt_logprobs or 0))
            self.scored_request_ids.append(request.id)
            request.num_scored += len(targets)
