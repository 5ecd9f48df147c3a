"""The cache's layout and size, and models that run on little of it."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stallwatch.engine.kernels.backend import torch_kernels
from stallwatch.engine.model_config.cache_spec import KvCacheSpec, RecurrentSpec, SharedKvSpec
from stallwatch.engine.scheduler.pages import most_window_pages
from stallwatch.engine.scheduler.plan import PAGE_SIZE, EngineRequest, StepPlan, pages_for
from stallwatch.engine.worker.cache import Cache, CacheCosts, costs_of
from stallwatch.engine.worker.cache_sizing import CacheSizing
from stallwatch.engine.worker.cuda_graphs import CudaCapture, decode_shapes
from stallwatch.engine.worker.messages import CacheSize, Capabilities
from stallwatch.engine.worker.step_inputs import StepShape
from support.models import save_tiny_model
from support.ranks import (
    PROMPT,
    build_runner,
    load_as_a_rank,
    logits_along_prompt,
    outputs_of,
    run_requests,
    scheduler_for,
)

FP8 = torch.float8_e4m3fn
SPECS = [
    KvCacheSpec(2, 8, window=20),
    KvCacheSpec(1, 32, window=None),
    RecurrentSpec((3, 10), (2, 4, 4)),
    SharedKvSpec(0),
    KvCacheSpec(2, 8, window=100),
]


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8])
def test_the_cache_takes_the_bytes_that_it_was_sized_by(kv_dtype):
    cache, size = Cache(SPECS, 9, 100, torch.bfloat16, kv_dtype, torch.device("cpu")), CacheSize(30, 7, 4, 2)
    cache.allocate(size)
    tensors = {each for layer in cache.paged.values() for each in (layer.keys, layer.values)} | {*cache.states[2]}
    assert sum(each.nbytes for each in tensors) == cache.costs.bytes_of(size)
    assert {layer: len(paged.keys) for layer, paged in cache.paged.items()} == {0: 7, 1: 30, 3: 7, 4: 30}


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8])
def test_prefaulting_writes_only_the_next_unused_pages_and_yields_to_work(kv_dtype):
    cache = Cache(SPECS, 9, 100, torch.bfloat16, kv_dtype, torch.device("cpu"))
    cache.allocate(CacheSize(32, 16, 4))
    values = [cache.paged[layer].values.view(torch.uint8).fill_(1).flatten(1) for layer in (0, 1)]

    def written_after(plan, has_work=False):
        cache.update(plan)
        cache.prefault(lambda: has_work)
        return [(each == 0).any(1).nonzero().flatten().tolist() for each in values]

    assert written_after(StepPlan(new_pages=[(0, 0, 9), (1, 0, 3)]), has_work=True) == [[], []]
    assert written_after(StepPlan(new_window_pages=[(0, 0, 2)])) == [[3, 4], [10, 11, 12, 13]]
    for each in values:
        each.fill_(1)
    assert written_after(StepPlan(new_pages=[(0, 1, 10)], new_window_pages=[(0, 0, 14)])) == [[15], [14]]
    assert written_after(StepPlan(new_pages=[(0, 0, 1)])) == [[15], [14]]


def test_fp8_halves_the_pages_and_leaves_the_recurrent_state():
    wide, narrow = (costs_of(SPECS, 100, torch.bfloat16, each) for each in (torch.bfloat16, FP8))
    assert narrow == CacheCosts(wide.page_bytes // 2, wide.window_page_bytes // 2, wide.state_bytes, 20)


@given(st.data(), st.integers(2, 5000), st.integers(1, 64), st.integers(1, 600), st.booleans(), st.booleans())
def test_a_divided_cache_fits_its_room_and_serves_the_longest_sequence(data, max_len, rows, budget, is_auto, uses_all):
    window = data.draw(st.none() | st.integers(1, max_len - 1))
    page_bytes, state_bytes = data.draw(st.integers(not window, 99)), data.draw(st.sampled_from([0, 30, 5000]))
    costs = CacheCosts(page_bytes, data.draw(st.integers(1, 99)) if window else 0, state_bytes, window, True)
    sizing, min_len = CacheSizing(costs, rows, budget), 1 if is_auto else max_len
    room = sizing.bytes_for(min_len) + data.draw(st.integers(0, 200_000))
    size = sizing.divide(room, min_len, max_len, uses_all)
    longest = min((size.num_pages - 1) * PAGE_SIZE, max_len)
    assert costs.bytes_of(size) <= room and longest >= min_len and 1 <= size.max_num_seqs <= rows
    assert state_bytes or size.max_num_seqs == rows
    assert not window or size.num_window_pages > min(pages_for(longest), most_window_pages(window, budget))


def test_windowed_layers_run_on_a_few_pages_with_preemption_and_cached_prefixes(tmp_path):
    runner = build_runner(save_tiny_model(tmp_path, "gemma3"), torch_kernels())
    requests = [EngineRequest(number, (PROMPT * 2)[: 65 + number], 20) for number in range(4)]
    expected = run_requests(runner, requests, token_budget=128)
    runner.cache.allocate(CacheSize(64, 2 + most_window_pages(7, 8), 8))
    scheduler, outputs = scheduler_for(runner, token_budget=8, num_pages=8, cache_prefixes=True), []
    for request in requests:
        scheduler.add(request)
    while step := scheduler.schedule():
        outputs += scheduler.complete(step, runner.launch(step.plan).wait())
    assert [[each.token_id for each in outputs if each.request_id == number] for number in range(4)] == expected
    assert scheduler.stats.num_preemptions and any(each.num_cached_tokens for each in outputs)


def test_few_recurrent_states_serve_overlapped_padded_and_preempted_steps(tmp_path):
    runner = build_runner(save_tiny_model(tmp_path, "qwen3.5"), torch_kernels())
    requests = [EngineRequest(number, PROMPT[number : 4 * number + 1], 19 - number) for number in range(5)]
    expected = [run_requests(runner, [request])[0] for request in requests]
    runner.cache.allocate(CacheSize(64, 1, max_num_seqs=3))
    runner.capture_graphs(decode_shapes(4)[-1:], lambda work: work, lambda: None)
    scheduler, outputs, in_flight = scheduler_for(runner, token_budget=5, max_num_seqs=3, num_pages=5), [], None
    for request in requests:
        scheduler.add(request)
    while scheduler.has_requests:
        step = scheduler.schedule()
        due, in_flight = in_flight, step and (step, runner.launch(step.plan))
        outputs += scheduler.complete(due[0], due[1].wait()) if due else []
    assert [[each.token_id for each in outputs if each.request_id == number] for number in range(5)] == expected
    assert scheduler.stats.num_preemptions


def test_a_cached_recurrent_state_gives_the_tokens_of_a_cold_start(tmp_path):
    runner = build_runner(save_tiny_model(tmp_path, "qwen3.5"), torch_kernels())
    requests = [EngineRequest(number, PROMPT + PROMPT[number // 2 : 13 * number], 4) for number in range(5)]
    expected = run_requests(runner, requests)
    runner.cache.allocate(CacheSize(64, 1, max_num_seqs=2, num_cached_states=2))
    outputs = outputs_of(runner, requests, max_num_seqs=2, cache_prefixes=True)
    assert [[output.token_id for output in each] for each in outputs] == expected
    assert all(each[0].num_cached_tokens >= 32 for each in outputs[1:])


@pytest.mark.parametrize(
    ("has_bfloat16", "dtype", "expected"),
    [(True, "auto", torch.bfloat16), (True, "float32", torch.float32), (False, "auto", torch.float32)],
)
def test_a_cpu_with_bfloat16_caches_in_it_unless_float32_is_asked_for(
    tmp_path, monkeypatch, has_bfloat16, dtype, expected
):
    monkeypatch.setattr("support.ranks.capabilities_of", lambda _: Capabilities("CPU", has_bfloat16=has_bfloat16))
    model = save_tiny_model(tmp_path, "llama")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert load_as_a_rank(model, device="cpu", dtype=dtype).cache.paged[0].keys.dtype == expected


def test_a_rank_on_the_cpu_serves_from_an_fp8_cache(tiny_model):
    requests = [EngineRequest(number, PROMPT[: 14 + number], 6) for number in range(2)]
    runner = load_as_a_rank(tiny_model, device="cpu", dtype="float32", kv_cache_dtype="fp8")
    assert runner.cache.paged[0].keys.dtype == FP8
    assert run_requests(runner, requests) == run_requests(
        build_runner(tiny_model, torch_kernels(), kv_dtype=FP8), requests
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gpt-oss", "gemma4-shared-kv", "qwen3.5"])
def test_an_fp8_cache_on_a_gpu_gives_the_cpus_tokens_in_mixed_graphs(cuda, tmp_path, variant):
    model, requests = save_tiny_model(tmp_path, variant), [EngineRequest(n, PROMPT[: 2 + 9 * n], 3) for n in range(2)]
    runner = build_runner(model, cuda, device="cuda", kv_dtype=FP8)
    runner.capture_graphs(
        [StepShape(8, 1, 2, 2)] * cuda.records_chunks + decode_shapes(2)[1:], CudaCapture(), lambda: None
    )
    expected = run_requests(build_runner(model, torch_kernels(), kv_dtype=FP8), requests, token_budget=7)
    assert run_requests(runner, requests, token_budget=7) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("room", "has_room"), [("80K", False), ("1M", True)])
def test_a_server_caches_recurrent_states_or_says_that_it_has_no_room(serve, tmp_path, room, has_room):
    model = save_tiny_model(tmp_path / "model", "qwen3.5")
    server = serve(model, "--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", room, "-tp", 1 + has_room).wait_ready()
    first, second = (server.complete("the same long prompt, " * 3) for _ in range(2))
    assert first.choices[0].text == second.choices[0].text
    assert second.usage.prompt_tokens_details.cached_tokens == (48 if has_room else 0)
    server.wait_output("Start-up")
    summary = " ".join(server.output.split())
    for note in ("in FP8; no prefix caching", "run at once, not 64", "caching is off"):
        assert (note in summary) != has_room


def test_an_fp8_cache_changes_the_logits_only_by_its_rounding(tiny_model):
    exact, rounded = (logits_along_prompt(tiny_model, kv_dtype=each) for each in (None, FP8))
    assert 0 < (rounded - exact).std() < exact.std() / 10
