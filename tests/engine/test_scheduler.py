"""The scheduler against a device whose next token is a checksum of all that its pages really hold."""

import itertools
import zlib
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.engine.scheduler.pages import PagePool, most_window_pages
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
from support.drafts import Oracle, always

STOP = 0


def next_token(context, mask=None):
    return zlib.crc32(repr((context, mask)).encode()) % 30


def mask_after(tokens):
    return repr(tokens).encode()


def as_seen(tokens, window, is_long):
    """What the full layers hold, and what the windowed ones do. Each key depends on all tokens before it."""
    keys = list(itertools.accumulate(tokens, lambda key, token: hash((key, token)), initial=is_long))[1:]
    return tokens, keys[-1], keys[-window:] if window else None


def alone(order, window=None, switch_len=None):
    tokens = []
    while len(tokens) < order.max_tokens and not order.stop_token_ids.intersection(tokens):
        known = order.prompt + tokens
        seen = as_seen(known, window, len(known) > (switch_len or len(known)))
        tokens.append(next_token(seen, order.first_mask and mask_after(tokens)))
    return tokens


class Device:
    def __init__(self, window, is_recurrent):
        self.states = {} if is_recurrent else None  # by slot: the tokens that it has taken in
        self.table, self.slots, self.keys, self.last, self.is_long = {}, {}, {}, {}, {}
        self.window, self.window_table, self.window_keys = window, {}, {}

    def window_slot(self, row, position):
        return self.window_table[row, position // PAGE_SIZE], position % PAGE_SIZE

    def write(self, row, position, token):
        previous = self.keys[self.slot(row, position - 1)] if position else self.is_long[row]
        self.slots[self.slot(row, position)] = token
        self.keys[self.slot(row, position)] = key = hash((previous, token))
        if self.window:
            self.window_keys[self.window_slot(row, position)] = key

    def seen(self, row, length):
        visible = range(max(length - (self.window or 0), 0), length)
        windowed = [self.window_keys[self.window_slot(row, position)] for position in visible]
        return self.context(row, length), self.keys[self.slot(row, length - 1)], windowed or None

    def slot(self, row, position):
        return self.table[row, position // PAGE_SIZE], position % PAGE_SIZE

    def run(self, plan):
        assert plan.counts == sorted(plan.counts, key=lambda count: count > 1)
        assert SCRATCH_PAGE not in [page for *_, page in plan.new_pages + plan.new_window_pages]
        self.window_table.update({(row, place): page for row, place, page in plan.new_window_pages})
        self.is_long.update({row: row in plan.long_rows for row, _ in plan.new_rows})
        self.table.update({(row, place): page for row, place, page in plan.new_pages})
        for source, destination in plan.state_copies:
            self.states[destination] = self.states[source]
        fed = iter(plan.token_ids)
        writes = [
            (position, row, self.last[row] if token == LAST_SAMPLED else token)
            for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True)
            for position, token in zip(range(start, start + count), fed, strict=False)
        ]
        for position, row, token in sorted(writes):
            self.write(row, position, token)
        for row, start in zip(plan.rows, plan.starts, strict=True):  # a chunk's first token sees furthest back
            tokens, *_ = seen = self.seen(row, start + 1)
            assert seen == as_seen(tokens, self.window, self.is_long[row])
        sampled = []
        for place, sequence in enumerate(plan.sampled):
            row, length = plan.rows[sequence], plan.starts[sequence] + plan.counts[sequence]
            self.last[row] = next_token(self.seen(row, length), plan.masks.get(place))
            sampled.append(self.last[row])
        if self.states is not None:
            self.advance_states(plan, sampled)
        sequences = zip(plan.rows, plan.starts, plan.counts, strict=True)
        ends = [(row, start + done + 1) for row, start, count in sequences for done in range(count)]
        scores = [
            [[*self.context(*ends[offset]), target] for offset, target in enumerate(each.targets, each.offset)]
            for each in plan.scorings
        ]
        return StepResult(sampled, {}, scores)

    def advance_states(self, plan, sampled):
        for sequence, (row, start) in enumerate(zip(plan.rows, plan.starts, strict=True)):
            if row not in plan.rows[:sequence]:
                assert start == 0 or self.states[row] == (self.context(row, start), self.is_long[row])
                length = start + plan.counts[sequence] + plan.count_accepted(sequence, sampled)
                self.states[row] = self.context(row, length), self.is_long[row]

    def context(self, row, length):
        return [self.slots[self.slot(row, position)] for position in range(length)]


def assert_pages_add_up(scheduler):
    for number, pool in enumerate(scheduler._pools):
        held = Counter(page for request in scheduler._running.values() for page in request.page_lists[number].pages)
        assert {page: users for page, users in enumerate(pool._users) if users} == held
        assert pool.capacity - pool.num_free == len(held) and held.keys().isdisjoint(pool._free)
        assert scheduler.stats.num_used_pages >= len(held) * scheduler.pool.capacity // pool.capacity


def simulate(scheduler, arrivals, aborts=(), overlap=False, mask_delay=1, is_recurrent=False):
    """`arrivals` and `aborts` pair a step number with an order or a request id. Returns outputs and plans."""
    device = Device(scheduler._pools[-1].window, is_recurrent)
    outputs, plans, in_flight = {order.request_id: [] for _, order in arrivals}, [], None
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
        due, in_flight = [in_flight], launched
        if not overlap or (step and step.plan.drafts):
            due, in_flight = [*due, launched], None
        due = list(filter(None, due))
        news = [*filter(None, news), *(output for each in due for output in scheduler.complete(*each))]
        for output in news:
            outputs[output.request_id].append(output)
        for request_id, last in {output.request_id: output for output in news}.items():
            if last.token_id is not None and arrivals[request_id][1].first_mask:
                tokens = [each.token_id for each in outputs[request_id] if each.token_id is not None]
                allowed = (last.draft or [])[: number % 7]
                draft_masks = [mask_after(tokens + allowed[: place + 1]) for place in range(len(allowed))]
                masks.append((number + mask_delay, request_id, mask_after(tokens), draft_masks))
        assert_pages_add_up(scheduler)
        assert step or due or masks or not scheduler.has_requests, "the serving loop would go to sleep"
        if not (scheduler.has_requests or in_flight or any(when > number for when, _ in arrivals)):
            return outputs, plans
    raise AssertionError("the scheduler never finished")


@st.composite
def workloads(draw):
    arrivals = []
    for request_id in range(draw(st.integers(1, 10))):
        prompt = [1] * draw(st.integers(1, 70)) + [draw(st.integers(1, 3))] * draw(st.integers(0, 20))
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
@given(
    workloads(),
    *(st.integers(0, 6), st.integers(1, 6), st.integers(1, 80), st.booleans(), st.booleans()),
    *(
        st.none() | st.integers(1, 40),
        st.none() | st.integers(1, 80),
        st.none() | st.integers(1, 20),
        st.sampled_from([0, 0, 1, 4]),
    ),
)
def test_every_request_gets_the_tokens_it_would_get_alone(
    workload, spare_pages, rows, budget, cache, overlap, window, switch_len, draft_len, num_states
):
    arrivals, aborts, mask_delay = workload
    num_pages = 1 + spare_pages + max(pages_for(len(order.prompt) + order.max_tokens) for _, order in arrivals)
    window_pool = window and PagePool(min(num_pages, 1 + spare_pages + most_window_pages(window, budget)), window)
    drafter = Oracle(lambda order: alone(order, window, switch_len))
    scheduler = Scheduler(
        num_pages,
        rows,
        budget,
        cache,
        window_pool,
        switch_len,
        speculator=draft_len and always(drafter, draft_len),
        num_cached_states=num_states,
    )
    outputs, plans = simulate(scheduler, arrivals, aborts, overlap, mask_delay, is_recurrent=num_states > 0)
    for _, order in arrivals:
        *early, last = outputs[order.request_id]
        tokens = [output.token_id for output in early if not output.prompt_logprobs]
        scored = [each for output in early for each in output.prompt_logprobs or ()]
        assert last.finish_reason and not any(output.finish_reason for output in early)
        if last.finish_reason == "abort":
            assert tokens == alone(order, window, switch_len)[: len(tokens)]
        else:
            assert [*tokens, last.token_id] == alone(order, window, switch_len)
            prefixes = [order.prompt[:length] for length in range(2, len(order.prompt) + 1)]
            assert scored == ([] if order.num_prompt_logprobs is None else prefixes)
            assert (last.finish_reason == "stop") == (last.token_id in order.stop_token_ids)
    for plan in plans:
        assert len(plan.token_ids) <= budget
        assert len(set(plan.rows)) == len(plan.rows) - sum(plan.drafts.values()) <= rows
    assert scheduler.stats == SchedulerStats(0, 0, sum(each[-1].num_preemptions for each in outputs.values()))


def test_a_request_that_waits_for_its_mask_holds_up_nobody():
    arrivals = [(0, EngineRequest(0, [1] * 3, 2, first_mask=mask_after([]))), (0, EngineRequest(1, [2] * 3, 5))]
    _, plans = simulate(Scheduler(20, 4, 10, True), arrivals, mask_delay=50)
    assert [plan.rows for plan in plans] == [[0, 1], [1], [1], [1], [1], [0]]


def test_a_request_whose_mask_does_not_come_is_listed_once_others_have_gone_on_without_it():
    scheduler = Scheduler(20, 4, 10, True)
    scheduler.add(EngineRequest(0, [1] * 3, 20, first_mask=mask_after([])))
    scheduler.add(EngineRequest(1, [2] * 3, 20))
    scheduler.schedule()
    assert not scheduler.stuck_requests()
    for _ in range(10):
        scheduler.schedule()
    assert [(item["id"], item["reason"]) for item in scheduler.stuck_requests()] == [("0", "grammar")]
    scheduler.allow(0, mask_after([]))
    assert not scheduler.stuck_requests()


def test_a_long_prompt_is_chunked_around_running_decodes():
    arrivals = [(0, EngineRequest(0, [1] * 3, 5)), (1, EngineRequest(1, [2] * 20, 1))]
    _, plans = simulate(Scheduler(20, 4, 10, True), arrivals)
    assert [plan.counts for plan in plans] == [[3], [1, 9], [1, 9], [1, 2], [1]]


def num_computed(plans):
    return sum(len(plan.token_ids) for plan in plans)


def test_a_short_request_gets_past_long_prompts_and_keeps_decoding():
    long_ones = [(0, EngineRequest(number, [number + 1] * 700, 1)) for number in range(2)]
    _, plans = simulate(Scheduler(200, 4, 50, True), [*long_ones, (2, EngineRequest(2, [9] * 30, 3))])
    assert [plan.counts for plan in plans[:7]] == [[50], [50], [25, 25], [45, 5], [1, 49], [1, 49], [50]]
    assert {row for plan in plans[:14] for row in plan.rows} == {0, 1}  # the second long prompt waits its turn


@pytest.mark.parametrize("overlap", [False, True])
def test_choices_of_a_long_prompt_compute_it_once(overlap):
    arrivals = [(0, EngineRequest(number, list(range(650)), 1)) for number in range(4)]
    _, plans = simulate(Scheduler(200, 4, 50, True), arrivals, overlap=overlap)
    assert num_computed(plans) == 650 + 3 * 10


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("num_common", "num_again"), [(160, PAGE_SIZE + 2), (161, 3)])
def test_prompts_that_are_scored_share_the_logprobs_of_their_common_prefix(overlap, num_common, num_again):
    prompts = [[*range(num_common), 200 + number, 7] for number in range(4)]
    arrivals = [(0, EngineRequest(number, prompt, 1, num_prompt_logprobs=1)) for number, prompt in enumerate(prompts)]
    outputs, plans = simulate(Scheduler(200, 4, 1000, True), arrivals, overlap=overlap)
    assert num_computed(plans) == num_common + 2 + 3 * num_again
    for number, prompt in enumerate(prompts):
        assert [each[-1] for output in outputs[number] for each in output.prompt_logprobs or ()] == prompt[1:]


def test_a_recurrent_state_is_cached_near_a_prompts_end_and_where_prompts_branch():
    system, first_turn = list(range(100)), [*range(100), *[7] * 100]
    choices = [(0, EngineRequest(number, first_turn, 3)) for number in range(3)]
    second_turn = (20, EngineRequest(3, first_turn[:-4] + [8] * 50, 1))
    other_questions = [(30, EngineRequest(number, system + [number] * 60, 1)) for number in (4, 5)]
    scheduler = Scheduler(200, 4, 1000, True, num_cached_states=4)
    outputs, _ = simulate(scheduler, [*choices, second_turn, *other_questions], is_recurrent=True)
    assert [each[-1].num_cached_tokens for each in outputs.values()] == [0, 192, 192, 192, 0, 96]


@pytest.mark.parametrize("endings", [[[]] * 4, [[number] * 60 for number in range(4)]], ids=["choices", "questions"])
def test_recurrent_prompts_that_come_together_share_as_much_as_others_would(endings):
    arrivals = [(0, EngineRequest(number, [*range(100), *ending], 2)) for number, ending in enumerate(endings)]
    outputs, _ = simulate(Scheduler(200, 4, 1000, True, num_cached_states=4), arrivals, is_recurrent=True)
    assert [each[-1].num_cached_tokens for each in outputs.values()] == [0, 96, 96, 96]


def test_a_repeated_prompt_reuses_all_full_pages_but_its_last_token():
    arrivals = [
        (0, EngineRequest(0, [5] * 48, 1)),
        (9, EngineRequest(1, [5] * 48, 1)),
        (19, EngineRequest(2, [5] * 49, 1)),
    ]
    outputs, _ = simulate(Scheduler(20, 4, 100, True), arrivals)
    assert [outputs[number][-1].num_cached_tokens for number in range(3)] == [0, 32, 48]


def test_a_window_needs_only_its_own_pages_however_long_the_sequence():
    scheduler = Scheduler(40, 4, 16, True, PagePool(1 + most_window_pages(20, 16), window=20))
    arrivals = [(0, EngineRequest(0, list(range(400)), 2)), (50, EngineRequest(1, list(range(401)), 100))]
    outputs, plans = simulate(scheduler, arrivals)
    assert len({page for plan in plans for *_, page in plan.new_window_pages}) <= 4
    assert [output.token_id for output in outputs[1]] == alone(arrivals[1][1], window=20)
    assert (outputs[1][-1].num_cached_tokens, outputs[1][-1].num_preemptions) == (400, 0)


def test_a_sequence_is_computed_again_once_when_it_passes_longropes_original_length():
    outputs, plans = simulate(Scheduler(9, 4, 99, True, rope_switch_len=33), [(0, EngineRequest(0, [1] * 32, 5))])
    assert [(plan.starts, plan.counts, plan.long_rows) for plan in plans[1:4]] == [
        ([32], [1], []),
        ([0], [34], [0]),
        ([34], [1], []),
    ]
    assert outputs[0][-1].num_preemptions == 0


def test_the_batch_is_described_by_its_newest_requests_without_their_tokens():
    scheduler = Scheduler(20, 2, 10, True)
    for number in range(3):
        scheduler.add(EngineRequest(number, [77] * 8, 5, first_mask=b"1" if number else None))
    scheduler.schedule()
    described = scheduler.describe(max_described=1)
    newest = {"id": "1", "num_prompt_tokens": 8, "num_output_tokens": 0, "features": ["prefill", "grammar"]}
    assert described.pop("oldest_request_s") >= 0
    assert described == {"is_due": True, "num_requests": 3, "batch_size": 2, "batch": [newest]}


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
