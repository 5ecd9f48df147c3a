"""The GPU's way of running a step against the CPU's."""

import pytest
import torch

from stallwatch.engine.kernels.backend import torch_kernels, triton_kernels
from stallwatch.engine.scheduler.plan import EngineRequest, LogitsParams, Sampling
from stallwatch.engine.worker.cuda_graphs import CudaCapture, graph_sizes
from stallwatch.engine.worker.startup import largest_step
from support.ranks import PROMPT, build_runner, run_requests

GREEDY = [EngineRequest(number, PROMPT[number : 9 * number + 1], 3 + 2 * number) for number in range(5)]
SAMPLED = [EngineRequest(number, PROMPT[:number], 20, sampling=Sampling(0.9, 0.8, number)) for number in (5, 17)]
SHAPED = [
    EngineRequest(9, PROMPT[:7], 6, sampling=Sampling(0.9, 0.8, 1, LogitsParams(top_k=5, repetition_penalty=2), 2))
]


@pytest.mark.slow
def test_triton_kernels_give_the_same_tokens_in_a_whole_model(tiny_model):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    expected = run_requests(build_runner(tiny_model, torch_kernels()), GREEDY[:2], token_budget=8)
    assert run_requests(build_runner(tiny_model, triton_kernels(), device=device), GREEDY[:2], 8) == expected


def test_padded_decode_steps_give_the_same_tokens(tiny_model):
    """Without a GPU nothing can be recorded, but the fixed buffers and the padding are the same."""
    replayed = []

    def capture_by_rerunning(work):
        return lambda: replayed.append(work()) or replayed[-1]

    runner = build_runner(tiny_model, torch_kernels())
    expected = run_requests(runner, GREEDY + SAMPLED + SHAPED)
    runner.capture_graphs(graph_sizes(8), capture_by_rerunning, lambda: None)
    assert run_requests(runner, GREEDY + SAMPLED + SHAPED) == expected
    assert {len(tokens) for tokens, _ in replayed} >= {2, 4, 8}


@pytest.mark.gpu
def test_cuda_graphs_give_the_same_tokens_as_eager_steps(tiny_model):
    runner = build_runner(tiny_model, triton_kernels(), device="cuda")
    expected = run_requests(runner, GREEDY + SAMPLED + SHAPED)
    runner.capture_graphs(graph_sizes(8), CudaCapture(), lambda: None)
    assert run_requests(runner, GREEDY + SAMPLED + SHAPED) == expected


def test_graph_sizes_end_at_the_largest_batch():
    assert graph_sizes(20) == [1, 2, 4, 8, 16, 20]


def test_the_largest_step_keeps_within_every_limit():
    assert largest_step(token_budget=10, max_num_seqs=4, max_len=99) == [2, 2, 3, 3]
    assert largest_step(token_budget=3, max_num_seqs=8, max_len=99) == [1, 1, 1]
    assert largest_step(token_budget=100, max_num_seqs=2, max_len=16) == [16, 16]
