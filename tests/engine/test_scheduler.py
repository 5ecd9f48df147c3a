"""The scheduler against a device whose next token is a checksum of all that its pages really hold."""

import zlib
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.engine.scheduler.pages import PagePool
from stallwatch.engine.scheduler.plan import (
    LAST_SAMPLED,
    PAGE_SIZE,
    SCRATCH_PAGE,
    EngineRequest,
    SchedulerStats,
    StepResult,
    pages_for,
)
from stallwatch.engine.scheduler.scheduler import Scheduler

STOP = 0


def next_token(context, mask=None):
    return zlib.crc32(repr((context, mask)).encode()) % 30


def mask_after(tokens):
    return repr(tokens).encode()


def alone(order):
    tokens = []
    while len(tokens) < order.max_tokens and not order.stop_token_ids.intersection(tokens):
        tokens.append(next_token(order.prompt + tokens, order.first_mask and mask_after(tokens)))
    return tokens


class Device:
    def __init__(self):
        self.table, self.slots, self.last = {}, {}, {}

    def slot(self, row, position):
        return self.table[row, position // PAGE_SIZE], position % PAGE_SIZE

    def run(self, plan):
        assert plan.counts == sorted(plan.counts, key=lambda count: count > 1)
        assert SCRATCH_PAGE not in [page for *_, page in plan.new_pages]
        self.table.update({(row, place): page for row, place, page in plan.new_pages})
        fed = iter(plan.token_ids)
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            for position, token in zip(range(start, start + count), fed, strict=False):
                self.slots[self.slot(row, position)] = self.last[row] if token == LAST_SAMPLED else token
        for place, sequence in enumerate(plan.sampled):
            row, length = plan.rows[sequence], plan.starts[sequence] + plan.counts[sequence]
            self.last[row] = next_token(self.context(row, length), plan.masks.get(place))
        sequences = zip(plan.rows, plan.starts, plan.counts, strict=True)
        ends = [(row, start + done + 1) for row, start, count in sequences for done in range(count)]
        scores = [
            [[*self.context(*ends[offset]), target] for offset, target in enumerate(each.targets, each.offset)]
            for each in plan.scorings
        ]
        return StepResult([self.last[plan.rows[sequence]] for sequence in plan.sampled], {}, scores)

    def context(self, row, length):
        return [self.slots[self.slot(row, position)] for position in range(length)]


def assert_pages_add_up(scheduler):
    held = Counter(page for request in scheduler._running.values() for page in request.pages)
    assert {page: users for page, users in enumerate(scheduler.pool._users) if users} == held
    assert scheduler.stats.num_used_pages == len(held) and held.keys().isdisjoint(scheduler.pool._free)


def simulate(scheduler, arrivals, aborts=(), overlap=False, mask_delay=1):
    """`arrivals` and `aborts` pair a step number with an order or a request id. Returns outputs and plans."""
    device, outputs, plans, in_flight = Device(), {order.request_id: [] for _, order in arrivals}, [], None
    masks = []
    for number in range(100_000):
        while masks and masks[0][0] <= number:
            scheduler.allow(*masks.pop(0)[1:])
        for order in [order for when, order in arrivals if when == number]:
            scheduler.add(order)
        news = [scheduler.abort(request_id) for when, request_id in aborts if when == number]
        step = scheduler.schedule()
        launched = step and (step, device.run(step.plan))
        plans += [step.plan] if step else []
        due, in_flight = (in_flight, launched) if overlap else (launched, None)
        for output in filter(None, news + (scheduler.complete(*due) if due else [])):
            outputs[output.request_id].append(output)
            if output.token_id is not None and arrivals[output.request_id][1].first_mask:
                tokens = [each.token_id for each in outputs[output.request_id] if each.token_id is not None]
                masks.append((number + mask_delay, output.request_id, mask_after(tokens)))
        assert_pages_add_up(scheduler)
        if not (scheduler.has_requests or in_flight or any(when > number for when, _ in arrivals)):
            return outputs, plans
    raise AssertionError("the scheduler never finished")


@st.composite
def workloads(draw):
    arrivals = []
    for request_id in range(draw(st.integers(1, 10))):
        prompt = [1] * draw(st.integers(1, 50)) + [draw(st.integers(1, 3))] * draw(st.integers(0, 20))
        stops = draw(st.sampled_from([frozenset(), frozenset([STOP])]))
        extras = {
            "num_prompt_logprobs": draw(st.sampled_from([None, 0])),
            "first_mask": draw(st.sampled_from([None, mask_after([])])),
        }
        order = EngineRequest(request_id, prompt, draw(st.integers(1, 60)), stops, **extras)
        arrivals.append((draw(st.integers(0, 20)), order))
    return (
        arrivals,
        draw(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), max_size=3)),
        draw(st.integers(1, 4)),
    )


@settings(max_examples=300)
@given(workloads(), st.integers(0, 6), st.integers(1, 6), st.integers(1, 80), st.booleans(), st.booleans())
def test_every_request_gets_the_tokens_it_would_get_alone(workload, spare_pages, rows, budget, cache, overlap):
    arrivals, aborts, mask_delay = workload
    num_pages = 1 + spare_pages + max(pages_for(len(order.prompt) + order.max_tokens) for _, order in arrivals)
    scheduler = Scheduler(num_pages, rows, budget, cache)
    outputs, plans = simulate(scheduler, arrivals, aborts, overlap, mask_delay)
    for _, order in arrivals:
        *early, last = outputs[order.request_id]
        tokens = [output.token_id for output in early if not output.prompt_logprobs]
        scored = [each for output in early for each in output.prompt_logprobs or ()]
        assert last.finish_reason and not any(output.finish_reason for output in early)
        if last.finish_reason == "abort":
            assert tokens == alone(order)[: len(tokens)]
        else:
            assert [*tokens, last.token_id] == alone(order)
            prefixes = [order.prompt[:length] for length in range(2, len(order.prompt) + 1)]
            assert scored == ([] if order.num_prompt_logprobs is None else prefixes)
            assert (last.finish_reason == "stop") == (last.token_id in order.stop_token_ids)
    assert all(len(plan.token_ids) <= budget and len(set(plan.rows)) == len(plan.rows) <= rows for plan in plans)
    assert scheduler.stats == SchedulerStats(0, 0, sum(each[-1].num_preemptions for each in outputs.values()))


def test_a_request_that_waits_for_its_mask_holds_up_nobody():
    arrivals = [(0, EngineRequest(0, [1] * 3, 2, first_mask=mask_after([]))), (0, EngineRequest(1, [2] * 3, 5))]
    _, plans = simulate(Scheduler(20, 4, 10, True), arrivals, mask_delay=50)
    assert [plan.rows for plan in plans] == [[0, 1], [1], [1], [1], [1], [0]]


def test_a_long_prompt_is_chunked_around_running_decodes():
    arrivals = [(0, EngineRequest(0, [1] * 3, 5)), (1, EngineRequest(1, [2] * 20, 1))]
    _, plans = simulate(Scheduler(20, 4, 10, True), arrivals)
    assert [plan.counts for plan in plans] == [[3], [1, 9], [1, 9], [1, 2], [1]]


def test_a_repeated_prompt_reuses_all_full_pages_but_its_last_token():
    arrivals = [
        (0, EngineRequest(0, [5] * 48, 1)),
        (9, EngineRequest(1, [5] * 48, 1)),
        (19, EngineRequest(2, [5] * 49, 1)),
    ]
    outputs, _ = simulate(Scheduler(20, 4, 100, True), arrivals)
    assert [outputs[number][-1].num_cached_tokens for number in range(3)] == [0, 32, 48]


def test_the_newest_request_is_preempted():
    arrivals = [(0, EngineRequest(number, [number + 1] * 10, 50)) for number in range(2)]
    outputs, _ = simulate(Scheduler(6, 4, 100, True), arrivals, overlap=True)
    assert [outputs[number][-1].num_preemptions for number in range(2)] == [0, 1]


def test_pages_without_a_prefix_are_reused_before_any_prefix_is_evicted():
    pool = PagePool(4)
    head, tail, partial = pages = [pool.allocate() for _ in range(3)]
    pool.remember(head, b"head")
    pool.remember(tail, b"tail")
    pool.release(pages)
    assert [pool.allocate(), pool.allocate()] == [partial, tail]
    assert pool.find_prefix([b"head", b"tail"]) == [head]
