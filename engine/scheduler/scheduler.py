"""Continuous batching under one token budget.

Each request has tokens that are computed and tokens still to compute. Prefill, chunking, decoding and
cache hits are all one operation: compute as many tokens as the budget allows.

A step may be planned while the one before it still runs. Its sampled tokens are then *pending*: counted
here, but known only to the device. Steps run in order on the device, so a row or page that is freed
while a step is in flight can go to the next step at once.

Layers with a window have a pool of their own. A request takes its pages there chunk by chunk, and gives each back
once the window has passed it.

A step of decodes may also verify draft tokens. They count as computed only once they are accepted, so rejecting one
undoes nothing: its keys lie past the request's end, where the next token overwrites them.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stallwatch.engine.scheduler.adapters import AdapterSlots
from stallwatch.engine.scheduler.fair_share import share_budget
from stallwatch.engine.scheduler.images import ImageSupport, RequestImages
from stallwatch.engine.scheduler.pages import PageList, PagePool, most_window_pages
from stallwatch.engine.scheduler.plan import (
    PAGE_SIZE,
    EngineRequest,
    History,
    Output,
    Resumption,
    SchedulerStats,
    StepPlan,
    StepResult,
)
from stallwatch.engine.scheduler.prefix_cache import Hit, PrefixCache
from stallwatch.engine.scheduler.request import Request
from stallwatch.engine.scheduler.speculator import Speculator
from stallwatch.engine.scheduler.status import describe_batch, find_stuck
from stallwatch.engine.scheduler.step import Step

_MAX_OVERTAKERS = 16


class Scheduler:
    """The caller makes sure that any one request fits the cache alone."""

    def __init__(
        self,
        num_pages: int,
        max_num_seqs: int,
        token_budget: int,
        cache_prefixes: bool,
        window_pool: PagePool | None = None,
        rope_switch_len: int | None = None,
        max_loras: int = 0,
        image_support: ImageSupport | None = None,
        speculator: Speculator | None = None,
        num_cached_states: int = 0,
    ) -> None:
        """Under LongRoPE, a sequence longer than `rope_switch_len` has other keys for all its tokens."""
        self.pool = PagePool(num_pages)
        self.adapters = AdapterSlots(max_loras)
        self._pools = [self.pool, window_pool] if window_pool else [self.pool]
        self._rope_switch_len = rope_switch_len
        self._image_support = image_support
        self._speculator = speculator
        self._is_verifying = False
        self._token_budget = token_budget
        self._prefixes = PrefixCache(self._pools, num_cached_states) if cache_prefixes else None
        self._state_copies: list[tuple[int, int]] = []
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, Request] = {}  # oldest first
        self._freed_rows: list[int] = []
        self._num_preemptions = 0
        self._num_steps = 0

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def stats(self) -> SchedulerStats:
        """The pages in use are the fuller pool's, scaled to the size of the first."""
        used = max((pool.capacity - pool.num_free) * self.pool.capacity // pool.capacity for pool in self._pools)
        return SchedulerStats(len(self._running), used, self._num_preemptions)

    def describe(self, max_described: int) -> dict[str, object]:
        """Another thread may call this."""
        # Requests arrive in order, and one that is put back goes to the front.
        first_waiting = list(itertools.islice(self._waiting.values(), 1))
        return describe_batch(list(self._running.values()), first_waiting, len(self._waiting), max_described)

    def stuck_requests(self) -> list[dict[str, object]]:
        """Another thread may call this."""
        return find_stuck(list(self._running.values()), self._num_steps)

    def add(self, inputs: EngineRequest) -> None:
        if inputs.adapter:
            inputs = replace(inputs, adapter=self.adapters.with_weights(inputs.adapter))
        start = inputs.resumption or Resumption([], 0, inputs.first_mask)
        request = Request(inputs, inputs.prompt + start.generated, num_scored=start.num_scored, mask=start.mask)
        if inputs.images and self._image_support:
            request.images = RequestImages(inputs, self._image_support)
        self._waiting[inputs.request_id] = request

    def allow(self, request_id: int, mask: bytes, draft_masks: Sequence[bytes] = ()) -> None:
        if request := self._find(request_id):
            request.mask, request.draft_masks = mask, list(draft_masks)

    def awaits_masks(self, step: Step) -> bool:
        """Return whether a request that got a token in this step still lacks the mask for its next."""
        return any(request.awaits_mask for request in map(self._running.get, step.sampled_request_ids) if request)

    def abort(self, request_id: int) -> Output | None:
        request = self._find(request_id)
        if request is None:
            return None
        self._remove(request)
        return request.output(None, "abort")

    def schedule(self) -> Step | None:
        """Complete a step that has drafts before you ask for the next: its result says where its requests go on."""
        plan = StepPlan()
        self._release_outdated_pages()
        chosen = self._choose(plan)
        if not chosen:
            return None
        self._num_steps += 1
        drafts = self._claim_drafts(chosen, plan) if self._speculator else {}
        self._is_verifying = bool(drafts)
        plan.freed_rows, self._freed_rows = self._freed_rows, []
        plan.state_copies, self._state_copies = self._state_copies, []
        step = Step(plan, self._num_steps)
        for request, count in sorted(chosen, key=lambda choice: choice[1] > 1):
            step.add(request, count)
            if request in drafts:
                plan.add_draft(drafts[request], request.draft_masks)
            if self._prefixes and request.checkpoints and request.checkpoints[0] == request.num_computed:
                self._prefixes.save_state(request, self._state_copies)
        return step

    def complete(self, step: Step, result: StepResult) -> list[Output]:
        outputs = [output for output in step.cached_scores if self._find(output.request_id)]
        for request_id, logprobs in zip(step.scored_request_ids, result.prompt_logprobs, strict=True):
            if request := self._find(request_id):
                outputs.append(Output(request_id, None, prompt_logprobs=logprobs))
                if self._prefixes:
                    self._prefixes.save_scores(request, logprobs)
        last_outputs: dict[Request, int] = {}
        index = 0
        for request_id in step.sampled_request_ids:
            if request := self._find(request_id):  # otherwise it ended while this step was in flight
                outputs += self._accept(request, step.plan, result, index)
                last_outputs[request] = len(outputs) - 1
            index += 1 + step.plan.drafts.get(index, 0)
        self._is_verifying &= not step.plan.drafts
        if self._speculator:
            self._speculator.observe(step.plan, result, self._running.values())
        if self._speculator and not self._is_verifying:
            decoding = (request for request in last_outputs if request.id in self._running)
            for request in self._speculator.draft(decoding, self._running.values()):
                if request.awaits_mask:  # the API server, which has the grammar, is to add the draft's masks
                    outputs[last_outputs[request]] = replace(outputs[last_outputs[request]], draft=request.draft)
        return outputs

    def _accept(self, request: Request, plan: StepPlan, result: StepResult, first: int) -> list[Output]:
        """Append the token at `first` in the result, and one more for each draft token that was right."""
        num_drafted = plan.drafts.get(first, 0)
        num_accepted = plan.count_accepted(first, result.token_ids) if num_drafted else 0
        request.num_pending -= 1
        request.draft, request.draft_masks = [], []
        outputs = []
        for index in range(first, first + num_accepted + 1):
            token_id = result.token_ids[index]
            reason = request.append(token_id)
            outputs.append(request.output(token_id, reason, result.logprobs.get(index)))
            if reason:
                break
        if num_drafted:
            outputs[0] = replace(outputs[0], num_draft_tokens=num_drafted, num_accepted_tokens=len(outputs) - 1)
            request.num_computed += len(outputs) - 1
            self._remember_full_pages(request)
        if reason:
            self._remove(request)
        return outputs

    def _find(self, request_id: int) -> Request | None:
        return self._running.get(request_id) or self._waiting.get(request_id)

    def _is_long(self, request: Request) -> bool:
        return self._rope_switch_len is not None and request.length > self._rope_switch_len

    def _choose(self, plan: StepPlan) -> list[tuple[Request, int]]:
        """Return the step's requests, each with its number of tokens. The oldest are served first."""
        chosen: list[tuple[Request, int]] = []
        budget = self._token_budget
        shares = share_budget(budget, self._running.values(), self._possible_overtakers())
        num_running = len(self._running)
        for request in list(self._running.values()):
            if budget == 0 or request.id not in self._running:
                break
            length = request.length
            if length == request.max_length or request.awaits_mask:
                continue
            if length == request.num_computed + 1 and length % PAGE_SIZE > 1:  # it neither begins nor fills a page
                request.num_computed = length
                chosen.append((request, 1))
                budget -= 1
                continue
            share = request.usable_budget(min(budget, shares.get(request, budget)))
            if share and self._make_room(request, share):
                chosen.append((request, self._claim(request, share, plan)))
                budget -= chosen[-1][1]
        if len(self._running) < num_running:  # after a preemption, there is no room for more
            return chosen
        for request in self._candidates(shares):
            if not (budget and self._admit(request, plan)):
                break
            if share := request.usable_budget(min(budget, shares.get(request, budget))):
                chosen.append((request, self._claim(request, share, plan)))
                budget -= chosen[-1][1]
        return chosen

    def _candidates(self, shares: dict[Request, int]) -> Iterator[Request]:
        """Yield the waiting requests in the order of admission. Each must be admitted before the next is asked for."""
        if shares:
            yield from [request for request in shares if request.id in self._waiting]
        while self._waiting and not shares:
            yield next(iter(self._waiting.values()))

    def _possible_overtakers(self) -> Iterator[tuple[Request, int]]:
        """Yield the first waiting requests that can begin, each with the tokens that it has to compute."""
        # After a fault, recovery suspects only as many of the oldest requests as there are rows. So no other may run.
        for request in itertools.islice(self._waiting.values(), min(len(self._free_rows), _MAX_OVERTAKERS)):
            if hit := self._look_up(request):
                yield request, request.length - hit.num_tokens

    def _release_outdated_pages(self) -> None:
        if self._rope_switch_len is not None:
            for request in reversed(list(self._running.values())):
                if request.is_long != self._is_long(request) and request.length < request.max_length:
                    self._requeue(request)
        if len(self._pools) > 1:
            for request in self._running.values():
                request.page_lists[1].release_before(request.num_computed)

    def _make_room(self, request: Request, budget: int) -> bool:
        """Free the pages that the request's next tokens need. The newest requests yield theirs, and it may be one."""
        for held in request.page_lists:
            while held.num_missing(request.length_to_hold(held.pool, budget)) > held.pool.num_free:
                newest = next(reversed(self._running.values()))
                self._preempt(newest)
                if newest is request:
                    return False
        return True

    def _look_up(self, request: Request) -> Hit | None:
        """Return what a waiting request needn't compute, or None if it can't begin yet."""
        if request.num_pending or request.awaits_mask:
            return None
        if request.is_long != self._is_long(request):
            request.is_long, request.page_hashes = True, []
        return self._prefixes.look_up(request, self._running.values()) if self._prefixes else Hit([])

    def _fits(self, cached: PageList, length: int) -> bool:
        pool, needed = cached.pool, len(cached.pages) + cached.num_missing(length)
        if pool.window:
            needed = min(needed, most_window_pages(pool.window, self._token_budget))
        room_to_grow = pool.capacity // 100 if self._running else 0
        return needed - pool.count_in_use(cached.pages) + room_to_grow <= pool.num_free

    def _admit(self, request: Request, plan: StepPlan) -> bool:
        if not self._free_rows or (hit := self._look_up(request)) is None:
            return False
        if request.images and not request.images.are_ready(hit.num_tokens):
            return False
        page_lists = [PageList.cached(pool, hit.hashes) for pool in self._pools]
        if not all(self._fits(cached, request.length) for cached in page_lists):
            return False
        if adapter := request.inputs.adapter:
            in_use = (other.inputs.adapter for other in self._running.values())
            if (slot := self.adapters.claim(adapter, in_use, plan.new_adapters)) is None:
                return False
            plan.adapter_slots[self._free_rows[-1]] = slot
        self._running[request.id] = self._waiting.pop(request.id)
        request.row, request.page_lists = self._free_rows.pop(), page_lists
        for cached in page_lists:
            cached.pool.share(cached.pages)
            _updates(plan, cached).extend((request.row, *entry) for entry in enumerate(cached.pages, cached.first))
        request.num_computed = hit.num_tokens
        if self._prefixes:
            self._prefixes.take(request, hit, self._waiting.values(), self._state_copies)
        if request.num_cached is None:
            request.num_cached = request.num_computed
        if request.is_long:
            plan.long_rows.append(request.row)
        if request.images:
            plan.rope_offsets[request.row] = request.images.rope_offset
        inputs = request.inputs
        plan.new_rows.append((request.row, inputs.sampling))
        if inputs.sampling.logits_params and inputs.sampling.logits_params.needs_history:
            plan.histories.append(History(request.row, inputs.prompt, request.token_ids[len(inputs.prompt) :]))
        return True

    def _claim(self, request: Request, budget: int, plan: StepPlan) -> int:
        """Give tokens their pages, and count them as computed from this step on.

        Their pages can be shared at once, even within the step: a layer writes all its keys before it
        attends, and a request that is in the step is never preempted in it.
        """
        count = min(request.num_uncomputed, budget)
        for held in request.page_lists:
            held.extend(request.length_to_hold(held.pool, budget), request.row, _updates(plan, held))
        request.num_computed += count
        self._remember_full_pages(request)
        return count

    def _remember_full_pages(self, request: Request) -> None:
        num_full = min(request.num_computed, len(request.token_ids)) // PAGE_SIZE
        for held in request.page_lists:
            if self._prefixes and num_full > held.num_remembered:
                held.remember(request.hash_full_pages(), num_full)

    def _claim_drafts(self, chosen: list[tuple[Request, int]], plan: StepPlan) -> dict[Request, list[int]]:
        """Give pages to the draft tokens that the step can verify. No request is preempted for them."""
        drafts: dict[Request, list[int]] = {}
        drafting = [request for request, _ in chosen if request.draft]
        decodes = (count == 1 and request.is_decoding and not request.num_uncomputed for request, count in chosen)
        if not drafting or not all(decodes):
            return drafts
        budget = self._token_budget - len(chosen)
        for request in drafting:
            room = min(held.room for held in request.page_lists)
            if self._rope_switch_len is not None and not request.is_long:
                room = min(room, self._rope_switch_len)
            if draft := request.verifiable_draft()[: min(room - request.length, budget)]:
                for held in request.page_lists:
                    held.extend(request.length + len(draft), request.row, _updates(plan, held))
                drafts[request] = draft
                budget -= len(draft)
        return drafts

    def _preempt(self, request: Request) -> None:
        request.num_preemptions += 1
        self._num_preemptions += 1
        self._requeue(request)

    def _requeue(self, request: Request) -> None:
        self._evict(request)
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)

    def _remove(self, request: Request) -> None:
        if self._waiting.pop(request.id, None) is None:
            self._evict(request)

    def _evict(self, request: Request) -> None:
        del self._running[request.id]
        self._free_rows.append(request.row)
        self._freed_rows.append(request.row)
        for held in request.page_lists:
            held.pool.release(held.pages)
        request.page_lists, request.draft = [], []
        if self._speculator:
            self._speculator.release(request)


def _updates(plan: StepPlan, held: PageList) -> list[tuple[int, int, int]]:
    return plan.new_window_pages if held.pool.window else plan.new_pages
