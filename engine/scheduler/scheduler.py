"""Continuous batching under one token budget.

Each request has tokens that are computed and tokens still to compute. Prefill, chunking, decoding and
cache hits are all one operation: compute as many tokens as the budget allows.

A step may be planned while the one before it still runs. Its sampled tokens are then *pending*: counted
here, but known only to the device. Steps run in order on the device, so a row or page that is freed
while a step is in flight can go to the next step at once.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

from stallwatch.engine.scheduler.pages import PagePool, chain_hash
from stallwatch.engine.scheduler.plan import (
    LAST_SAMPLED,
    PAGE_SIZE,
    EngineRequest,
    FinishReason,
    History,
    Logprobs,
    Output,
    SchedulerStats,
    Scoring,
    StepPlan,
    StepResult,
    pages_for,
)


@dataclass(eq=False)
class _Request:
    inputs: EngineRequest
    token_ids: list[int]
    num_pending: int = 0
    num_computed: int = 0  # includes the steps in flight
    num_cached: int = 0
    num_preemptions: int = 0
    row: int = 0
    pages: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    num_remembered_pages: int = 0
    num_scored: int = 0
    mask: bytes | None = None

    @property
    def id(self) -> int:
        return self.inputs.request_id

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def max_length(self) -> int:
        return len(self.inputs.prompt) + self.inputs.max_tokens

    @property
    def awaits_mask(self) -> bool:
        return self.mask is None and self.inputs.first_mask is not None

    @property
    def num_unscored(self) -> int:
        """Prompt tokens whose logprobs are wanted and not yet planned."""
        return 0 if self.inputs.num_prompt_logprobs is None else len(self.inputs.prompt) - 1 - self.num_scored

    def output(self, token_id: int | None, reason: FinishReason | None, logprobs: Logprobs | None = None) -> Output:
        return Output(self.id, token_id, reason, self.num_cached, self.num_preemptions, logprobs)

    def hash_full_pages(self) -> list[bytes]:
        hashes = self.page_hashes
        for start in range(len(hashes) * PAGE_SIZE, len(self.token_ids) - PAGE_SIZE + 1, PAGE_SIZE):
            previous = hashes[-1] if hashes else self.inputs.cache_salt
            hashes.append(chain_hash(previous, self.token_ids[start : start + PAGE_SIZE]))
        return hashes


@dataclass(frozen=True)
class Step:
    plan: StepPlan
    sampled_request_ids: list[int] = field(default_factory=list)
    scored_request_ids: list[int] = field(default_factory=list)


class Scheduler:
    """The caller makes sure that any one request fits the cache alone."""

    def __init__(self, num_pages: int, max_num_seqs: int, token_budget: int, cache_prefixes: bool) -> None:
        self.pool = PagePool(num_pages)
        self._token_budget = token_budget
        self._cache_prefixes = cache_prefixes
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._waiting: OrderedDict[int, _Request] = OrderedDict()
        self._running: dict[int, _Request] = {}  # oldest first
        self._freed_rows: list[int] = []
        self._num_preemptions = 0

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def stats(self) -> SchedulerStats:
        return SchedulerStats(len(self._running), self.pool.capacity - self.pool.num_free, self._num_preemptions)

    def add(self, inputs: EngineRequest) -> None:
        self._waiting[inputs.request_id] = _Request(inputs, list(inputs.prompt), mask=inputs.first_mask)

    def allow(self, request_id: int, mask: bytes) -> None:
        if request := self._find(request_id):
            request.mask = mask

    def abort(self, request_id: int) -> Output | None:
        request = self._find(request_id)
        if request is None:
            return None
        self._remove(request)
        return request.output(None, "abort")

    def schedule(self) -> Step | None:
        plan = StepPlan()
        chosen: list[tuple[_Request, int]] = []
        budget = self._token_budget
        num_running = len(self._running)
        for request in list(self._running.values()):
            if budget == 0 or request.id not in self._running:
                break
            if request.length < request.max_length and not request.awaits_mask and self._grow(request, plan):
                chosen.append((request, self._claim(request, budget)))
                budget -= chosen[-1][1]
        preempted = len(self._running) < num_running
        while budget and not preempted and (admitted := self._admit(plan)):
            chosen.append((admitted, self._claim(admitted, budget)))
            budget -= chosen[-1][1]
        return self._write_step(plan, chosen) if chosen else None

    def complete(self, step: Step, result: StepResult) -> list[Output]:
        outputs = [
            Output(request_id, None, prompt_logprobs=logprobs)
            for request_id, logprobs in zip(step.scored_request_ids, result.prompt_logprobs, strict=True)
            if self._find(request_id)
        ]
        for index, (request_id, token_id) in enumerate(zip(step.sampled_request_ids, result.token_ids, strict=True)):
            request = self._find(request_id)
            if request is None:
                continue  # it ended while this step was in flight
            request.num_pending -= 1
            request.token_ids.append(token_id)
            reason: FinishReason | None = None
            if token_id in request.inputs.stop_token_ids:
                reason = "stop"
            elif len(request.token_ids) == request.max_length:
                reason = "length"
            if reason:
                self._remove(request)
            outputs.append(request.output(token_id, reason, result.logprobs.get(index)))
        return outputs

    def _find(self, request_id: int) -> _Request | None:
        return self._running.get(request_id) or self._waiting.get(request_id)

    def _grow(self, request: _Request, plan: StepPlan) -> bool:
        """Find a page for the request's next token. The newest requests yield theirs, and it may be one."""
        if pages_for(request.length) > len(request.pages):
            while self.pool.num_free == 0:
                newest = next(reversed(self._running.values()))
                self._preempt(newest)
                if newest is request:
                    return False
            request.pages.append(self.pool.allocate())
            plan.new_pages.append((request.row, len(request.pages) - 1, request.pages[-1]))
        return True

    def _admit(self, plan: StepPlan) -> _Request | None:
        request = next(iter(self._waiting.values()), None)
        if request is None or request.num_pending or request.awaits_mask or not self._free_rows:
            return None
        # Tokens whose logits are needed must be computed, and that always includes the last.
        reusable = (request.num_scored if request.num_unscored else request.length - 1) // PAGE_SIZE
        cached = self.pool.find_prefix(request.hash_full_pages()[:reusable]) if self._cache_prefixes else []
        needed = pages_for(request.length)
        room_to_grow = self.pool.capacity // 100 if self._running else 0
        if needed - self.pool.count_in_use(cached) + room_to_grow > self.pool.num_free:
            return None
        self._running[request.id] = self._waiting.pop(request.id)
        self.pool.share(cached)
        request.pages = cached + [self.pool.allocate() for _ in range(needed - len(cached))]
        request.row = self._free_rows.pop()
        request.num_remembered_pages = len(cached)
        request.num_computed = len(cached) * PAGE_SIZE
        if request.num_preemptions == 0:
            request.num_cached = request.num_computed
        inputs = request.inputs
        plan.new_rows.append((request.row, inputs.sampling))
        if inputs.sampling.logits_params and inputs.sampling.logits_params.has_penalties:
            plan.histories.append(History(request.row, inputs.prompt, request.token_ids[len(inputs.prompt) :]))
        plan.new_pages.extend((request.row, index, page) for index, page in enumerate(request.pages))
        return request

    def _claim(self, request: _Request, budget: int) -> int:
        """Count tokens as computed from this step on.

        Their pages can be shared at once, even within the step: a layer writes all its keys before it
        attends, and a request that is in the step is never preempted in it.
        """
        count = min(request.length - request.num_computed, budget)
        request.num_computed += count
        num_full = min(request.num_computed, len(request.token_ids)) // PAGE_SIZE
        if self._cache_prefixes and num_full > request.num_remembered_pages:
            hashes = request.hash_full_pages()
            for index in range(request.num_remembered_pages, num_full):
                self.pool.remember(request.pages[index], hashes[index])
            request.num_remembered_pages = num_full
        return count

    def _write_step(self, plan: StepPlan, chosen: list[tuple[_Request, int]]) -> Step:
        step = Step(plan)
        plan.freed_rows, self._freed_rows = self._freed_rows, []
        for request, count in sorted(chosen, key=lambda choice: choice[1] > 1):
            start = request.num_computed - count
            if request.num_unscored:
                self._write_scoring(step, request, start)
            plan.token_ids += [LAST_SAMPLED] if request.num_pending else request.token_ids[start : start + count]
            if request.num_computed == request.length:
                request.num_pending += 1
                if request.mask is not None:
                    plan.masks[len(plan.sampled)], request.mask = request.mask, None
                plan.sampled.append(len(plan.rows))
                step.sampled_request_ids.append(request.id)
            plan.rows.append(request.row)
            plan.starts.append(start)
            plan.counts.append(count)
        return step

    def _write_scoring(self, step: Step, request: _Request, start: int) -> None:
        """After a preemption, the chunk may begin with tokens that were scored already."""
        inputs = request.inputs
        if targets := inputs.prompt[request.num_scored + 1 : request.num_computed + 1]:
            offset = len(step.plan.token_ids) + request.num_scored - start
            step.plan.scorings.append(Scoring(offset, targets, inputs.num_prompt_logprobs or 0))
            step.scored_request_ids.append(request.id)
            request.num_scored += len(targets)

    def _preempt(self, request: _Request) -> None:
        self._evict(request)
        request.num_preemptions += 1
        self._num_preemptions += 1
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)

    def _remove(self, request: _Request) -> None:
        if self._waiting.pop(request.id, None) is None:
            self._evict(request)

    def _evict(self, request: _Request) -> None:
        del self._running[request.id]
        self._free_rows.append(request.row)
        self._freed_rows.append(request.row)
        self.pool.release(request.pages)
        request.pages = []
