"""Drafts change no reply, and are made where they pay."""

import random

import pytest

from stallwatch.engine.kernels.backend import float32_cpu_kernels, torch_kernels
from stallwatch.engine.scheduler.plan import EngineRequest, LogitsParams, Sampling, StepResult
from stallwatch.engine.scheduler.prompt_lookup import PromptLookup
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.scheduler.speculator import Speculator
from stallwatch.engine.worker.cuda_graphs import CudaCapture, decode_shapes
from support.drafts import Oracle, always
from support.marks import slow
from support.models import save_tiny_model
from support.ranks import PROMPT, build_runner, outputs_of

PENALTIES = LogitsParams(repetition_penalty=1.5, frequency_penalty=0.5, presence_penalty=0.5, allowed=[*range(12)])
BAD_WORDS = LogitsParams(allowed=[1, 2, 3], bad_words=[[1, 1], [2, 3, 2], [3, 3]], banned_early=[2], min_length=15)
SAMPLINGS = [
    Sampling(num_logprobs=2),
    Sampling(0.9, 0.8, seed=3),
    Sampling(0.7, seed=4, logits_params=PENALTIES),
    Sampling(1.0, seed=5, logits_params=BAD_WORDS, num_logprobs=0),
]


def assert_drafts_change_nothing(runner, max_tokens, **options):
    requests = [EngineRequest(n, PROMPT[n : 9 + 2 * n], max_tokens, sampling=own) for n, own in enumerate(SAMPLINGS)]
    plain = outputs_of(runner, requests)
    oracle = Oracle(lambda request: [output.token_id for output in plain[request.request_id]])
    drafted = outputs_of(runner, requests, speculator=always(oracle, 4, max_step_tokens=16), **options)
    for expected, actual in zip(plain, drafted, strict=True):
        assert [output.token_id for output in actual] == [output.token_id for output in expected]
        logprobs = [[output.logprobs and output.logprobs.chosen for output in each] for each in (actual, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
        assert 0 < sum(each.num_accepted_tokens for each in actual) < sum(each.num_draft_tokens for each in actual)
    return drafted


@pytest.mark.parametrize(
    ("variant", "in_c"),
    [("llama", True), ("qwen3.5", True), ("qwen3.5", False), slow("gemma3", False), slow("gpt-oss", True)],
)
def test_right_and_wrong_drafts_change_no_token_or_logprob_even_with_preemption(tmp_path, variant, in_c):
    runner = build_runner(save_tiny_model(tmp_path, variant), float32_cpu_kernels()[0] if in_c else torch_kernels())
    outputs = assert_drafts_change_nothing(runner, 24, num_pages=8)
    assert any(each[-1].num_preemptions for each in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
def test_drafts_change_nothing_on_a_gpu_with_graphs(cuda, tmp_path, variant):
    runner = build_runner(save_tiny_model(tmp_path, variant), cuda, device="cuda")
    runner.capture_graphs(decode_shapes(16)[2:], CudaCapture(), lambda: None)
    assert_drafts_change_nothing(runner, 10)


def run_scripted(prompt, reply, step_time, drafter=None, is_batch_invariant=True, has_own_seed=False):
    """Run a model that writes `reply`. Return the time that it took, and the draft tokens of each step."""
    now, text, drafted = [0.0], prompt + reply + [0] * 32, []
    speculator = Speculator(drafter or PromptLookup(), 31, 32, is_batch_invariant, clock=lambda: now[0])
    scheduler = Scheduler(1000, 1, 4096, False, speculator=speculator)
    scheduler.add(EngineRequest(0, prompt, len(reply), has_own_seed=has_own_seed))
    while step := scheduler.schedule():
        drafted.append(sum(step.plan.drafts.values()))
        now[0] += step_time(drafted[-1])
        scheduler.complete(step, StepResult([text[step.plan.last_position(i) + 1] for i in step.plan.sampled]))
    return now[0], drafted


def words(count, vocab_size, seed):
    return random.Random(seed).choices(range(1, vocab_size), k=count)


def test_a_copy_with_edits_gets_long_drafts_and_finds_its_place_again():
    original = words(300, 200, seed=0)
    edited = [999 if place % 60 == 59 else token for place, token in enumerate(original)]
    _, drafted = run_scripted(original, edited, lambda num_drafted: 1 + 0.01 * num_drafted)
    assert len(drafted) < 40 and max(drafted) > 15


@pytest.mark.parametrize("is_batch_invariant", [False, True])
@pytest.mark.parametrize("has_own_seed", [False, True])
def test_a_seeded_request_gets_drafts_only_where_they_cannot_change_its_text(is_batch_invariant, has_own_seed):
    text = words(100, 200, seed=0)
    _, drafted = run_scripted(text, text, lambda _: 1, None, is_batch_invariant, has_own_seed)
    assert any(drafted) == (is_batch_invariant or not has_own_seed)


def test_drafts_stop_where_matches_are_chance():
    seconds, _ = run_scripted(words(500, 50, seed=0), words(500, 50, seed=1), lambda count: 1 + 0.1 * count)
    assert seconds < 500 / 0.97


@pytest.mark.parametrize("step_time", [lambda count: 1 + count, lambda count: 3 if count else 1])
def test_drafts_stop_where_they_cost_more_than_they_yield(step_time):
    original = words(3000, 5000, seed=0)
    edited = [0 if place % 3 == 0 else token for place, token in enumerate(original)]
    seconds, _ = run_scripted(original, edited, step_time)
    assert seconds < len(edited) / 0.97


def test_a_cost_is_learned_even_if_every_step_has_the_same_draft():
    reply = words(4000, 5000, seed=0)
    oracle = Oracle(lambda _: reply, period=10**6)
    oracle.acceptance_rates = lambda _: [1.0]
    _, drafted = run_scripted([1], reply, lambda count: 1 + 3 * count, oracle)
    assert sum(drafted[:20]) > 15 and sum(drafted[-1000:]) < 300
