"""Padded decode steps, and the sizes of graphs and dummy steps."""

import pytest

from stallwatch.engine.kernels.backend import torch_kernels
from stallwatch.engine.kernels.cpu.graph import CpuGraph
from stallwatch.engine.scheduler.plan import EngineRequest, LogitsParams, Sampling
from stallwatch.engine.worker.cuda_graphs import decode_shapes, mixed_shapes
from stallwatch.engine.worker.dummy_steps import largest_step
from support.ranks import PROMPT, build_runner, load_as_a_rank, run_requests

GREEDY = [EngineRequest(number, PROMPT[number : 9 * number + 1], 3 + 2 * number) for number in range(5)]
SAMPLED = [EngineRequest(number, PROMPT[:number], 20, sampling=Sampling(0.9, 0.8, number)) for number in (5, 17)]
SHAPED = [
    EngineRequest(9, PROMPT[:7], 6, sampling=Sampling(0.9, 0.8, 1, LogitsParams(top_k=5, repetition_penalty=2), 2))
]


def test_padded_decode_steps_give_the_same_tokens(tiny_model):
    """Without a GPU nothing can be recorded, but the fixed buffers and the padding are the same."""
    replayed = []

    def capture_by_rerunning(work):
        return lambda: replayed.append(work()) or replayed[-1]

    runner = build_runner(tiny_model, torch_kernels())
    expected = run_requests(runner, GREEDY + SAMPLED + SHAPED)
    runner.capture_graphs(decode_shapes(8), capture_by_rerunning, lambda: None)
    assert run_requests(runner, GREEDY + SAMPLED + SHAPED) == expected
    assert set(map(len, replayed)) >= {2, 4, 8}


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_recorded_steps_on_the_cpu_give_the_same_tokens(tiny_model, monkeypatch, kv_cache_dtype):
    options = {"device": "cpu", "kv_cache_dtype": kv_cache_dtype}
    replayed, replay = [], CpuGraph.replay
    monkeypatch.setattr(CpuGraph, "replay", lambda graph, *rest: replayed.append(graph) or replay(graph, *rest))
    expected = run_requests(load_as_a_rank(tiny_model, enforce_eager=True, **options), GREEDY + SAMPLED + SHAPED)
    assert not replayed
    assert run_requests(load_as_a_rank(tiny_model, **options), GREEDY + SAMPLED + SHAPED) == expected
    assert len(set(replayed)) > 1


def test_graph_sizes_end_at_the_largest_batch():
    assert [shape.num_tokens for shape in decode_shapes(20)] == [1, 2, 4, 8, 16, 20]
    assert mixed_shapes(40, token_budget=100) == [(32, 32, 8, 32), (64, 40, 8, 40)]


def test_the_largest_step_keeps_within_every_limit():
    assert largest_step(token_budget=10, max_num_seqs=4, max_len=99) == [2, 2, 3, 3]
    assert largest_step(token_budget=3, max_num_seqs=8, max_len=99) == [1, 1, 1]
    assert largest_step(token_budget=100, max_num_seqs=2, max_len=16) == [16, 16]
